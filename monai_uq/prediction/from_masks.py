"""The prediction of one or more hard masks. Only marked voxels are held, so a hundred structures take little room."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.regions import Region, Voxels, joined
from monai_uq.base.settings import CalibrationKey
from monai_uq.io.arrays import BLOCK_VOXELS, places_in_file
from monai_uq.io.runs import SOURCE_KEY
from monai_uq.prediction.doubt import LabelPart, VoxelDoubt
from monai_uq.prediction.lesions import find_lesions
from monai_uq.prediction.majority import Votes, background_votes, exclusive_majority, mask_majority
from monai_uq.prediction.maps import MapKind, tagged
from monai_uq.prediction.outlines import BoxedProbability
from monai_uq.prediction.prediction import MAX_SAVED_CLASSES
from monai_uq.prediction.voxel_sets import find_among
from monai_uq.prediction.voxels import VoxelPrediction


class MaskPrediction(VoxelPrediction):
    """The members' majority, and their disagreement as the epistemic variance. Masks have no aleatoric variance.

    Args:
        image: on the input's grid.
        names: of every structure, by label value.
        are_exclusive: whether each member gives a voxel one label.
        regions: its ``nested_values``.
    """

    image_is_as_stored = True

    def __init__(
        self,
        image: MetaTensor,
        members: Sequence[Voxels],
        names: Mapping[int, str],
        are_exclusive: bool,
        key: CalibrationKey,
        regions: Mapping[int, tuple[int, ...]] | None = None,
    ) -> None:
        self.image = self.frame = image
        self.names, self.key, self.nested_values = dict(names), key, dict(regions or {})
        self.activation = "softmax" if are_exclusive else "sigmoid"
        self.structures_overlap, self.num_members = not are_exclusive, len(members)
        self.has_doubt = self.has_samples = len(members) > 1
        self.voxel_size = self.doubt_voxel_size = self.label_voxel_size = self.grid.voxel_size
        self._members = members
        self.parts = [
            LabelPart(value, voxels, self._doubt_of(voxels, (value,)), channel)
            for channel, (value, voxels) in enumerate(self._majority().items())
        ]

    def _own_map(self, name: str) -> MetaTensor | None:
        if name == "seg":
            return self._as_label({part.value: part.voxels for part in self.parts})
        if name == "epistemic" and self.has_samples:
            return self._as_map(self._variance[None], "variance")
        if name == "prob" and self.has_samples and len(self.parts) < MAX_SAVED_CLASSES:
            shares = np.zeros((len(self._votes), math.prod(self.shape)), dtype=np.float32)
            for channel, (voxels, counts) in zip(shares, self._votes.values(), strict=True):
                channel[voxels] = counts / self.num_members
            if self.activation == "softmax":
                shares = np.concatenate([self._background_votes()[None] / np.float32(self.num_members), shares])
            return self._as_map(shares, self.activation)
        return None

    @property
    def can_draw(self) -> bool:
        return self.has_samples

    def boxed_probabilities(self) -> dict[int, BoxedProbability]:
        """Return the share of the members that mark each voxel."""
        doubts = {part.value: part.doubt for part in self.parts if self.has_samples}
        return {value: BoxedProbability(own.box, own.in_box(own.probability)) for value, own in doubts.items()}

    def lesions(self) -> list[Region]:
        return find_lesions(self)

    def _summed_variances(self) -> dict[str, float]:
        return {"epistemic": float(self._variance.sum(dtype=float))} if self.has_samples else {}

    @cached_property
    def _votes(self) -> Votes:
        return {
            value: _count_votes(own[value] for own in self._members if value in own) for value in sorted(self.names)
        }

    def _background_votes(self) -> np.ndarray:
        return background_votes(self._votes, self.num_members, self.shape)

    def _majority(self) -> dict[int, np.ndarray]:
        """Return the voxels that each structure wins."""
        if self.num_members == 1:
            return {value: self._members[0].get(value, joined(())) for value in sorted(self.names)}
        spacing = self.grid.spacing_or_pixels[: len(self.shape)]
        if self.activation == "softmax":
            return exclusive_majority(self._votes, self.num_members, self.shape, spacing)
        won = {
            value: mask_majority(*votes, self.num_members, self.shape, spacing) for value, votes in self._votes.items()
        }
        # Ties are shared out for each region by itself, but a region must still hold those that lie within it.
        for outer, inner in itertools.permutations(self.nested_values, 2):
            if set(self.nested_values[inner]) < set(self.nested_values[outer]):
                won[outer] = np.union1d(won[outer], won[inner])
        return won

    def _doubt_of_union(self, parts: Sequence[LabelPart], voxels: np.ndarray) -> VoxelDoubt:
        return self._doubt_of(voxels, [part.value for part in parts])

    def _doubt_of(self, chosen: np.ndarray, values: Sequence[int]) -> VoxelDoubt:
        """Return the doubt about the ``chosen`` voxels of one structure, or of a union of these ``values``."""
        if self.num_members == 1:
            voxels = counts = joined(())
        elif len(values) == 1:
            voxels, counts = self._votes[values[0]]
        else:
            voxels, counts = _count_votes(
                joined(own[value] for value in values if value in own) for own in self._members
            )
        shares = (counts / self.num_members).astype(np.float32)
        differing = 2 * shares * (1 - shares) * self.num_members / max(self.num_members - 1, 1)
        return VoxelDoubt(self.shape, voxels, find_among(chosen, voxels)[0], shares, shares, differing)

    @cached_property
    def _variance(self) -> np.ndarray:
        """The foreground's variance for one structure, and else the sum over all classes."""
        variance = np.zeros(math.prod(self.shape), dtype=np.float32)
        if self.activation == "softmax" and len(self._votes) > 1:
            votes = self._background_votes()
            split = np.flatnonzero((votes > 0) & (votes < self.num_members))
            background = votes[split] / np.float32(self.num_members)
            variance[split] = background * (1 - background)
        for voxels, counts in self._votes.values():
            variance[voxels] += counts / self.num_members * (1 - counts / self.num_members)
        return variance

    def _as_label(self, structures: Voxels) -> MetaTensor:
        """Return a map with one value a voxel, which lies in memory as in its file and so needs no turning."""
        shape = (*self.shape, 1)[:3]
        label = np.zeros(math.prod(shape), np.uint8 if max(self.names, default=0) < 256 else np.int32)
        # Where structures overlap, the smaller stays visible.
        for value, voxels in sorted(structures.items(), key=lambda pair: -len(pair[1])):
            for start in range(0, len(voxels), BLOCK_VOXELS):
                label[places_in_file(voxels[start : start + BLOCK_VOXELS], shape)] = value
        return self._as_map(label.reshape(shape, order="F")[None], "label")

    def _as_map(self, values: np.ndarray, kind: MapKind) -> MetaTensor:
        map_ = tagged(torch.from_numpy(values.reshape(len(values), *self.shape)), self.image, kind)
        map_.meta[SOURCE_KEY] = str(self.key.get("source", ""))
        return map_


def _count_votes(members: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices that any of several sets holds, and how many do."""
    # This kind of sort merges sets that are in order already.
    voxels = np.sort(np.concatenate([joined(()), *members]), kind="stable")
    firsts = np.flatnonzero(np.diff(voxels, prepend=-1))
    return voxels[firsts], np.diff(firsts, append=len(voxels))

"""The prediction of one or more hard masks. Only marked voxels are held, so a hundred structures take little room."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.regions import Region, Voxels, joined
from monai_uq.base.settings import CalibrationKey
from monai_uq.io.runs import SOURCE_KEY
from monai_uq.prediction.doubt import LabelPart, VoxelDoubt
from monai_uq.prediction.lesions import find_lesions
from monai_uq.prediction.majority import background_votes, exclusive_majority, mask_majority
from monai_uq.prediction.maps import MapKind, tagged
from monai_uq.prediction.outlines import BoxedProbability
from monai_uq.prediction.prediction import MAX_SAVED_CLASSES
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
        nothing = np.zeros(0, dtype=np.int64)
        self._votes = {
            value: np.unique(np.concatenate([member.get(value, nothing) for member in members]), return_counts=True)
            for value in sorted(names)
        }
        self.parts = [
            LabelPart(value, voxels, self._doubt(voxels, *self._votes[value]), channel)
            for channel, (value, voxels) in enumerate(self._majority().items())
        ]

    def _own_map(self, name: str) -> MetaTensor | None:
        if name == "seg":
            label = np.zeros(math.prod(self.shape), dtype=np.int32)
            # Where structures overlap, the smaller stays visible.
            for part in sorted(self.parts, key=lambda part: -len(part.voxels)):
                label[part.voxels] = part.value
            return self._as_map(label[None], "label")
        if name == "epistemic" and self.has_samples:
            return self._as_map(self._variance()[None], "variance")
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
        return {"epistemic": float(self._variance().sum(dtype=float))} if self.has_samples else {}

    def _background_votes(self) -> np.ndarray:
        return background_votes(self._votes, self.num_members, self.shape)

    def _majority(self) -> dict[int, np.ndarray]:
        """Return the voxels that each structure wins."""
        spacing = self.grid.spacing_or_pixels[: len(self.shape)]
        if self.activation == "softmax":
            return exclusive_majority(self._votes, self.num_members, self.shape, spacing)
        won = {
            value: mask_majority(*votes, self.num_members, self.shape, spacing) for value, votes in self._votes.items()
        }
        # Ties are shared out for each region by itself, but a region must still hold those that lie within it.
        for outer, inner in itertools.permutations(self.nested_values, 2):
            if self.has_samples and set(self.nested_values[inner]) < set(self.nested_values[outer]):
                won[outer] = np.union1d(won[outer], won[inner])
        return won

    def _doubt_of_union(self, parts: Sequence[LabelPart], voxels: np.ndarray) -> VoxelDoubt:
        unions = [joined(member[part.value] for part in parts if part.value in member) for member in self._members]
        return self._doubt(voxels, *np.unique(np.concatenate(unions), return_counts=True))

    def _doubt(self, chosen: np.ndarray, voxels: np.ndarray, counts: np.ndarray) -> VoxelDoubt:
        """Return the doubt about the ``chosen`` among the ``voxels`` that so many members have marked."""
        shares = (counts / self.num_members).astype(np.float32)
        differing = 2 * shares * (1 - shares) * self.num_members / max(self.num_members - 1, 1)
        return VoxelDoubt(self.shape, voxels, np.isin(voxels, chosen, assume_unique=True), shares, shares, differing)

    def _variance(self) -> np.ndarray:
        """Return the foreground's variance for one structure, and else the sum over all classes."""
        variance = np.zeros(math.prod(self.shape), dtype=np.float32)
        if self.activation == "softmax" and len(self._votes) > 1:
            background = self._background_votes() / np.float32(self.num_members)
            variance += background * (1 - background)
        for voxels, counts in self._votes.values():
            variance[voxels] += counts / self.num_members * (1 - counts / self.num_members)
        return variance

    def _as_map(self, flat: np.ndarray, kind: MapKind) -> MetaTensor:
        map_ = tagged(torch.from_numpy(flat).view(-1, *self.shape), self.image, kind)
        map_.meta[SOURCE_KEY] = str(self.key.get("source", ""))
        return map_

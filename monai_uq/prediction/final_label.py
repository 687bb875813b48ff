"""The label that the user gets, after their own threshold and postprocessing, tied to the maps that it came from."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import apply_affine

from monai_uq.base.errors import InputError
from monai_uq.base.grid import voxel_ml
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.images import source_of
from monai_uq.io.input_grid import affine_of, input_grid, loaded_affine
from monai_uq.prediction.doubt import LabelPart, VoxelDoubt, nearest_voxels
from monai_uq.prediction.maps import INVERTED_KEY, VALUES_KEY, tagged
from monai_uq.prediction.sampled import SampledMaps
from monai_uq.prediction.voxel_sets import find_among, group_by_value, number_pieces

_MIN_VOXELS = 20


def is_label(values: object) -> bool:
    """Whether these are whole numbers from 0, and not logits or probabilities."""
    if not isinstance(values, torch.Tensor | np.ndarray):
        return False
    tensor = (
        without_metadata(values) if isinstance(values, torch.Tensor) else torch.from_numpy(values.astype(np.float32))
    )
    return not tensor.is_floating_point() or bool(tensor.min() >= 0 and (tensor == tensor.round()).all())


class FinalLabel:
    """A label on any grid: one value a voxel, or one mask a class or structure.

    Args:
        label: (C, *spatial) or (*spatial). If it has lost its metadata, its shape says where it lies.
        is_inverted: decides that, where the network's grid and the input's have one shape.
        structure_values: the label value of each of the network's structures, where that is known.
        regions: for each of the network's structures, by its value, the label values that lie in it.
    """

    def __init__(
        self,
        label: torch.Tensor | np.ndarray,
        sampled: SampledMaps,
        is_inverted: bool = False,
        structure_values: Sequence[int] | None = None,
        regions: Mapping[int, tuple[int, ...]] | None = None,
    ) -> None:
        self.nested_values = dict(regions or {})
        self.sampled, network = sampled, sampled.frame
        self.grid = input_grid(network)
        values = (
            without_metadata(label).detach().cpu().numpy() if isinstance(label, torch.Tensor) else np.asarray(label)
        )
        self.values = (values if values.ndim == network.dim() else values[None]).astype(np.int32, order="C")
        self.shape = self.values.shape[1:]
        meta = getattr(label, "meta", {})
        self.structure_values = structure_values or meta.get(VALUES_KEY, ())[1:]
        if (
            len(self.values) not in (1, sampled.num_structures, sampled.num_classes)
            or self.values.ndim != network.dim()
        ):
            raise InputError(
                f"{source_of(network)}: its label has the shape {values.shape}, which is neither one channel nor one "
                f"for each of the network's {sampled.num_classes}. Keep the channels first until it is saved."
            )
        fits_network, fits_input = self.shape == network.shape[1:], (*self.shape, 1)[:3] == self.grid.shape
        is_placed = meta.get("spatial_shape") is not None or meta.get("affine") is network.affine
        if is_placed and isinstance(label, MetaTensor):
            self.affine = affine_of(label)
            is_inverted = meta.get(INVERTED_KEY) or len(label.applied_operations) < len(network.applied_operations)
        elif fits_network or fits_input:
            on_input = fits_input and (is_inverted or not fits_network)
            self.affine = loaded_affine(network) if on_input else affine_of(network)
        else:
            raise InputError(
                f"{source_of(network)}: its label has the size {self.shape} and no affine, so it cannot be measured. "
                "Let each step of the postprocessing return a MetaTensor."
            )
        self._is_on_input = fits_input and np.allclose(self.affine, loaded_affine(network), atol=1e-3)
        self._is_on_network = fits_network and np.allclose(self.affine, affine_of(network), atol=1e-3)
        if self._is_on_network and self._is_on_input and is_inverted and sampled.way_back:
            self._is_on_network = False

    @property
    def voxel_size(self) -> float:
        """The size of a voxel of the label, in the unit of the grid's ``size_name``. Pixels are counted as they are."""
        if self.grid.size_name == "pixels":
            return 1.0
        return self.grid.voxel_size * self._input_voxels_in_one(self.affine, self._is_on_network)

    def voxel_size_of(self, map_: MetaTensor) -> float:
        """Return the size of a voxel of the network's grid or of the input's, in the same unit."""
        other = self._input_voxels_in_one(affine_of(map_), not map_.meta.get(INVERTED_KEY))
        return self.voxel_size * other / self._input_voxels_in_one(self.affine, self._is_on_network)

    def network_voxels(self, voxels: np.ndarray) -> np.ndarray:
        """Return the nearest voxel of the network's grid for each flat index into the label, or -1 beyond it."""
        network = self.sampled.frame
        if self._is_on_network:
            return voxels
        if self._is_on_input and self.sampled.way_back:
            return voxels if self.sampled.way_back.changes_nothing else self._nearest_voxels[voxels]
        places = np.zeros((len(voxels), 3))
        places[:, : len(self.shape)] = np.array(np.unravel_index(voxels, self.shape)).T
        places = apply_affine(np.linalg.solve(affine_of(network), self.affine), places)[:, : len(self.shape)].round()
        inside = ((places >= 0) & (places < network.shape[1:])).all(axis=1)
        return np.where(inside, np.ravel_multi_index(tuple(places.astype(int).T), network.shape[1:], mode="clip"), -1)

    def lies_on(self, frame: MetaTensor) -> bool:
        """Whether it has the very voxels of a map, on the network's grid or on the input's."""
        if frame.meta.get(INVERTED_KEY):
            return self._is_on_input and not (self._is_on_network and self._has_own_moves)
        return self._is_on_network

    def nearest_to(self, frame: MetaTensor) -> np.ndarray:
        """Return, for each voxel of such a map, the flat index of the label's nearest, or -1 beyond it."""
        if self._is_on_network and frame.meta.get(INVERTED_KEY):
            return self._nearest_voxels
        return nearest_voxels(np.linalg.solve(self.affine, affine_of(frame)), frame.shape[1:], self.shape)

    def on_grid_of(self, frame: MetaTensor) -> MetaTensor:
        """Return the label on the grid of a map, by nearest neighbour."""
        values = self.values.reshape(len(self.values), -1)
        if not self.lies_on(frame):
            nearest = self.nearest_to(frame)
            values = values[:, nearest] * (nearest >= 0)
        return tagged(torch.from_numpy(values).view(-1, *frame.shape[1:]), frame, "label")

    @cached_property
    def parts(self) -> list[LabelPart]:
        """Its structures in the order of their values, without any sure piece that the label lacks."""
        return [
            LabelPart(value, voxels, self._without_removed(doubt, voxels), channel)
            for value, voxels, doubt, channel in self._candidates()
        ]

    def doubt_of_union(self, parts: Sequence[LabelPart], voxels: np.ndarray) -> VoxelDoubt:
        """Return the doubt about several of its structures, which together have these ``voxels``."""
        channels = [part.channel for part in parts if part.channel is not None]
        if parts and len(channels) == len(parts):
            return self._without_removed(self.sampled.union_of_structures(channels), voxels)
        by_value = self._outcomes_by_value(group_by_value(self.values)) if parts else {}
        outcomes = sorted({outcome for part in parts for outcome in by_value[part.value]})
        return self._without_removed(self.sampled.union(outcomes), voxels)

    @property
    def _has_own_moves(self) -> bool:
        """Whether a step of the user's own has moved the voxels, of which the network's affine knows nothing."""
        return bool(self.sampled.way_back and self.sampled.way_back.moving_steps)

    def _input_voxels_in_one(self, affine: np.ndarray, is_network_grid: bool) -> float:
        if is_network_grid and self._has_own_moves:
            return self.sampled.way_back.input_voxels_in_one  # type: ignore[union-attr]
        return voxel_ml(affine) / voxel_ml(loaded_affine(self.sampled.frame))

    @cached_property
    def _nearest_voxels(self) -> np.ndarray:
        return without_metadata(self.sampled.way_back.nearest_voxels).numpy().ravel()  # type: ignore[union-attr]

    def _candidates(self) -> Iterator[tuple[int, np.ndarray, VoxelDoubt, int | None]]:
        """Yield the fields of each ``LabelPart``."""
        sampled, count = self.sampled, self.sampled.num_structures
        stated = self.structure_values if len(self.structure_values) == count else ()
        if len(self.values) > 1:
            for channel, (value, mask) in enumerate(
                zip(stated or range(1, count + 1), self.values[-count:], strict=True)
            ):
                yield value, np.flatnonzero(mask), sampled.structure(channel), channel
            return
        by_value, nothing = group_by_value(self.values), np.zeros(0, dtype=np.int64)
        if self.nested_values or (stated and by_value.keys() <= set(stated)):
            for channel, value in enumerate(self.nested_values or stated):
                parts = [by_value.get(part, nothing) for part in self.nested_values.get(value, (value,))]
                voxels = parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts))
                yield value, voxels, sampled.structure(channel), channel
            return
        are_classes = sampled.activation == "softmax" or count == 1
        for value, outcomes in sorted(self._outcomes_by_value(by_value).items()):
            if are_classes and len(outcomes) == 1 and outcomes[0] > 0:
                yield value, by_value.get(value, nothing), sampled.structure(outcomes[0] - 1), outcomes[0] - 1
            else:
                yield value, by_value.get(value, nothing), sampled.union(outcomes), None

    def _outcomes_by_value(self, voxels_by_value: Mapping[int, np.ndarray]) -> dict[int, list[int]]:
        """Return the network's outcomes that each value stands for. A postprocessing may renumber and merge them."""
        sampled = self.sampled
        are_classes = sampled.activation == "softmax" or sampled.num_structures == 1
        classes = range(1, sampled.num_structures + 1) if are_classes else range(0)
        beneath = {value: self._count_outcomes(voxels) for value, voxels in sorted(voxels_by_value.items())}
        by_value: dict[int, list[int]] = {}
        for outcome in sorted({outcome for counts in beneath.values() for outcome in counts} - {0}):
            above = Counter({value: counts[outcome] for value, counts in beneath.items()})
            # A speck can vanish under its neighbour, which is no renumbering.
            if above.total() >= _MIN_VOXELS or not are_classes or _commonest(above) not in classes:
                by_value.setdefault(_commonest(above), []).append(outcome)
        is_renumbered = any(outcomes != [value] for value, outcomes in by_value.items())
        if are_classes and not is_renumbered and max(beneath, default=0) < classes.stop:
            return {index: [index] for index in classes}
        for value in beneath.keys() - by_value.keys():
            by_value[value] = [_commonest(beneath[value]) or (value if value in classes else 1)]
        return by_value or {1: [1]}

    def _count_outcomes(self, voxels: np.ndarray) -> Counter[int]:
        """Count the network's outcomes beneath these voxels of the label."""
        nearest = self.network_voxels(voxels)
        outcomes, counts = np.unique(self.sampled.outcomes.ravel()[nearest] * (nearest >= 0), return_counts=True)
        return Counter(dict(zip(outcomes.tolist(), counts.tolist(), strict=True)))

    def _without_removed(self, doubt: VoxelDoubt, voxels: np.ndarray) -> VoxelDoubt:
        is_beneath, positions = find_among(doubt.voxels, self.network_voxels(voxels))
        is_labelled = np.zeros(len(doubt.voxels), dtype=bool)
        is_labelled[positions[is_beneath]] = True
        # A label that lies nowhere near what the network found has not merely lost some pieces.
        # Nor has an empty one: there the doubt is all that says how much may have been missed.
        if is_labelled[doubt.is_sure].all() or not is_labelled.any():
            return doubt
        regions = number_pieces(doubt.voxels, doubt.shape)
        sure = np.unique(regions[doubt.is_sure])
        if len(sure) == 1 and len(voxels) >= doubt.mask.sum() * self._voxels_per_network_voxel / 2:
            return doubt
        return doubt.without(np.isin(regions, np.setdiff1d(sure, regions[is_labelled])))

    @property
    def _voxels_per_network_voxel(self) -> float:
        return self.voxel_size_of(self.sampled.frame) / self.voxel_size


def _commonest(counts: Counter[int]) -> int:
    return counts.most_common(1)[0][0]

"""The sampled maps of a large scan with many classes, of which each voxel keeps its likeliest few."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from monai.data import MetaTensor
from typing_extensions import Self

from monai_uq.base.settings import CalibrationKey
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import SOURCE_KEY
from monai_uq.prediction.doubt import CERTAIN, VoxelDoubt
from monai_uq.prediction.maps import REDUCTION_KEY, kind_of_map, tagged
from monai_uq.prediction.sampled import SampledMaps
from monai_uq.prediction.voxel_sets import group_by_value
from monai_uq.prediction.way_back import WayBack
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.top_classes import NUM_KEPT, TopClasses, TopClassResult, find_largest

# Between voxels that are this sure of one class, the nearest stands for their interpolation.
_LOG_SURE = math.log(0.9995)
# In voxels. Positions come back from MONAI with rounding errors.
_ON_A_VOXEL = 1e-3


@dataclass(frozen=True, repr=False)
class TopClassMaps(SampledMaps):
    """There is no "prob" among its maps, and its ``votes`` (N, 4) are for the classes of ``top``."""

    top: TopClasses = field(kw_only=True)

    @classmethod
    def of(cls, result: TopClassResult, way_back: WayBack, sampling: CalibrationKey) -> Self:
        total = result.top.total_variance().view_as(result.maps["epistemic"])
        epistemic = result.maps["epistemic"].clamp_(max=total)
        maps = {}
        for name, values in (result.maps | {"aleatoric": total.sub_(epistemic)}).items():
            maps[name] = tagged(values, way_back.image, kind_of_map(name))
            maps[name].meta |= {SOURCE_KEY: result.source, REDUCTION_KEY: "summary"}
        return cls(maps, result.votes, sampling, way_back, top=result.top)

    @property
    def frame(self) -> MetaTensor:
        return self.maps["epistemic"]

    @property
    def activation(self) -> Activation:
        return "softmax"

    @property
    def num_classes(self) -> int:
        return self.top.num_classes

    @cached_property
    def outcomes(self) -> np.ndarray:
        return self.top.classes[:, 0].contiguous().view(self.frame.shape[1:]).numpy()

    @cached_property
    def on_input_grid(self) -> TopClasses:
        """Its probabilities, interpolated as a dense map's would be."""
        assert self.way_back
        return move_top_classes(self.top, self.way_back)

    def _structure(self, index: int) -> VoxelDoubt:
        return self._union([index + 1])

    def _union(self, outcomes: Sequence[int]) -> VoxelDoubt:
        of_classes = [self._places_by_class.get(outcome, np.zeros(0, dtype=int)) for outcome in outcomes]
        if 0 in outcomes:
            of_classes.append(np.flatnonzero(self.top.classes.numpy() == 0))
        places = np.concatenate([np.zeros(0, dtype=int), *of_classes])
        voxels = places // NUM_KEPT if len(outcomes) == 1 else np.unique(places // NUM_KEPT)
        probability, votes = np.empty((2, len(voxels)), dtype=np.float32)
        for start in range(0, len(voxels), 1 << 20):
            block = slice(start, start + (1 << 20))
            counts = np.isin(self.top.classes.numpy()[voxels[block]], outcomes)
            logarithms = self.top.log_probabilities[voxels[block], :-1]
            probability[block] = (logarithms.float().exp().numpy() * counts).sum(axis=1).clip(max=1)
            votes[block] = (self.votes[voxels[block]].float().numpy() * counts).sum(axis=1).clip(max=1)
        mask = np.isin(self.outcomes.ravel()[voxels], outcomes)
        return VoxelDoubt(self.outcomes.shape, voxels, mask, probability, votes, self._differing(voxels, votes))

    def _votes_at(self, voxels: np.ndarray) -> np.ndarray:
        shares = self.votes[voxels].float().numpy().T
        return np.vstack([shares, (1 - shares.sum(axis=0)).clip(min=0)])

    @cached_property
    def _places_by_class(self) -> dict[int, np.ndarray]:
        return places_by_class(self.top, self.votes)


def places_by_class(top: TopClasses, votes: torch.Tensor | None = None) -> dict[int, np.ndarray]:
    """Return the flat indices into ``top.classes`` at which each class but the background is not negligible."""
    parts: dict[int, list[np.ndarray]] = {}
    index_type = np.int32 if top.classes.numel() < 2**31 else np.int64
    for block in top.blocks():
        counts = top.log_probabilities[block, :-1] > math.log(CERTAIN)
        counts[:, 0] = True
        if votes is not None:
            counts |= votes[block] > 0
        for class_index, places in group_by_value((top.classes[block] * counts).numpy()).items():
            parts.setdefault(class_index, []).append((places + block.start * NUM_KEPT).astype(index_type))
    return {class_index: np.concatenate(parts.pop(class_index)) for class_index in list(parts)}


def move_top_classes(top: TopClasses, way_back: WayBack) -> TopClasses:
    """Move them to the input's grid. Space that was cropped away becomes certain background."""
    if way_back.changes_nothing:
        return top
    shape, positions = way_back.image.shape[1:], [axis.flatten() for axis in way_back.positions()]
    coverage = without_metadata(way_back.coverage).flatten()
    moved = TopClasses.empty(len(coverage), top.num_classes)
    for block in moved.blocks():
        corners, weights = _corners([axis[block] for axis in positions], shape)
        nearest = corners.gather(1, weights.argmax(dim=1, keepdim=True))[:, 0]
        moved.classes[block], moved.log_probabilities[block] = top.classes[nearest], top.log_probabilities[nearest]
        is_alike = top.classes[corners, 0] == moved.classes[block, :1]
        is_plain = (is_alike & (top.log_probabilities[corners, 0] > _LOG_SURE)).all(dim=1) | (weights.amax(dim=1) == 1)
        (mixed,) = (~is_plain | (coverage[block] < 1 - _ON_A_VOXEL)).nonzero(as_tuple=True)
        probabilities = _interpolate(top, corners[mixed], weights[mixed])
        probabilities *= coverage[block][mixed, None]
        probabilities[:, 0] += 1 - coverage[block][mixed]
        classes = find_largest(probabilities, NUM_KEPT)
        moved.store(mixed + block.start, classes, probabilities.gather(1, classes))
    return moved


def _corners(positions: Sequence[torch.Tensor], shape: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the flat indices (n, corners) of the voxels around n positions, and their linear weights."""
    corners = torch.zeros(len(positions[0]), 1, dtype=torch.long)
    weights = torch.ones(corners.shape)
    for position, size in zip(positions, shape, strict=True):
        is_whole = (position - position.round()).abs() < _ON_A_VOXEL
        position = position.round().where(is_whole, position).clamp(0, size - 1)[:, None]
        below, share = position.floor(), position.frac()
        sides = [(below, 1 - share)] if is_whole.all() else [(below, 1 - share), (position.ceil(), share)]
        corners = torch.cat([corners * size + index.long() for index, _ in sides], dim=1)
        weights = torch.cat([weights * weight for _, weight in sides], dim=1)
    return corners, weights


def _interpolate(top: TopClasses, corners: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Probabilities (n, K). Every class starts from the value of the classes that are not kept."""
    slots = top.log_probabilities[corners].float().exp() * weights[..., None]
    values = slots[..., -1].sum(dim=1, keepdim=True).repeat(1, top.num_classes)
    values.scatter_add_(1, top.classes[corners].flatten(1).long(), (slots[..., :-1] - slots[..., -1:]).flatten(1))
    return values

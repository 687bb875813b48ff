"""The sampled maps of a large scan with many classes, of which each voxel keeps its likeliest few."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from typing_extensions import Self

from monai_uq.base.settings import CalibrationKey
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import SOURCE_KEY
from monai_uq.prediction.doubt import CERTAIN, VoxelDoubt
from monai_uq.prediction.maps import REDUCTION_KEY, kind_of_map, tagged
from monai_uq.prediction.sampled import ONE_SAMPLE, SampledMaps
from monai_uq.prediction.voxel_sets import group_by_value
from monai_uq.prediction.way_back import WayBack
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.top_classes import NUM_KEPT, TopClasses, TopClassResult

# Between voxels that are this sure of one class, the nearest stands for their interpolation.
_SURE = 0.9995
# So many voxels are worked on at once, by each thread.
_BLOCK = 1 << 17
# Every number in half precision, by its bits. Compiled loops cannot read that precision themselves.
_HALVES = torch.from_numpy(np.arange(2**16, dtype=np.uint16).view(np.float16))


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
        if result.source == ONE_SAMPLE:
            del maps["epistemic"]
        return cls(maps, result.votes, sampling, way_back, top=result.top)

    @property
    def frame(self) -> MetaTensor:
        return self.maps["aleatoric"]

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
        is_wanted = np.isin(np.arange(self.num_classes), outcomes)
        mask = is_wanted.take(self.outcomes.take(voxels))
        for start in range(0, len(voxels), _BLOCK):
            block = slice(start, start + _BLOCK)
            classes, logarithms, shares = (
                part.numpy().take(voxels[block], axis=0)
                for part in (self.top.classes, self.top.log_probabilities, self.votes)
            )
            counts, ones = torch.from_numpy(is_wanted.take(classes)), torch.ones(NUM_KEPT)
            probabilities = torch.from_numpy(logarithms).float().exp_()[:, :-1]
            probability[block] = (probabilities.mul_(counts) @ ones).clamp_(max=1)
            votes[block] = (torch.from_numpy(shares).float().mul_(counts) @ ones).clamp_(max=1)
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
    """Return the likeliest classes on the input's grid. Space that was cropped away becomes certain background."""
    if way_back.changes_nothing:
        return top
    moved = TopClasses.empty(way_back.coverage.numel(), top.num_classes)
    blocks = _interpolate(top, top.log_probabilities, _HALVES.float().exp(), _SURE, way_back)
    for block, classes, logarithms, mixed, probabilities in blocks:
        moved.classes[block], moved.log_probabilities[block] = classes, logarithms
        moved.store(mixed + block.start, classes.index_select(0, mixed), probabilities)
    return moved


def label_from_scores(top: TopClasses, scores: torch.Tensor, way_back: WayBack) -> torch.Tensor:
    """Return the class (N,) with the largest interpolated score at each voxel of the input, and 0 where it was cropped.

    Args:
        scores: (n, 4) in half precision, of the classes that ``top`` keeps. The least stands for all other classes.
    """
    label = top.classes.new_empty(way_back.coverage.numel())
    for block, classes, copied, mixed, _ in _interpolate(top, scores, _HALVES.float(), math.inf, way_back):
        # Where a voxel was copied, its classes are in the order of their probabilities.
        ranks = copied.argmax(dim=1, keepdim=True).index_fill_(0, mixed, 0)
        label[block] = classes.gather(1, ranks)[:, 0]
    return label


class _Interpolated(NamedTuple):
    """One block of n voxels of the input.

    Attributes:
        classes: (n, 4).
        codes: (n, V), of the nearest voxels.
        mixed: (m,), the voxels for which those codes do not stand.
        values: (m, 4), of the classes at those voxels.
    """

    block: slice
    classes: torch.Tensor
    codes: torch.Tensor
    mixed: torch.Tensor
    values: torch.Tensor


def _interpolate(
    top: TopClasses, codes: torch.Tensor, value_of_code: torch.Tensor, sure: float, way_back: WayBack
) -> Iterator[_Interpolated]:
    """Run :func:`interpolate_classes`, which explains the arguments, on the input's voxels block by block."""
    from monai_uq.prediction.top_class_loops import interpolate_classes
    from monai_uq.uncertainty.compiled import on_all_threads

    # The loop takes volumes, so a picture gets a third axis.
    shape, axes = (*way_back.image.shape[1:], 1, 1)[:3], [axis.flatten() for axis in way_back.positions()]
    axes += [torch.zeros(()).expand_as(axes[0])] * (3 - len(axes))
    coverage = without_metadata(way_back.coverage).flatten()
    grid = top.classes.numpy().reshape(*shape, -1), codes.numpy().view(np.uint16).reshape(*shape, -1)
    step = _BLOCK * torch.get_num_threads()
    for start in range(0, len(coverage), step):
        block = slice(start, start + step)
        given = torch.stack([axis[block] for axis in axes], dim=1).numpy(), coverage[block].contiguous().numpy()
        count = len(given[0])
        classes, copied = (np.empty((count, part.shape[-1]), part.dtype) for part in grid)
        values, is_mixed = np.empty((count, NUM_KEPT), np.float32), np.empty(count, bool)
        divided = [*given, classes, copied, values, is_mixed]
        on_all_threads(interpolate_classes, divided, *grid, value_of_code.numpy(), sure, top.num_classes)
        mixed = np.flatnonzero(is_mixed)
        parts = classes, copied.view(np.float16), mixed, values.take(mixed, axis=0)
        yield _Interpolated(block, *map(torch.from_numpy, parts))

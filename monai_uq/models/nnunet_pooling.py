"""Pooling an nnU-Net's passes over all its windows. Each pass counts with the weight that nnU-Net gives its window.

Passes and windows are pooled alike, so two windows that disagree about a voxel add to its epistemic variance.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from monai_uq.inferers.slabs import Slabs
from monai_uq.inferers.tally import SampleStatistics
from monai_uq.inferers.top_tally import TopClassStatistics
from monai_uq.inferers.windows import Box, Statistics
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.moments import decompose, require_finite
from monai_uq.uncertainty.result import UncertaintyResult, reduce_variance
from monai_uq.uncertainty.top_classes import NUM_KEPT, TopClassResult
from monai_uq.upstream.nnunet import Window

# Below a voxel's largest logit. The slabs blend no larger scores.
_MAX_LOGIT_GAP = 127


class WeightedSums:
    """The sums on the CPU of windows' maps in an image of ``shape``, each voxel with its ``weight`` (*window)."""

    def __init__(self, shape: Sequence[int], weight: torch.Tensor) -> None:
        self.shape, self.weight = tuple(shape), weight
        self._boxes: list[Box] = []
        self._sums: Statistics = {}

    def add(self, box: Box, statistics: Statistics) -> None:
        """Add one window's maps (1, C, *window)."""
        # Whatever can run out of memory comes first, so that a window is never added in part.
        parts = {name: part[0].cpu() for name, part in statistics.items()}
        self._sums = self._sums or {name: torch.zeros(len(part), *self.shape) for name, part in parts.items()}
        for name, part in parts.items():
            self._sums[name][(slice(None), *box)].addcmul_(part, self.weight)
        self._boxes.append(box)

    def pop_mean(self, name: str) -> torch.Tensor:
        """Return one map's weighted mean (1, C, *shape), which takes the memory of its sum."""
        return self._sums.pop(name)[None].div_(self._total)

    def pop_means(self) -> Statistics:
        return {name: self.pop_mean(name) for name in list(self._sums)}

    @cached_property
    def _total(self) -> torch.Tensor:
        """The sum of the weights. It is made after the last window, when there is more room."""
        total = torch.zeros(self.shape)
        for box in self._boxes:
            total[box] += self.weight
        return total


class LogitSum:
    """The sum of the logits (1, K, X, Y, Z) of one window's passes."""

    total: torch.Tensor

    def __init__(self) -> None:
        self.count = 0

    def add(self, logits: torch.Tensor) -> None:
        self.total = self.total.add_(logits) if self.count else logits.to(torch.float32, copy=True)
        self.count += 1


class ManyLogitsSum(LogitSum):
    """That sum for a softmax, in half the memory. It counts from each voxel's largest logit, where it is finest."""

    def add(self, logits: torch.Tensor) -> None:
        if not self.count:
            self.total = torch.zeros_like(logits, dtype=torch.float16)
        self.count += 1
        for total, plane in zip(self.total.unbind(dim=2), logits.unbind(dim=2), strict=True):
            total += plane.float().sub(plane.amax(dim=1, keepdim=True)).clamp_(min=-_MAX_LOGIT_GAP).half()


class WindowPool:
    """What both pools share: the statistics of one window, without its padding.

    Args:
        shape: of the image (3,), which nnU-Net pads evenly where it is smaller than a window.
        weight: (*window), in 2D or 3D.
        num_samples: the passes over each window or, if sampling ``is_adaptive``, the most that one gets.
    """

    def __init__(self, shape: Sequence[int], weight: torch.Tensor, num_samples: int, is_adaptive: bool) -> None:
        self.shape, self.num_samples, self.is_adaptive = tuple(shape), num_samples, is_adaptive
        self._window_size = (1, *weight.shape)[-3:]
        margins = [max(window - size, 0) // 2 for window, size in zip(self._window_size, shape, strict=True)]
        self._inside = [slice(margin, margin + size) for margin, size in zip(margins, shape, strict=True)]
        self.weight = self._without_padding(weight[None, None].float())[0, 0]

    def _without_padding(self, values: torch.Tensor) -> torch.Tensor:
        """Return the part (B, C, X, Y, Z) of a 2D or 3D window's values that lies in the image."""
        return values.view(*values.shape[:2], *self._window_size)[(slice(None), slice(None), *self._inside)]

    def _box_of(self, window: Window) -> Box:
        starts = [side.start if isinstance(side, slice) else side for side in window]
        return tuple(slice(start, start + size) for start, size in zip(starts, self.weight.shape, strict=True))

    def _tally(
        self, tally: SampleStatistics, samples: Iterable[torch.Tensor], logit_sum: LogitSum | None
    ) -> Statistics:
        """Return one window's statistics (1, C, X, Y, Z), and add its passes to any ``logit_sum``."""
        count = 0
        for sample in samples:
            logits = self._without_padding(sample)
            tally.update(logits)
            if logit_sum:
                logit_sum.add(logits)
            count += 1
            # With many classes they take a gigabyte, which the next pass needs.
            del sample, logits
        statistics = tally.statistics()
        del statistics["disagreement"]
        if self.is_adaptive:
            statistics["samples_spent"] = torch.full_like(statistics["epistemic"], count)
            # Equation 4 divides by the number of passes, so a few of them vary less than all would.
            statistics["epistemic"] *= (1 - 1 / self.num_samples) / (1 - 1 / count)
        return statistics

    def _pairs_correction(self, blended: Statistics) -> torch.Tensor | float:
        """Return the factor from the share of all pairs of passes that differ to that of pairs of different passes."""
        if self.is_adaptive:
            return blended["samples_spent"] / (blended["samples_spent"] - 1)
        return self.num_samples / max(self.num_samples - 1, 1)


class DensePool(WindowPool):
    """The pool that holds every class of every voxel."""

    def __init__(
        self, shape: Sequence[int], weight: torch.Tensor, num_samples: int, is_adaptive: bool, activation: Activation
    ) -> None:
        super().__init__(shape, weight, num_samples, is_adaptive)
        self.activation: Activation = activation
        self._sums = WeightedSums(shape, self.weight)

    def add(self, window: Window, samples: Iterable[torch.Tensor], with_logits: bool = False) -> None:
        """Add the logits (1, K, *window) of passes over a window. ``with_logits`` also blends their mean."""
        tally = SampleStatistics(self.activation, True, False, "summary", math.prod(self.shape))
        logit_sum = LogitSum() if with_logits else None
        statistics = self._tally(tally, samples, logit_sum)
        if logit_sum:
            statistics["logits"] = logit_sum.total.div_(logit_sum.count)
        statistics["squares"] = statistics.pop("epistemic") + self._summary(statistics["mean"].square())
        self._sums.add(self._box_of(window), statistics)

    def mean_logits(self) -> torch.Tensor:
        """Return the blended logits (K, *shape) of windows that were added ``with_logits``, and let go of them."""
        return self._sums.pop_mean("logits")[0]

    def result(self) -> UncertaintyResult:
        """Return the maps (C, *shape)."""
        blended = self._sums.pop_means()
        mean, votes = blended["mean"], blended["votes"]
        epistemic = (blended["squares"] - self._summary(mean.square())).clamp_(min=0)
        result = replace(
            decompose(self.activation, mean, epistemic, reduction="summary"),
            votes=votes,
            disagreement=self._share_differing(votes) * self._pairs_correction(blended),
            samples_spent=blended.get("samples_spent"),
        )
        return result.apply(lambda map_: map_[0])

    def _summary(self, by_class: torch.Tensor) -> torch.Tensor:
        return reduce_variance(by_class, self.activation, "summary", dim=1)

    def _share_differing(self, votes: torch.Tensor) -> torch.Tensor:
        """Return the share of all pairs of passes whose labels differ."""
        variances = (votes * (1 - votes)).clamp_(min=0)
        if self.activation == "sigmoid":
            return 2 * variances
        foreground = votes.sum(dim=1, keepdim=True).clamp(max=1)
        return variances.sum(dim=1, keepdim=True) + foreground * (1 - foreground)


class TopClassPool(WindowPool):
    """The pool of a softmax that holds only each voxel's likeliest classes. It puts them in the file's axis order.

    Args:
        turn: from nnU-Net's axes to the file's, as nibabel's ``io_orientation`` gives it.
    """

    def __init__(
        self,
        shape: Sequence[int],
        weight: torch.Tensor,
        num_samples: int,
        is_adaptive: bool,
        num_classes: int,
        turn: np.ndarray,
    ) -> None:
        super().__init__(shape, weight, num_samples, is_adaptive)
        self._order, self._flipped = turn[:, 0].argsort().tolist(), np.flatnonzero(turn[:, 1] < 0).tolist()
        self.turned_shape = tuple(shape[axis] for axis in self._order)
        turned_weight = self._turned(self.weight[None, None])[0, 0].contiguous()
        self._sums = WeightedSums(self.turned_shape, turned_weight)
        self._slabs = Slabs(self.turned_shape, turned_weight, num_classes)
        self._spare: list[list[torch.Tensor]] = []

    def place_of(self, window: Window) -> int:
        """Return a window's start along the file's first axis. Windows must be added in that order."""
        return self._turned_box(window)[0].start

    def add(self, window: Window, samples: Iterable[torch.Tensor]) -> None:
        """Add the logits (1, K, *window) of all passes over a window."""
        logit_sum = ManyLogitsSum()
        statistics = self._tally(TopClassStatistics(True, self._spare), samples, logit_sum)
        totals, classes = logit_sum.total.movedim(1, -1), statistics["classes"].movedim(1, -1)
        logits = totals.gather(-1, classes.long()).float().div_(logit_sum.count).movedim(-1, 1)
        del logit_sum, totals
        # A class that a window does not keep then counts as its least likely one.
        statistics["scores"] = logits.sub_(logits.amin(dim=1, keepdim=True))
        kept_squares = require_finite(statistics["mean"])[:, :NUM_KEPT].square().sum(dim=1, keepdim=True)
        statistics["squares"] = statistics.pop("epistemic") + kept_squares
        turned, box = {name: self._turned(part).cpu() for name, part in statistics.items()}, self._turned_box(window)
        self._slabs.add(box, *(turned.pop(name)[0].movedim(0, -1) for name in ("classes", "mean", "votes", "scores")))
        self._sums.add(box, turned)

    def result(self, source: str) -> tuple[TopClassResult, torch.Tensor]:
        """Return the maps, and the kept classes' mean logits (N, 4) above those of the other classes."""
        self._spare.clear()
        self._slabs.finish()
        slabs, blended = self._slabs, self._sums.pop_means()
        epistemic = blended.pop("squares")
        disagreement = torch.empty_like(epistemic)
        for block in slabs.top.blocks():
            epistemic.view(-1)[block] -= (2 * slabs.top.log_probabilities[block, :-1].float()).exp().sum(dim=1)
            disagreement.view(-1)[block] = 1 - slabs.votes[block].float().square().sum(dim=1)
        disagreement.mul_(self._pairs_correction(blended)).clamp_(0, 1)
        maps = {"epistemic": epistemic.clamp_(min=0), "disagreement": disagreement, **blended}
        result = TopClassResult(slabs.top, slabs.votes, {name: map_[0] for name, map_ in maps.items()}, source)
        return result, slabs.scores

    def _turned(self, values: torch.Tensor) -> torch.Tensor:
        flipped = values.flip([2 + axis for axis in self._flipped]) if self._flipped else values
        return flipped.permute(0, 1, *(2 + axis for axis in self._order))

    def _turned_box(self, window: Window) -> Box:
        box = list(self._box_of(window))
        for axis in self._flipped:
            box[axis] = slice(self.shape[axis] - box[axis].stop, self.shape[axis] - box[axis].start)
        return tuple(box[axis] for axis in self._order)

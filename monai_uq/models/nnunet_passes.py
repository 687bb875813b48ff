"""Which fold and mirror each pass of an nnU-Net takes, and how many passes a window gets."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from monai_uq.inferers.kernels import FastKernels
from monai_uq.inferers.rounding import RoundingCheck, can_use_bfloat16, precision
from monai_uq.inferers.windows import Box
from monai_uq.uncertainty.activation import Activation, to_probabilities
from monai_uq.upstream.nnunet import Window, lay_windows

if TYPE_CHECKING:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

# One fold alone cannot show that another sees something in a window.
_FIRST_LOOK = 2
# Fewer passes than this say too little about how well they agree.
_SHORTEST_ROUND = 4
# Of one pass's logits.
_MAX_COPIED = 1 << 24


@dataclass(frozen=True)
class Pass:
    """One run of the network over a window.

    Attributes:
        fold: the position among the folds in use.
        flips: the axes of a batch (B, C, *window) that are mirrored.
    """

    fold: int
    flips: tuple[int, ...]


def spread_passes(num_folds: int, mirror_axes: Sequence[int]) -> list[Pass]:
    """Return every fold under every mirror, in an order of which any beginning uses folds and mirrors evenly.

    The folds take turns, and so do the mirrors. Each mirror is followed by its opposite, so that every axis is
    flipped in half of the passes.

    Args:
        mirror_axes: the spatial axes that may be flipped, counted from 0.
    """
    axes = [axis + 2 for axis in mirror_axes]
    subsets = [flips for count in range(len(axes) + 1) for flips in itertools.combinations(axes, count)]
    # The flips of an even number of axes lead, since those differ from each other in the most axes.
    subsets.sort(key=lambda flips: len(flips) % 2)
    pairs = [(flips, tuple(axis for axis in axes if axis not in flips)) for flips in subsets]
    mirrors = list(dict.fromkeys(itertools.chain.from_iterable(pairs)))
    # After so many passes the same pairs would come again, so the mirrors skip a turn.
    period = math.lcm(num_folds, len(mirrors))
    return [
        Pass(index % num_folds, mirrors[(index + index // period) % len(mirrors)])
        for index in range(num_folds * len(mirrors))
    ]


class WindowSampler:
    """Runs the passes over the windows of one image, window by window.

    Args:
        networks: one for each fold, on ``device``.
        passes: those of each window or, with a ``tolerance``, the most that one gets.
        tolerance: ends a window's passes as soon as :class:`Agreement` finds them enough.
        may_round: allows half precision on a GPU, and on a CPU bfloat16 if it passes the :class:`RoundingCheck`.
    """

    def __init__(
        self,
        networks: Sequence[torch.nn.Module],
        passes: Sequence[Pass],
        activation: Activation,
        tolerance: float | None,
        device: torch.device,
        may_round: bool,
    ) -> None:
        self.networks, self.passes, self.tolerance = networks, passes, tolerance
        self.activation: Activation = activation
        self.device, self.may_round = device, may_round
        self._kernels, self._rounding = FastKernels(), RoundingCheck(activation)

    def sample_image(
        self, predictor: "nnUNetPredictor", image: torch.Tensor, order: Callable[[Window], int] | None = None
    ) -> Iterator[tuple[Window, Iterator[torch.Tensor]]]:
        """Yield each of the predictor's windows over ``image`` (C, X, Y, Z), with its passes' logits (1, K, *window).

        Args:
            order: the key by which the windows are sorted. By default they come in nnU-Net's order.
        """
        padded, windows = lay_windows(predictor, image)
        with_cores = list(zip(windows, window_cores(windows), strict=True))
        if order:
            with_cores.sort(key=lambda pair: order(pair[0]))
        for window, core in with_cores:
            samples = self._samples(padded[(None, slice(None), *window)].to(self.device))
            yield window, self._until_enough(samples, core) if self.tolerance else samples

    def _samples(self, image: torch.Tensor) -> Iterator[torch.Tensor]:
        draw, count = partial(self._run_passes, image), len(self.passes)
        # One pass has no noise beside which rounding would be small.
        if self.may_round and image.is_cpu and count > 1 and can_use_bfloat16(self.networks, image[0, 0].numel()):
            return self._rounding.checked_samples(draw, count)
        return draw(count, False)

    def _run_passes(self, image: torch.Tensor, count: int, in_bfloat16: bool) -> Iterator[torch.Tensor]:
        return (self._run_pass(image, step, in_bfloat16) for step in self.passes[:count])

    def _run_pass(self, image: torch.Tensor, step: Pass, in_bfloat16: bool) -> torch.Tensor:
        in_half = self.may_round and image.is_cuda
        with torch.autocast("cuda") if in_half else precision(in_bfloat16), self._kernels:
            logits = self.networks[step.fold](image.flip(step.flips))
        return _flip_back(logits, step.flips) if step.flips else logits

    def _until_enough(self, samples: Iterator[torch.Tensor], core: Box) -> Iterator[torch.Tensor]:
        assert self.tolerance
        agreement = Agreement(self.activation, self.tolerance, max(len(self.networks), _SHORTEST_ROUND))
        for logits in samples:
            agreement.update(logits[(slice(None), slice(None), *core)])
            yield logits
            if agreement.is_enough:
                return
            # With many classes they take a gigabyte, which the next pass needs.
            del logits


class Agreement:
    """How well the passes over one window agree so far.

    Two passes are enough if they give one label, and no predictive variance in either reaches the tolerance.
    Otherwise the passes come in rounds. The variance of their mean falls with their number, so they are enough once
    their labels' mean Dice loss against each other, divided by the number of rounds, is below the tolerance.
    """

    def __init__(self, activation: Activation, tolerance: float, round_size: int) -> None:
        self.activation: Activation = activation
        self.tolerance, self.round_size = tolerance, round_size
        self._labels: list[torch.Tensor] = []
        self._is_certain = True
        # Summed over all pairs of passes: the voxels whose labels differ, and the foreground voxels of both.
        self._num_differing = self._num_foreground = 0

    def update(self, logits: torch.Tensor) -> None:
        """Add the logits (1, K, *spatial) of one more pass."""
        if self._is_certain and len(self._labels) < _FIRST_LOOK:
            probabilities = to_probabilities(logits, self.activation)
            # Written so that a NaN counts as doubt.
            self._is_certain = bool((1 - probabilities).mul_(probabilities).amax() < self.tolerance)
        label = logits > 0 if self.activation == "sigmoid" else logits.max(dim=1).indices.short()
        for earlier in self._labels:
            self._num_differing += int((label != earlier).count_nonzero())
            self._num_foreground += int(label.count_nonzero() + earlier.count_nonzero())
        self._labels.append(label)

    @property
    def is_enough(self) -> bool:
        if len(self._labels) == _FIRST_LOOK:
            return self._is_certain and not self._num_differing
        num_rounds, num_beyond = divmod(len(self._labels), self.round_size)
        return not num_beyond and self._num_differing <= self.tolerance * num_rounds * self._num_foreground


def window_cores(windows: Sequence[Window]) -> list[Box]:
    """Return the part of each of a grid's windows to which no other's centre is nearer, in the window's own voxels."""
    boxes = [[side for side in window if isinstance(side, slice)] for window in windows]
    starts = [sorted({side.start for side in sides}) for sides in zip(*boxes, strict=True)]

    def core(side: slice, starts: list[int]) -> slice:
        size, index = side.stop - side.start, starts.index(side.start)
        first = (size - (side.start - starts[index - 1])) // 2 if index else 0
        last = (size + (starts[index + 1] - side.start) + 1) // 2 if side.start < starts[-1] else size
        return slice(first, last)

    return [tuple(map(core, box, starts)) for box in boxes]


def _flip_back(logits: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """Return ``logits.flip(axes)``. Those of many classes are overwritten, since a copy would take a gigabyte."""
    if not logits.is_cpu or logits.numel() <= _MAX_COPIED:
        return logits.flip(axes)
    planes = logits.split(1, dim=2)
    for index, plane in enumerate(planes):
        opposite = len(planes) - 1 - index if 2 in axes else index
        if index <= opposite:
            flipped = plane.flip(axes)
            if index < opposite:
                plane.copy_(planes[opposite].flip(axes))
            planes[opposite].copy_(flipped)
    return logits

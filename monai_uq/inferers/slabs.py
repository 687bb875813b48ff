"""Blending the likeliest classes of sliding windows slab by slab, so that memory does not grow with the classes."""

import math
from collections.abc import Sequence

import torch
from monai.data.utils import compute_importance_map
from monai.inferers import SlidingWindowInferer

from monai_uq.base.errors import InputError
from monai_uq.inferers.windows import Box, CallNetwork, Statistics, Summarizer, Windows
from monai_uq.uncertainty.top_classes import NUM_KEPT, TopClasses, find_largest


class SlabWindows(Windows):
    """The windows of a ``SlidingWindowInferer`` over one image, one at a time and in the order of the first axis.

    Attributes:
        slabs: holds the classes of the last image.
    """

    slabs: "Slabs"

    def __init__(self, inferer: SlidingWindowInferer, num_classes: int) -> None:
        names = ("overlap", "mode", "sigma_scale", "padding_mode", "cval", "sw_device", "progress")
        settings = {name: getattr(inferer, name) for name in names}
        self.sliding = SlidingWindowInferer(inferer.roi_size, 1, device="cpu", **settings)
        super().__init__(self.sliding)
        self.num_classes = num_classes

    def statistics(self, inputs: torch.Tensor, summarize: Summarizer) -> Statistics:
        """Return the blended maps that have one channel, and leave the blended classes in ``slabs``."""
        size = self.window_size(inputs)
        weight = compute_importance_map(size, self.sliding.mode, self.sliding.sigma_scale)
        self.slabs = Slabs(inputs.shape[2:], weight, self.num_classes)

        def summarize_window(image: torch.Tensor, call: CallNetwork, boxes: Sequence[Box]) -> Statistics:
            statistics = summarize(image, call, boxes)
            if statistics["mean"].shape[2:] != size:
                raise InputError(f"The network's output is not of its window's size, {size}. Pad it to that size.")
            self.slabs.add(boxes[0], *(statistics.pop(name)[0].movedim(0, -1) for name in ("classes", "mean", "votes")))
            return statistics

        blended = super().statistics(inputs, summarize_window)
        self.slabs.finish()
        return blended


class Slabs:
    """The weighted sums of as many planes as a window is thick. A plane is finished once the windows have passed it.

    Args:
        shape: the size of the image. Boxes lie in the image as MONAI pads it to hold one window.
        weight: each voxel's weight in the blend, (*window).

    Attributes:
        top: the likeliest classes of the image's N voxels.
        votes: (N, 4), the share of the votes for the classes of ``top``.
    """

    def __init__(self, shape: Sequence[int], weight: torch.Tensor, num_classes: int) -> None:
        self.weight = weight
        self.padded = [max(size, window) for size, window in zip(shape, weight.shape, strict=True)]
        margins = [(padded - size) // 2 for padded, size in zip(self.padded, shape, strict=True)]
        self.inside = [slice(margin, margin + size) for margin, size in zip(margins, shape, strict=True)]
        self.top = TopClasses.empty(math.prod(shape), num_classes)
        self.votes = torch.empty(math.prod(shape), NUM_KEPT, dtype=torch.float16)
        self._open: dict[int, _Plane] = {}
        self._storage: list[torch.Tensor] = []

    def add(self, box: Box, classes: torch.Tensor, mean: torch.Tensor, votes: torch.Tensor) -> None:
        """Add one window's likeliest classes, their probabilities and their votes, each (*window, 8)."""
        self.finish(before=box[0].start)
        self.weight = self.weight.to(mean.device)
        if not self._storage:
            # The planes take turns in one block. The C library would not give hundreds of small ones back.
            size = (len(self.weight), *self.padded[1:], classes.shape[-1])
            self._storage = [classes.new_empty(size), mean.new_empty(size), mean.new_empty(size)]
            self._storage.append(mean.new_empty(*size[:-1], 1))
        for index, *parts in zip(range(box[0].start, box[0].stop), self.weight, classes, mean, votes, strict=True):
            if index not in self._open:
                self._open[index] = _Plane(self.top.num_classes, [part[index % len(part)] for part in self._storage])
            self._open[index].add(box[1:], *parts)

    def finish(self, before: float = math.inf) -> None:
        for index in [index for index in self._open if index < before]:
            plane, row = self._open.pop(index), index - self.inside[0].start
            if 0 <= row < self.inside[0].stop - self.inside[0].start:
                classes, mean, votes = plane.blend(tuple(self.inside[1:]))
                voxels = slice(row * len(classes), (row + 1) * len(classes))
                self.top.store(voxels, classes, mean)
                self.votes[voxels] = votes[:, :NUM_KEPT].to(self.votes)
        if before == math.inf:
            self._storage = []


class _Plane:
    """One plane, in which each voxel holds the classes with the largest weighted sums so far, in falling order.

    Args:
        storage: for its classes, sums and votes (*plane, 8), and its weights (*plane, 1). It is overwritten.
    """

    def __init__(self, num_classes: int, storage: Sequence[torch.Tensor]) -> None:
        self.num_classes = num_classes
        self.classes, self.sums, self.votes, self.weights = storage
        self.classes[:] = torch.arange(self.classes.shape[-1], device=self.classes.device)
        for sums in (self.sums, self.votes, self.weights):
            sums.zero_()

    def add(
        self, box: Box, weight: torch.Tensor, classes: torch.Tensor, mean: torch.Tensor, votes: torch.Tensor
    ) -> None:
        weight, earlier = weight[..., None], self.classes[box]
        # Each earlier class is added to its place among the new ones or, if it has none, stands behind them.
        count = classes.shape[-1]
        ranks = torch.arange(1, count + 1, dtype=torch.uint8, device=classes.device).expand(classes.shape)
        rank_of_class = ranks.new_zeros(*classes.shape[:-1], self.num_classes).scatter_(-1, classes.long(), ranks)
        new_ranks = rank_of_class.gather(-1, earlier.long())
        is_known = new_ranks > 0
        places = new_ranks.where(is_known, ranks + count).long() - 1
        sums, votes = (
            torch.cat([new * weight, torch.zeros_like(new)], dim=-1).scatter_add_(-1, places, old[box])
            for new, old in ((mean, self.sums), (votes, self.votes))
        )
        # A place that was left empty must not outrank a class whose probability is 0.
        sums[..., count:] -= is_known.float()
        order = find_largest(sums, count)
        self.sums[box] = sums.gather(-1, order)
        self.classes[box] = torch.cat([classes, earlier], dim=-1).gather(-1, order)
        self.votes[box] = votes.gather(-1, order)
        self.weights[box] += weight

    def blend(self, box: Box) -> list[torch.Tensor]:
        """Return the classes, probabilities and votes (n, 8) within the box."""
        parts = self.classes[box], self.sums[box] / self.weights[box], self.votes[box] / self.weights[box]
        return [part.flatten(0, -2) for part in parts]

"""Blending the likeliest classes of sliding windows slab by slab, so that memory does not grow with the classes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from monai.data.utils import compute_importance_map
from monai.inferers import SlidingWindowInferer

from monai_uq.base.errors import InputError
from monai_uq.inferers.top_tally import NUM_BLENDED
from monai_uq.inferers.windows import Box, CallNetwork, Statistics, Summarizer, Windows
from monai_uq.uncertainty.top_classes import NUM_KEPT, TopClasses

# Votes and scores are blended in 16 bits, as multiples of these steps.
_MOST_STEPS = 2**16 - 1
_VOTE_STEP, _SCORE_STEP = 1 / _MOST_STEPS, 1 / 512


class SlabWindows(Windows):
    """The windows of a ``SlidingWindowInferer`` over one image, one at a time and in the order of the first axis.

    Attributes:
        slabs: holds the classes of the last image.
    """

    slabs: "Slabs"

    def __init__(self, inferer: SlidingWindowInferer, num_classes: int) -> None:
        if num_classes < NUM_BLENDED:
            raise InputError(f"{num_classes} classes are too few to keep only the likeliest. Call predict instead.")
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
    """The weighted means of as many planes as a window is thick. A plane is finished once the windows have passed it.

    Args:
        shape: the size of the image. Boxes lie in the image as MONAI pads it to hold one window.
        weight: each voxel's weight in the blend, (*window).

    Attributes:
        top: the likeliest classes of the image's N voxels.
        votes: (N, 4), the share of the votes for the classes of ``top``.
        scores: (N, 4), the blended scores of those classes, if the windows came with any.
    """

    def __init__(self, shape: Sequence[int], weight: torch.Tensor, num_classes: int) -> None:
        # The loop takes volumes, so a picture gets a third axis.
        shape = (*shape, 1, 1)[:3]
        self.weight = weight.float().cpu().contiguous().numpy().reshape((*weight.shape, 1, 1)[:3])
        self.padded = [max(size, window) for size, window in zip(shape, self.weight.shape, strict=True)]
        margins = [(padded - size) // 2 for padded, size in zip(self.padded, shape, strict=True)]
        self.inside = [slice(margin, margin + size) for margin, size in zip(margins, shape, strict=True)]
        self.top = TopClasses.empty(math.prod(shape), num_classes)
        # Memory is only taken once it is written.
        self.votes, self.scores = (torch.from_numpy(np.empty(self.top.classes.shape, np.float16)) for _ in range(2))
        self._num_finished = 0
        self._held: tuple[np.ndarray, ...] = ()

    def add(
        self,
        box: Box,
        classes: torch.Tensor,
        mean: torch.Tensor,
        votes: torch.Tensor,
        scores: torch.Tensor | None = None,
    ) -> None:
        """Add one window's likeliest classes, their probabilities and their votes, each (*window, 8).

        Args:
            scores: likewise, any further value of each class, from 0 to 128. A class that is not listed has 0.
        """
        from monai_uq.inferers.slab_loops import blend_window
        from monai_uq.uncertainty.compiled import on_all_threads

        # A compiled loop does not check its indices.
        assert all(
            0 <= side.start <= size - width
            for side, size, width in zip(box, self.padded, self.weight.shape, strict=False)
        )
        if int(classes.amax()) >= self.top.num_classes:
            raise InputError(
                f"The network gives more than the {self.top.num_classes} classes that were stated. Mend its metadata."
            )
        self.finish(before=box[0].start)
        steps = [votes / _VOTE_STEP] if scores is None else [votes / _VOTE_STEP, scores.float() / _SCORE_STEP]
        others = torch.stack([part.round_().clamp_(0, _MOST_STEPS).cpu().to(torch.uint16) for part in steps], dim=-2)
        window = [
            part.cpu().contiguous().numpy().reshape(*self.weight.shape, *part.shape[len(box) :])
            for part in (classes.to(self.top.classes.dtype), mean.float(), others)
        ]
        if not self._held:
            size = (len(self.weight), *self.padded[1:])
            self._held = tuple(np.full((*size, *part.shape[3:]), 0, part.dtype) for part in (self.weight, *window))
        # The planes take turns in that memory.
        planes = np.arange(box[0].start, box[0].stop) % len(self.weight)
        corner = (*(int(side.start) for side in box[1:]), 0, 0)[:2]
        on_all_threads(blend_window, [planes, self.weight, *window], corner, self._held, self.top.num_classes)

    def finish(self, before: int | None = None) -> None:
        """Store the planes that come ``before`` this one, and by default all."""
        stop = self.padded[0] if before is None else before
        for index in range(self._num_finished, stop):
            if self.inside[0].start <= index < self.inside[0].stop:
                self._store(index)
            self._held[0][index % len(self.weight)] = 0
        self._num_finished = max(self._num_finished, stop)
        if before is None:
            self._held = ()

    def _store(self, index: int) -> None:
        plane = index % len(self.weight), self.inside[1], self.inside[2]
        classes, mean, others = (torch.from_numpy(part[plane]).flatten(0, 1) for part in self._held[1:])
        row = index - self.inside[0].start
        voxels = slice(row * len(classes), (row + 1) * len(classes))
        self.top.store(voxels, classes, mean)
        kept = others.float()[..., :NUM_KEPT].unbind(dim=1)
        for blended, step, steps in zip((self.votes, self.scores), (_VOTE_STEP, _SCORE_STEP), kept, strict=False):
            blended[voxels] = steps * step

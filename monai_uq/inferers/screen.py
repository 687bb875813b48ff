"""Adaptive sampling's first look at each window."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from monai_uq.inferers.passes import ForwardPasses
from monai_uq.inferers.tally import SampleStatistics
from monai_uq.inferers.views import View
from monai_uq.inferers.windows import Run, Statistics


@dataclass(frozen=True)
class CertaintyCheck:
    """One pass without dropout. Where the network is certain, that lies as near the mean as about ten samples do.

    Attributes:
        passes: runs the networks.
        pause: holds their dropout off.
        tolerance: the predictive variance, of any class at any voxel, from which a window is doubtful.
    """

    passes: ForwardPasses
    pause: Callable[[], AbstractContextManager]
    tolerance: float

    def __call__(self, image: torch.Tensor, run: Run, tally: SampleStatistics) -> tuple[Statistics, torch.Tensor]:
        """The statistics of windows (B, C, *spatial) if they get no samples, and (B,) whether each needs them."""
        with self.pause():
            for _, _, output in self.passes.samples(image, run, [View()]):
                tally.update(output)
        statistics = tally.statistics()
        mean = statistics["mean"]
        # Written so that a NaN counts as doubt.
        doubtful = ~((mean * (1 - mean)).flatten(1).amax(dim=1) < self.tolerance)
        return statistics | {"samples_spent": torch.zeros_like(mean[:, :1])}, doubtful

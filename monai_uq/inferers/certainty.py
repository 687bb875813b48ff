"""Adaptive sampling: a first look at each window, and an estimate for those that then get no samples."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from monai_uq.base.errors import InputError
from monai_uq.inferers.passes import ForwardPasses
from monai_uq.inferers.tally import NewTally, SampleStatistics
from monai_uq.inferers.views import View
from monai_uq.inferers.windows import Box, CallNetwork, Statistics

# The sampled share of a voxel at which eight windows meet, if one of them was sampled.
_LEAST_SAMPLED_SHARE = 1 / 8


def checked_tolerance(tolerance: float | None) -> float | None:
    """Return the tolerance of adaptive sampling, if it is a variance that a probability can reach."""
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 0.25):
        raise InputError(f"tolerance is {tolerance!r}, but must be at least 0 and below 0.25, or None.")
    return tolerance


class CertaintyCheck:
    """One pass without dropout, which finds the windows that need no samples.

    Where the network is certain, that pass lies as near the mean as about ten samples do.

    Args:
        passes: runs the networks.
        pause: holds their dropout off.
        tolerance: the predictive variance, of any class at any voxel, from which a window is doubtful.
    """

    def __init__(self, passes: ForwardPasses, pause: Callable[[], AbstractContextManager], tolerance: float) -> None:
        self.passes, self.pause, self.tolerance = passes, pause, tolerance
        self._blank: tuple[torch.Tensor, Statistics] | None = None

    def __call__(
        self, image: torch.Tensor, call: CallNetwork, new_tally: NewTally, parts: Sequence[Box]
    ) -> tuple[Statistics, torch.Tensor]:
        """Return the statistics of windows (B, C, *spatial) if they get no samples, and (B,) whether each needs them.

        Args:
            parts: the part of each window for which it answers. Without any, each answers for all its voxels.
        """
        statistics = self._statistics(image, call, new_tally)
        mean = statistics["mean"]
        variances = (mean * (1 - mean)).amax(dim=1)
        if parts and variances.shape[1:] == image.shape[2:]:
            largest = torch.stack([variance[part].amax() for variance, part in zip(variances, parts, strict=True)])
        else:
            largest = variances.reshape(len(image), -1).amax(dim=1)
        # Written so that a NaN counts as doubt.
        return statistics | {"samples_spent": torch.zeros_like(mean[:, :1])}, ~(largest < self.tolerance)

    def _statistics(self, image: torch.Tensor, call: CallNetwork, new_tally: NewTally) -> Statistics:
        """Return the statistics of a plain pass. Blank windows, as around a stripped brain, share one pass."""
        values = image.reshape(*image.shape[:2], -1)
        is_blank = (values == values[..., :1]).flatten(1).all(dim=1)
        if not (self.passes.any_batch and is_blank.any()):
            return self._plain_pass(image, call, new_tally())
        if self._blank is None:
            self._blank = image[is_blank][:1], self._plain_pass(image[is_blank][:1], call, new_tally())
        blank, of_blank = self._blank
        statistics = {name: part.repeat_interleave(len(image), dim=0) for name, part in of_blank.items()}
        others = (image != blank).flatten(1).any(dim=1)
        if others.any():
            for name, part in self._plain_pass(image[others], call, new_tally()).items():
                statistics[name][others] = part
        return statistics

    def _plain_pass(self, image: torch.Tensor, call: CallNetwork, tally: SampleStatistics) -> Statistics:
        with self.pause():
            for _, _, output in self.passes.samples(image, call, [View()]):
                tally.update(output)
        return tally.statistics()


def estimate_unsampled(statistics: Statistics, total: torch.Tensor, num_samples: int, tolerance: float) -> None:
    """Add, in place, what the windows without samples would have given to the blended maps (B, C, *spatial).

    By the delta method, a logit of variance s² gives its probability an epistemic variance of s² times the squared
    ``total`` variance, and a mutual information of s² / 2 times that total. s² is fitted to the case's own sampled
    voxels that are as certain as the unsampled ones.
    """
    sampled = (statistics["samples_spent"] / num_samples).clamp(0, 1)
    shapes = {"epistemic": total.square()}
    if "mutual_information" in statistics:
        is_summed = statistics["mutual_information"].shape[1] != total.shape[1]
        shapes["mutual_information"] = total.sum(dim=1, keepdim=True) if is_summed else total
    certain = sampled * (total.amax(dim=1, keepdim=True) < tolerance)
    within_case = tuple(range(1, total.dim()))
    for name, shape in shapes.items():
        measured = statistics[name]
        found, expected = ((part * certain).sum(within_case, keepdim=True) for part in (measured, sampled * shape))
        # A case that has no such voxel takes the factor of all that was sampled.
        factor = (found / expected).where(expected > 0, measured.sum() / (sampled * shape).sum().clamp(min=1e-30))
        # Where a voxel has samples from another window, those say more than the fit.
        measured += (1 - sampled) * (measured + (1 - sampled) * shape * factor)
    statistics["disagreement"].div_(sampled.clamp(min=_LEAST_SAMPLED_SHARE)).clamp_(max=1)

"""The mean probability under independent Gaussian noise on each logit. No class is favoured by its channel."""

import math
from functools import cache

import torch
from torch.nn import functional

from monai_uq.uncertainty.activation import Activation

_NUM_QUANTILES, _NUM_STEPS = 32, 48
_GUMBEL_VARIANCE = math.pi**2 / 6
# The table's span, in standard deviations of a score to either side of its logit's mean.
_LOWEST, _HIGHEST = -8.0, 24.0


def expected_probability(mean: torch.Tensor, std: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Return the mean probability of logits with this mean and deviation, all (B, K, *spatial). It draws nothing."""
    if activation == "softmax":
        return _expected_softmax(mean, std)
    total = torch.zeros_like(mean)
    for quantile in torch.special.ndtri((torch.arange(_NUM_QUANTILES) + 0.5) / _NUM_QUANTILES).tolist():
        total += mean.add(std, alpha=quantile).sigmoid_()
    return total / _NUM_QUANTILES


def _expected_softmax(mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    """Return the mean softmax: the chance that a class has the highest score, once each logit has Gumbel noise too.

    That turns an integral over K noises into one over the level of the highest score. The chance that it lies between
    two levels is shared among the classes by how fast the logarithm of each one's distribution function rises there.
    """
    scale = (std.square() + _GUMBEL_VARIANCE).sqrt()
    lowest = (mean - 3.5 * std - 2.5).amax(dim=1, keepdim=True)
    highest = (mean + 3.5 * std + 6).amax(dim=1, keepdim=True)

    def hazards_at(step: int) -> torch.Tensor:
        """Return minus the logarithm of the chance that each class's score is below this step's level."""
        # A class with little noise can only matter near the lowest level, so the steps are finest there.
        level = lowest + (highest - lowest) * (step / _NUM_STEPS) ** 2
        return _log_hazard((level - mean) / scale, std / scale).exp_()

    def share(fall: torch.Tensor, chance: torch.Tensor) -> torch.Tensor:
        return fall * (chance / fall.sum(dim=1, keepdim=True).clamp_(min=1e-30))

    total, hazards, below = torch.zeros_like(mean), hazards_at(0), torch.zeros_like(lowest)
    for step in range(1, _NUM_STEPS + 1):
        next_hazards = hazards_at(step)
        next_below = (-next_hazards.sum(dim=1, keepdim=True)).exp_()
        total += share((hazards - next_hazards).clamp_(min=0), next_below - below)
        hazards, below = next_hazards, next_below
    total += share(hazards, 1 - below)
    return total / total.sum(dim=1, keepdim=True)


def _log_hazard(level: torch.Tensor, gaussian_share: torch.Tensor) -> torch.Tensor:
    """Return log(-log F) at these levels, interpolated from :func:`_table`."""
    across = 2 * (level - _LOWEST) / (_HIGHEST - _LOWEST) - 1
    points = torch.stack([across, 2 * gaussian_share - 1], dim=-1).view(1, 1, -1, 2)
    table = _table(level.device, level.dtype)
    return functional.grid_sample(table, points, padding_mode="border", align_corners=True).view(level.shape)


@cache
def _table(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Return log(-log F) as (1, 1, rows, columns), for the distribution function F of Gaussian plus Gumbel noise.

    The sum has unit variance. Down the rows, the Gaussian's standard deviation rises from 0 to 1.
    """
    levels = torch.linspace(_LOWEST, _HIGHEST, 513, dtype=torch.float64)[:, None]
    normal, gumbel = (torch.linspace(*ends, 241, dtype=torch.float64) for ends in ((-12, 12), (-5, 43)))
    rows = []
    for gaussian_std in torch.linspace(0, 1, 97).tolist():
        gumbel_scale = math.sqrt((1 - gaussian_std**2) / _GUMBEL_VARIANCE)
        # The sum runs over the narrower noise, of which the other's distribution function is a smooth function.
        if gaussian_std < gumbel_scale:
            weights = (-normal.square() / 2).log_softmax(dim=0)
            log_below = -(-(levels - gaussian_std * normal) / gumbel_scale).exp()
        else:
            weights = (-gumbel - (-gumbel).exp()).log_softmax(dim=0)
            log_below = torch.special.log_ndtr((levels - gumbel_scale * gumbel) / gaussian_std)
        above = (weights.exp() * -log_below.expm1()).sum(dim=1)
        hazard = torch.where(above < 0.5, -(-above).log1p(), -(weights + log_below).logsumexp(dim=1))
        rows.append(hazard.clamp(1e-30, 1e30).log())
    return torch.stack(rows)[None, None].to(device, dtype)

"""The correlation length under which the outlines' sizes vary as the true sizes do.

A short length makes the voxels err apart, so that their errors cancel and all outlines have one size. The continuous
ranked probability score of the size is a proper score, so one true label a case is enough to choose by it.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import expit, logit, ndtri

from monai_uq.prediction.outlines import BoxedProbability
from monai_uq.uncertainty.fields import SmoothField

# In mm, or in pixels where there is no size.
LENGTHS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
# The temperature is known only once all cases are seen, so each case is scored at several.
_TEMPERATURES = (0.5, 0.7, 1.0, 1.4, 2.0, 3.0)
_NUM_DRAWS = 24
_MAX_VOXELS = 30_000


def loss_by_length(
    structure: BoxedProbability, spacing: np.ndarray, true_sizes: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """Return a structure's scores (temperatures, lengths) against the raters' sizes in voxels, over its own size."""
    probability = structure.probability
    step = max(math.ceil((probability.size / _MAX_VOXELS) ** (1 / probability.ndim)), 1)
    lattice = probability[(slice(None, None, step),) * probability.ndim]
    plausible = lattice > 0
    if not plausible.any():
        return np.zeros((len(_TEMPERATURES), len(LENGTHS)))
    voxels_each = probability.sum(dtype=float) / lattice.sum(dtype=float)
    thresholds = ndtri(expit(logit(lattice[plausible].clip(0, 1)) / np.array(_TEMPERATURES)[:, None]))
    losses = []
    for length in LENGTHS:
        field = SmoothField(lattice.shape, (step * spacing).tolist(), length)
        sizes = voxels_each * np.array(
            [(field.draw(rng)[plausible] < thresholds).sum(axis=1) for _ in range(_NUM_DRAWS)]
        )
        between_draws = np.abs(sizes[:, None] - sizes).sum(axis=(0, 1)) / (_NUM_DRAWS * (_NUM_DRAWS - 1))
        losses.append(np.abs(np.subtract.outer(true_sizes, sizes)).mean(axis=(0, 1)) - between_draws / 2)
    return np.transpose(losses) / max(probability.sum(dtype=float), np.mean(true_sizes), 1)


def fit_length(losses: Sequence[Sequence[Sequence[float]]], temperature: float) -> float:
    """Choose a length from the sums of :func:`loss_by_length` over each case's structures.

    Beyond a structure's size all lengths score alike, and chance would pick among them. So the longest is taken
    unless the best beats it by two standard errors. That errs towards outlines that differ more.
    """
    nearest = np.abs(np.log(np.divide(_TEMPERATURES, temperature))).argmin()
    by_case = np.asarray(losses)[:, nearest]
    best = by_case.sum(axis=0).argmin()
    gain = by_case[:, -1] - by_case[:, best]
    return LENGTHS[best] if gain.mean() > 2 * gain.std() / math.sqrt(len(gain)) else LENGTHS[-1]

"""How far a mean over cases may be off, with patients as the unit."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

_NUM_DRAWS, _LEVEL = 2000, 0.95
# All draws of 20,000 patients at once would take 640 MB.
_DRAWS_AT_ONCE = 50


def mean_interval(values: ArrayLike, patients: ArrayLike, weights: ArrayLike | None = None) -> tuple[float, float]:
    """Return the 95% percentile interval of the weighted mean of ``values`` (N,), when whole patients are drawn again.

    NaN values are left out. Both ends are NaN with fewer than two patients.
    """
    numbers = np.asarray(values, dtype=float)
    shares = np.ones(len(numbers)) if weights is None else np.asarray(weights, dtype=float)
    defined = ~np.isnan(numbers) & (shares > 0)
    names, patient = np.unique(np.asarray(patients)[defined], return_inverse=True)
    if len(names) < 2:
        return math.nan, math.nan
    sums, totals = (np.bincount(patient, part[defined]) for part in (numbers * shares, shares))
    rng, size = np.random.default_rng(0), (_DRAWS_AT_ONCE, len(names))
    blocks = (rng.integers(len(names), size=size) for _ in range(_NUM_DRAWS // _DRAWS_AT_ONCE))
    means = [sums[draws].sum(axis=1) / totals[draws].sum(axis=1) for draws in blocks]
    return percentile_interval(np.concatenate(means))


@lru_cache(maxsize=2)
def resampling_counts(num_patients: int) -> np.ndarray:
    """Return how often each of the bootstrap's draws takes each patient, (draws, patients).

    Multiplied by the patients' sums (patients, K), it resamples K figures at once.
    """
    chances = np.full(num_patients, 1 / num_patients)
    return np.random.default_rng(0).multinomial(num_patients, chances, _NUM_DRAWS).astype(float)


def percentile_interval(draws: np.ndarray) -> tuple[float, float]:
    """Return the ends of the middle 95% of the draws that are not NaN."""
    defined = draws[~np.isnan(draws)]
    if not len(defined):
        return math.nan, math.nan
    low, high = np.quantile(defined, [(1 - _LEVEL) / 2, (1 + _LEVEL) / 2])
    return float(low), float(high)

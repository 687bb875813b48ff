"""An alarm when the scans become less familiar.

All p-values come from one small calibration, so even in a clean stream they are not uniform, and a test that assumes
so raises false alarms the more surely the longer it runs. Neither test here assumes it.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats
from scipy.special import logsumexp

# The chances of a false alarm add up to 5%.
_OF_DRIFT, _OF_SHIFT = 0.04, 0.01
THRESHOLD = 1 / _OF_DRIFT
# Each bets that new scans rank low among the earlier ones, from a little to very.
_BETS = np.array([1.0, 2, 4, 8, 16])
# Half of the stake is on a drift that begins within so many patients.
_HORIZON = 250


@dataclass(frozen=True)
class Drift:
    """What the two tests find.

    Attributes:
        log_evidence: (N,) the logarithm of a martingale, after each patient. Empty without an order.
        shift_p: against the stream as a whole being as familiar as the calibration's scans.
    """

    log_evidence: np.ndarray
    shift_p: float

    @classmethod
    def of(cls, in_order: np.ndarray, of_all: np.ndarray) -> "Drift":
        """Test the p-values of different patients: those that have a date, ``in_order`` of it, and all."""
        return cls(evidence_of_drift(in_order), shift_p_value(of_all))

    @property
    def first_alarm(self) -> int | None:
        """The index at which the evidence first reaches the threshold."""
        reached = np.flatnonzero(self.log_evidence >= np.log(THRESHOLD))
        return int(reached[0]) if len(reached) else None

    @property
    def is_shifted(self) -> bool:
        return self.shift_p < _OF_SHIFT

    @property
    def alarm(self) -> bool:
        return self.is_shifted or self.first_alarm is not None


def evidence_of_drift(p_values: np.ndarray) -> np.ndarray:
    """Return the logarithm (N,) of a conformal test martingale, mixed over a drift's start and strength.

    If the order of the patients means nothing, each one's rank among those before is uniform and independent. By
    Ville's inequality the martingale then ever reaches 1 / a with a chance of at most a, however often one looks.
    """
    # Two numbers a patient, so that more patients change nothing for the earlier ones.
    tie_breaks, smoothing = np.random.default_rng(0).random((len(p_values), 2)).T
    untied = p_values + 1e-9 * tie_breaks
    not_begun = _HORIZON / (_HORIZON + np.arange(len(p_values) + 1))
    stakes, evidence = np.full(len(_BETS), -np.inf), np.zeros((len(p_values), len(_BETS)))
    for index, value in enumerate(untied):
        rank = (np.count_nonzero(untied[:index] < value) + smoothing[index]) / (index + 1)
        stakes = np.logaddexp(stakes, np.log(not_begun[index] - not_begun[index + 1]))
        stakes = stakes + np.log(_BETS / -np.expm1(-_BETS)) - _BETS * rank
        evidence[index] = stakes
    return np.logaddexp(logsumexp(evidence, axis=1) - np.log(len(_BETS)), np.log(not_begun[1:]))


def shift_p_value(p_values: np.ndarray) -> float:
    """Return the p-value of Mann and Whitney's test against the calibration, in which each familiarity is a rank."""
    if not len(p_values) or not 0 < p_values.min() < 1:
        return np.nan
    # No p-value is below 1 / (n + 1). To take too few calibration patients only makes the test more careful.
    calibrated, count = 1 / p_values.min() - 1, len(p_values)
    deviation = np.sqrt((calibrated + count + 1) / (12 * calibrated * count))
    return float(stats.norm.cdf((p_values.mean() - 0.5) / deviation))

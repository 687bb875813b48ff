"""Split conformal bounds that hold for the one calibration that a user has, with patients as the unit."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.optimize import brentq
from scipy.stats import beta

from monai_uq.base.errors import InputError

INTERVAL_LEVEL = 0.9
CONFIDENCE = 0.8
# Errors of whole voxels tie. One that equals a bound must not fall outside it by a rounding error.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Guarantee:
    """A bound holds for at least ``level`` of new cases, for at least ``confidence`` of all possible calibrations.

    If a bound misses m of n calibration patients, the share of new cases that it holds is Beta(n - m, m + 1). So we
    allow the most misses at which that share reaches the level with this confidence, and also on average.
    """

    level: float = INTERVAL_LEVEL
    confidence: float = CONFIDENCE

    def __post_init__(self) -> None:
        for name, value, usual in (("level", self.level, INTERVAL_LEVEL), ("confidence", self.confidence, CONFIDENCE)):
            if not (isinstance(value, float) and 0 < value < 1):
                raise InputError(f"{name} is {value!r}, but must lie between 0 and 1, such as {usual}.")

    @property
    def patients_needed(self) -> int:
        """Return the fewest patients whose largest error is such a bound."""
        on_average = self.level / (1 - self.level)
        with_confidence = math.log(1 - self.confidence) / math.log(self.level)
        return math.ceil(round(max(on_average, with_confidence), 9))

    def shortage(self, count: int) -> str:
        """Say what so many patients lack, and which level they support. The text is empty if they are enough."""
        needed, highest = self.patients_needed, min(count / (count + 1), (1 - self.confidence) ** (1 / max(count, 1)))
        return (count < needed) * (
            f"{100 * self.level:g}% intervals need at least {needed} labelled patients whom training never saw, "
            f"but there are {count}. Add {needed - count}, or pass a --level of at most "
            f"{math.floor(100 * highest + 1e-9) / 100}."
        )

    def require_patients(self, count: int) -> None:
        if shortage := self.shortage(count):
            raise InputError(shortage)

    @lru_cache(maxsize=1000)  # noqa: B019
    def allowed_misses(self, num_patients: int) -> float:
        """Return how many patients a bound may miss. One with two cases, of which one is missed, counts a half."""
        self.require_patients(num_patients)

        def spare_confidence(misses: float) -> float:
            return float(beta.sf(self.level, num_patients - misses, misses + 1)) - self.confidence

        on_average = (num_patients + 1) * (1 - self.level) - 1
        if spare_confidence(on_average) >= 0:
            return on_average
        return float(brentq(spare_confidence, 0, on_average)) if spare_confidence(0) > 0 else 0.0

    def bound(self, errors: Sequence[float] | np.ndarray, patients: Sequence[Hashable] | None = None) -> float:
        """Return what a new case's error stays within, given (N,) earlier ones and whose they are.

        By default each error is another patient's.
        """
        patients = range(len(errors)) if patients is None else patients
        allowed = self.allowed_misses(len(set(patients)))
        worst_first = np.argsort(errors)[::-1]
        missed = count_patients(patient_weights(patients)[worst_first], np.ones(len(errors), dtype=bool))
        return float(np.asarray(errors)[worst_first][np.searchsorted(missed, allowed + 1e-9, side="right")])

    def bounds(
        self, errors: Sequence[Mapping[str, float | Sequence[float]]], patients: Sequence[Hashable]
    ) -> dict[str, float]:
        """Return the bound of each name that enough patients have, from each case's errors by name, one a rater."""
        bounds = {}
        for name in dict.fromkeys(name for of_case in errors for name in of_case):
            of_cases = [np.atleast_1d(of_case.get(name, ())) for of_case in errors]
            owners = [patient for patient, of_case in zip(patients, of_cases, strict=True) for _ in of_case]
            if len(set(owners)) >= self.patients_needed:
                bounds[name] = self.bound(np.concatenate(of_cases), owners) * (1 + _ROUNDING)
        return bounds

    def likely_coverage(self, num_patients: int) -> tuple[float, float]:
        """Return the range in which the share of new cases that a bound holds lies, for 9 calibrations in 10."""
        misses = math.floor(self.allowed_misses(num_patients) + 1e-9)
        low, high = beta.ppf([0.05, 0.95], num_patients - misses, misses + 1)
        return float(low), float(high)


def count_patients(weights: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Return the running count (N,), in patients, of some of the cases that have these :func:`patient_weights`.

    A promise must hold for a random patient and for a random scan. Those differ if the patients with many scans are
    the hard ones, so the larger of the two counts is taken.
    """
    return np.maximum(np.cumsum(weights * is_counted), np.cumsum(is_counted) * weights.mean())


def patient_weights(patients: Sequence[Hashable]) -> np.ndarray:
    """Return the weights (N,) of the cases, such that each patient's add up to 1."""
    counts = Counter(patients)
    return np.array([1 / counts[patient] for patient in patients])

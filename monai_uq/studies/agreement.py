"""How well two measurements of the same things agree: Bland and Altman's bias and limits, and the ICC."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from monai_uq.studies.inference import estimate_mean, half_width

MIN_PATIENTS = 3
# A label that began as the model's outline agrees better with it, so the two kinds are never pooled.
OF_LABELS, OF_REVIEWED = "model - label", "model - reviewed outline"
_BIAS, _ICC = ("bias", "bias_low", "bias_high"), ("icc", "icc_low", "icc_high")
_OF_ALL = {"bias": "bias_of_all", "bias_low": "bias_of_all_low", "bias_high": "bias_of_all_high", "icc": "icc_of_all"}
COLUMNS = ("structure", "of", "n", *_BIAS, "lower_limit", "upper_limit", "unit", *_ICC, "n_left_out", *_OF_ALL.values())


@dataclass(frozen=True)
class Measurements:
    """Two measurements of one structure in each of N scans. All arrays are (N,).

    Attributes:
        of: what is subtracted from what, such as "model - label".
        counts: False for a scan that the study leaves out.
    """

    structure: str
    of: str
    first: np.ndarray
    second: np.ndarray
    patients: np.ndarray
    counts: np.ndarray

    @cached_property
    def agreement(self) -> dict[str, float]:
        """The figures of ``agreement.csv``: those of the scans that count, and beside them those of all."""
        figures = agreement_of(self.first[self.counts], self.second[self.counts], self.patients[self.counts])
        of_all = figures if self.counts.all() else agreement_of(self.first, self.second, self.patients)
        beside = {column: of_all[name] for name, column in _OF_ALL.items()}
        return figures | {"n_left_out": int(np.sum(~self.counts))} | beside


def agreement_of(first: np.ndarray, second: np.ndarray, patients: np.ndarray) -> dict[str, float]:
    """Return the bias, its limits of agreement and the ICC, with 95% intervals. Each patient weighs the same.

    The intervals are Student's over patients, that of the ICC from a jackknife of its Fisher transform. A bootstrap's
    percentiles are too narrow for the few patients that have labels.
    """
    numbers, known = pd.factorize(patients)
    count = len(known)
    if count < MIN_PATIENTS:
        return dict.fromkeys((*_BIAS, "lower_limit", "upper_limit", *_ICC), np.nan) | {"n": count}
    differences, means = first - second, (first + second) / 2
    means = means - means.mean()
    terms = (np.ones_like(means), differences, differences**2, means, means**2)
    sums = np.array([np.bincount(numbers, term) for term in terms]) / np.bincount(numbers)
    bias, deviation, icc = map(float, _from_sums(sums.sum(axis=1)))
    bias_interval = estimate_mean(differences, differences, numbers, count).interval
    without_each = _fisher(_from_sums(sums.sum(axis=1, keepdims=True) - sums)[2])
    reach = half_width(np.sqrt((count - 1) * without_each.var()), count - 1)
    icc_interval = np.tanh(_fisher(np.array(icc)) + np.array([-reach, reach]))
    limits = {"n": count, "lower_limit": bias - 1.96 * deviation, "upper_limit": bias + 1.96 * deviation}
    return limits | dict(zip((*_BIAS, *_ICC), (bias, *bias_interval, icc, *icc_interval), strict=True))


def _fisher(correlations: np.ndarray) -> np.ndarray:
    return np.arctanh(correlations.clip(-1 + 1e-12, 1 - 1e-12))


def _from_sums(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the differences' mean and deviation, and McGraw and Wong's ICC(A,1), in which a bias is disagreement."""
    count, differences, squared_differences, means, squared_means = sums
    bias = differences / count
    variance = np.maximum(squared_differences - count * bias**2, 0) / (count - 1)
    of_cases, of_error, of_methods = 2 * (squared_means - means**2 / count) / (count - 1), variance / 2, bias**2 / 2
    with np.errstate(invalid="ignore", divide="ignore"):
        icc = (of_cases - of_error) / (of_cases + of_error + 2 * (of_methods - of_error / count))
    return bias, np.sqrt(variance), icc

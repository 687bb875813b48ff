"""How well two measurements of the same things agree: Bland and Altman's bias and limits, and the ICC."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from monai_uq.metrics.bootstrap import percentile_interval, resampling_counts

MIN_PATIENTS = 3
COLUMNS = (
    "structure",
    "of",
    "n",
    "bias",
    "bias_low",
    "bias_high",
    "lower_limit",
    "upper_limit",
    "unit",
    "icc",
    "icc_low",
    "icc_high",
)


@dataclass(frozen=True)
class Measurements:
    """Of one structure, (N,) each.

    Attributes:
        of: what is subtracted from what, such as "model - label".
    """

    structure: str
    of: str
    first: np.ndarray
    second: np.ndarray
    patients: np.ndarray

    def agreement(self) -> dict[str, float]:
        """The 95% intervals are a bootstrap's over patients, and the limits hold 95% of normal differences."""
        numbers, known = pd.factorize(self.patients)
        differences, means = self.first - self.second, (self.first + self.second) / 2
        means = means - means.mean()
        terms = (np.ones_like(means), differences, differences**2, means, means**2)
        sums = np.column_stack([np.bincount(numbers, term) for term in terms])
        bias, deviation, icc = _from_sums(sums.sum(axis=0))
        biases, _, iccs = _from_sums((resampling_counts(len(known)) @ sums).T)
        figures = {"n": len(known), "bias": float(bias), "icc": float(icc)}
        figures |= {"lower_limit": float(bias - 1.96 * deviation), "upper_limit": float(bias + 1.96 * deviation)}
        for name, draws in (("bias", biases), ("icc", iccs)):
            figures[f"{name}_low"], figures[f"{name}_high"] = percentile_interval(draws)
        return figures


def _from_sums(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The differences' mean and deviation, and McGraw and Wong's ICC(A,1), in which a bias counts as disagreement."""
    count, differences, squared_differences, means, squared_means = sums
    bias = differences / count
    variance = np.maximum(squared_differences - count * bias**2, 0) / (count - 1)
    of_cases, of_error, of_methods = 2 * (squared_means - means**2 / count) / (count - 1), variance / 2, bias**2 / 2
    with np.errstate(invalid="ignore", divide="ignore"):
        icc = (of_cases - of_error) / (of_cases + of_error + 2 * (of_methods - of_error / count))
    return bias, np.sqrt(variance), icc

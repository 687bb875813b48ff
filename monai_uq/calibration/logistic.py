"""A logistic regression whose weights are shrunk, so that a few patients give modest chances."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

# Of the log-odds that one standard deviation of a feature adds, before any patient is seen.
PRIOR_DEVIATION = 0.4


@dataclass(frozen=True)
class Term:
    """One feature's ``weight``. A value beyond those of the calibration counts as its ``lowest`` or ``highest``."""

    weight: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Logistic:
    """The log-odds are the ``intercept`` plus the ``terms``, which go by the names of the features."""

    intercept: float
    terms: dict[str, Term]

    @classmethod
    def fit(cls, features: Mapping[str, np.ndarray], shares: np.ndarray, weights: np.ndarray) -> Self:
        """Fit N rows, of each of which a share from 0 to 1 is true, as when raters differ. All arrays are (N,)."""
        varying = {name: values for name, values in features.items() if np.ptp(values) > 1e-6}
        if not varying:
            return cls(float(np.log((weights @ shares + 0.5) / (weights @ (1 - shares) + 0.5))), {})
        rows = np.column_stack(list(varying.values()))
        means, deviations = rows.mean(axis=0), rows.std(axis=0)
        # Half a true and half a false row in the middle keep the chance off 0 and 1, even if all rows are alike.
        scaled = np.vstack([(rows - means) / deviations, np.zeros(len(varying))])
        shares, weights = np.append(shares, 0.5), np.append(weights, 1.0)
        fitted = LogisticRegression(C=PRIOR_DEVIATION**2, solver="newton-cholesky").fit(
            np.vstack([scaled, scaled]),
            np.repeat([1, 0], len(scaled)),
            np.concatenate([weights * shares, weights * (1 - shares)]),
        )
        slopes = fitted.coef_[0] / deviations
        terms = np.column_stack([slopes, rows.min(axis=0), rows.max(axis=0)]).tolist()
        intercept = float(fitted.intercept_[0] - slopes @ means)
        return cls(intercept, {name: Term(*term) for name, term in zip(varying, terms, strict=True)})

    def chances(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the chance (N,) of each row. All are NaN if a feature that it was fitted to is missing."""
        log_odds = np.full(len(next(iter(features.values()))), self.intercept)
        for name, term in self.terms.items():
            log_odds += term.weight * np.clip(features.get(name, np.nan), term.lowest, term.highest)
        return expit(log_odds)

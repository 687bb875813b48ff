"""A logistic regression whose weights are shrunk, so that a few patients give modest chances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, xlogy
from typing_extensions import Self

from monai_uq.calibration.familiarity import MIN_PATIENTS
from monai_uq.calibration.fit import folds_of

_NUM_FOLDS = 5
# The standard deviations of the Gaussian prior on the log-odds that one standard deviation of a feature adds: for the
# leading features, and for the others. The first pair suits few patients, and the last suits many.
_PRIORS = ((0.5, 0.1), (1.0, 0.4), (3.0, 1.5))


@dataclass(frozen=True)
class Rows:
    """What a regression is fitted to. Every array is (N,).

    Attributes:
        features: by name.
        shares: how far each row is true, from 0 to 1, as when raters differ.
        weights: of each row. Those of a patient with several scans are less than 1.
        patients, scans: whose each row is. The scans' numbers deal the patients into folds.
    """

    features: Mapping[str, np.ndarray]
    shares: np.ndarray
    weights: np.ndarray
    patients: np.ndarray
    scans: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        features = {name: values[chosen] for name, values in self.features.items()}
        return Rows(features, self.shares[chosen], self.weights[chosen], self.patients[chosen], self.scans[chosen])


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
    def fit(cls, rows: Rows, priors: Mapping[str, float]) -> Self:
        """Return the likeliest regression, given the standard deviation of each feature's prior."""
        from sklearn.linear_model import LogisticRegression

        # Half a true and half a false row in the middle keep the chance off 0 and 1, even if all rows are alike.
        shares, weights = np.append(rows.shares, 0.5), np.append(rows.weights, 1.0)
        names = [name for name, values in rows.features.items() if np.ptp(values) > 1e-6]
        if not (names and np.ptp(rows.shares)):
            return cls(float(np.log(weights @ shares / (weights @ (1 - shares)))), {})
        values = np.column_stack([rows.features[name] for name in names])
        means, units = values.mean(axis=0), values.std(axis=0) / [priors[name] for name in names]
        scaled = np.vstack([(values - means) / units, np.zeros(len(names))])
        fitted = LogisticRegression(solver="newton-cholesky").fit(
            np.vstack([scaled, scaled]),
            np.repeat([1, 0], len(scaled)),
            np.concatenate([weights * shares, weights * (1 - shares)]),
        )
        slopes = fitted.coef_[0] / units
        terms = np.column_stack([slopes, values.min(axis=0), values.max(axis=0)]).tolist()
        intercept = float(fitted.intercept_[0] - slopes @ means)
        return cls(intercept, {name: Term(*term) for name, term in zip(names, terms, strict=True)})

    def chances(self, features: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the chance (N,) of each row. All are NaN if a feature that it was fitted to is missing."""
        log_odds = np.full(len(next(iter(features.values()))), self.intercept)
        for name, term in self.terms.items():
            log_odds += term.weight * np.clip(features.get(name, np.nan), term.lowest, term.highest)
        return expit(log_odds)


def cross_validated(rows: Rows, leading: Sequence[str]) -> tuple[Logistic | None, np.ndarray]:
    """Fit the rows with the shrinkage that best predicts patients who were left out.

    Args:
        leading: the features that are known to matter, and are shrunk less.

    Returns:
        The regression, and each row's chance (N,) from one that has not seen its patient. With fewer than
        ``MIN_PATIENTS`` patients, they are None and NaN.
    """
    if len(set(rows.patients)) < MIN_PATIENTS:
        return None, np.full(len(rows.patients), np.nan)
    folds = folds_of(rows.patients.tolist(), rows.scans) % _NUM_FOLDS
    priors = [{name: wide if name in leading else narrow for name in rows.features} for wide, narrow in _PRIORS]
    held_out = np.zeros((len(priors), len(folds)))
    for chances, prior in zip(held_out, priors, strict=True):
        for is_left_out in (folds == fold for fold in range(_NUM_FOLDS)):
            chances[is_left_out] = Logistic.fit(rows[~is_left_out], prior).chances(rows[is_left_out].features)
    best = np.argmax((xlogy(rows.shares, held_out) + xlogy(1 - rows.shares, 1 - held_out)) @ rows.weights)
    return Logistic.fit(rows, priors[best]), held_out[best]

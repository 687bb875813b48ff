"""The mean of a true size over patients, from the model's sizes of all cases and the true ones of a random few.

This is prediction-powered inference with power tuning (Angelopoulos, Duchi and Zrnic, arXiv:2311.01453). Its normal
interval is for many labels. Here the variance is a jackknife's over patients, which includes the tuning, and the
quantile is Student's. A few labels often miss a rare, gross error of the model, and the jackknife then sees none. So
the variance also allows for one such error that the labels have not shown.

With n of N patients labelled, that allowance is (λ g (1/n - 1/N))², the squared shift of the mean if one in n of the
unlabelled patients had the gross error g. The power λ is tuned only from 8 labelled patients on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

LEVEL = 0.95
# In labelled patients. With fewer than the second, tuning costs more than it gains.
MIN_LABELLED, _MIN_TO_TUNE = 4, 8
_MAX_POWER = 2.0


def half_width(error: ArrayLike, freedom: ArrayLike) -> np.ndarray:
    """Return half the width of Student's 95% interval, for a standard error with these degrees of freedom."""
    return special.stdtrit(freedom, (1 + LEVEL) / 2) * error


def p_of_t_test(mean: float, error: float, freedom: float) -> float:
    """Return Student's two-sided p-value against a mean of 0. It is NaN unless the standard error is positive."""
    return float(2 * special.stdtr(freedom, -abs(mean) / error)) if error > 0 else np.nan


def holm(p_values: ArrayLike) -> np.ndarray:
    """Return the p-values with Holm's correction for testing all those that are not NaN."""
    corrected = np.array(p_values, dtype=float)
    rising = np.argsort(corrected)[: np.count_nonzero(~np.isnan(corrected))]
    corrected[rising] = np.maximum.accumulate(corrected[rising] * np.arange(len(rising), 0, -1)).clip(max=1)
    return corrected


@dataclass(frozen=True)
class Estimate:
    """A mean, or the difference of two.

    Attributes:
        influence: (patients of the whole study,) whose squares add up to the jackknife's variance.
        strata: masks of those patients, each with the degrees of freedom of its part of the variance.
        unseen_variance: what an error that no label shows adds to that variance.
        gross_error: the size of such an error.
        residual_variance: of a patient's true size around what the model predicts of it.
        true_variance: of the patients' true sizes.
        rival: the mean under another assumption, which may be the true one. The interval and p-value allow for both.
    """

    mean: float
    influence: np.ndarray
    strata: Sequence[tuple[np.ndarray, int]]
    unseen_variance: float = 0.0
    gross_error: float = 0.0
    residual_variance: float = np.nan
    true_variance: float = np.nan
    rival: "Estimate | None" = None

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Return the difference. A patient may be in both means, as at two visits."""
        strata, taken = [], np.zeros(len(self.influence), dtype=bool)
        for patients, freedom in (self.strata[0], other.strata[0], self.strata[1], other.strata[1]):
            strata.append((patients & ~taken, freedom))
            taken |= patients
        unseen_variance = self.unseen_variance + other.unseen_variance
        rival = (self.rival or self) - (other.rival or other) if self.rival or other.rival else None
        return Estimate(self.mean - other.mean, self.influence - other.influence, strata, unseen_variance, rival=rival)

    @property
    def error(self) -> float:
        return float(np.sqrt(np.sum(self.influence**2) + self.unseen_variance))

    @cached_property
    def freedom(self) -> float:
        """The degrees of freedom, by Satterthwaite's rule."""
        variances = [np.sum(self.influence[patients] ** 2) for patients, _ in self.strata]
        variances[0] += self.unseen_variance
        return float(_satterthwaite(variances, [freedom for _, freedom in self.strata]))

    @cached_property
    def interval(self) -> tuple[float, float]:
        reach = float(half_width(self.error, self.freedom))
        low, high = self.mean - reach, self.mean + reach
        return (min(low, self.rival.interval[0]), max(high, self.rival.interval[1])) if self.rival else (low, high)

    @cached_property
    def p_value(self) -> float:
        """The p-value against a mean of 0."""
        p_value = p_of_t_test(self.mean, self.error, self.freedom)
        if self.rival:
            return max(p_value, self.rival.p_value) if self.mean * self.rival.mean > 0 else 1.0
        return p_value

    def widths_with_more_labels(self) -> np.ndarray:
        """Return the interval's width to expect with 0, 1, 2 and more further labelled patients, until all are."""
        now, total = self.strata[0][0].sum(), sum(patients.sum() for patients, _ in self.strata)
        counts = np.arange(now, total + 1)
        # The last factor is what the tuning and the jackknife add.
        of_labels = self.residual_variance * (1 / counts - 1 / total) * (1 + 2 / counts)
        of_labels += _unseen_variance(self.gross_error, counts, total)
        of_patients = self.true_variance / total
        freedom = _satterthwaite([of_labels, of_patients], [counts - 2, total - 1])
        widths = 2 * half_width(np.sqrt(of_labels + of_patients), freedom)
        return np.concatenate([np.diff(self.interval), widths[1:]])


def estimate_mean(
    predicted: np.ndarray, true: np.ndarray, patients: np.ndarray, num_patients: int, power: float | None = None
) -> Estimate:
    """Estimate the mean over patients of each one's mean true size. It is NaN without a case.

    Either cases or whole patients may have been drawn for labelling.

    Args:
        predicted: (N,) of all cases.
        true: (N,) NaN where a case has no label.
        patients: (N,) numbers below ``num_patients``.
        power: the weight of the predictions. 0 uses the labels alone. By default it is tuned.
    """
    counts, has_label = np.bincount(patients, minlength=num_patients), ~np.isnan(true)
    if not has_label.any():
        return Estimate(np.nan, np.full(num_patients, np.nan), [(counts > 0, 0)] * 2)
    weights = 1 / counts[patients]
    # Around their means, so that sums of squares lose no digits.
    centre = true[has_label].mean()
    x, y = predicted - predicted.mean(), np.where(has_label, true - centre, 0)
    terms = [np.ones_like(x), x, *(has_label * term for term in (1, x, y, x * x, x * y))]
    sums = np.array([np.bincount(patients, weights * term, num_patients) for term in terms])
    members, labelled = counts > 0, sums[2] > 0
    is_tuned = power is None and labelled.sum() >= _MIN_TO_TUNE and not has_label.all()
    fixed = None if is_tuned else 1.0 if power is None else power
    totals = sums.sum(axis=1, keepdims=True)
    (mean,), (used,) = _from_sums(totals, fixed)
    influence, count = np.zeros(num_patients), members.sum()
    if labelled.sum() > 1:
        without_each = _from_sums(totals - sums[:, members], fixed)[0]
        influence[members] = (without_each.mean() - without_each) * np.sqrt((count - 1) / count)
    else:
        influence[members] = np.nan
    freedom = int(labelled.sum()) - 1 - int(is_tuned)
    strata = [(labelled, freedom), (members & ~labelled, int(count) - 1)]
    gross_error = float(used) * _typical_outlier(sums[1, members])
    unseen = float(_unseen_variance(gross_error, labelled.sum(), count))
    return Estimate(
        float(centre + mean), influence, strata, unseen, gross_error, *_variances(sums, used, max(freedom, 1))
    )


def _typical_outlier(predicted: np.ndarray) -> float:
    """Return how far from their mean those predicted sizes lie that make up most of their variance.

    That is 1.7 standard deviations for normal sizes, and the distance of the outliers if there are any. An outlier
    without a label may be a true size or a failure.
    """
    squares = (predicted - predicted.mean()) ** 2
    return float(np.sqrt(np.sum(squares**2) / squares.sum())) if squares.any() else 0.0


def _unseen_variance(gross_error: float, num_labelled: np.ndarray, num_patients: int) -> np.ndarray:
    """Return the squared shift of a mean if one in ``num_labelled`` of the unlabelled patients has a gross error."""
    return (gross_error * (1 / num_labelled - 1 / num_patients)) ** 2


def _variances(sums: np.ndarray, power: float, freedom: int) -> tuple[float, float]:
    """Return the residual and the true variance of an :class:`Estimate`, from each patient's weighted sums."""
    x, y = sums[3:5, sums[2] > 0] / sums[2, sums[2] > 0]
    residuals = y - y.mean() - power * (x - x.mean())
    of_model = power**2 * sums[1, sums[0] > 0].var() + 2 * power * np.mean(x * residuals)
    residual_variance = float(np.sum(residuals**2) / freedom)
    return residual_variance, max(float(of_model) + residual_variance, 0)


def _from_sums(sums: np.ndarray, power: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the estimate and its power for each column of sums. The best power is the slope of truth on model."""
    x_of_all, (x, y, xx, xy) = sums[1] / sums[0], sums[3:] / sums[2]
    powers = np.full_like(x, 1.0 if power is None else power)
    if power is None:
        variance = xx - x * x
        powers = np.divide(xy - x * y, variance, out=powers, where=variance > 1e-10 * xx).clip(0, _MAX_POWER)
    return y + powers * (x_of_all - x), powers


def _satterthwaite(variances: Sequence[float | np.ndarray], freedoms: Sequence[int | np.ndarray]) -> np.ndarray:
    doubt = sum(variance**2 / np.maximum(freedom, 1) for variance, freedom in zip(variances, freedoms, strict=True))
    return np.where(doubt > 0, sum(variances) ** 2 / np.where(doubt > 0, doubt, 1), 1.0)

"""The rule that turns a measured value into an interval, for sizes and for every other measure.

On a scale g, the interval of a value V reaches from g(V) + b - q l u to g(V) + b + q h u.

- The scale g is the value itself, or for sizes and diameters also its root or its logarithm.
- The unit u is the spread on that scale, to the power 1, 1/2 or 0. Beyond the calibration's largest spread it always
  grows in proportion.
- The bias b is the median of g(true) - g(V), shrunk by its standard error.
- The skew l : h is that of the errors' 5th and 95th percentile, shrunk towards 1 : 1 by n / (n + 100) for n patients.

The scale and the power are those that give the least mean width. The plain value and spread stay unless another form is
narrower by the share 0.5 / √n. With under 9 patients nothing is chosen. The patients are dealt into ten folds, and each
one's error is measured by a form that was chosen on the other folds. The factor q is the conformal bound of those
errors.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated

import msgspec
import numpy as np
from scipy.special import boxcox, inv_boxcox

from monai_uq.calibration.fit import Cohort, Estimate, folds_of
from monai_uq.uncertainty.conformal import Guarantee

# The Box-Cox powers that a size may take: itself, its square root and its logarithm. A signed measure stays itself.
OF_SIZES, OF_SIGNED = (1.0, 0.5, 0.0), (1.0,)
_SPREAD_POWERS = (1.0, 0.5, 0.0)
# Of the mean value. It keeps the logarithm of a true size of 0 finite, and ties within their interval.
_OFFSET, _ROUNDING = 0.05, 1e-9
# With fewer patients, a bias cannot be told from chance.
_PATIENTS_FOR_FORM = 9
# So many patients are trusted halfway with the skew of their errors.
_PATIENTS_FOR_SKEW = 100
# A form is rated by its width at these multiples of the share that its bound will miss. One alone is too noisy.
_RATED_AT = np.array([0.25, 0.5, 1, 1.5, 2])
# Another form must be narrower than the first by this share, over the root of the number of patients, to replace it.
_CLEARLY_NARROWER = 0.5
_TINY = 1e-100
_VALUE, _SPREAD, _TRUTH = range(3)
_Reach = Annotated[float, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class Observation:
    """A measured ``value`` with the model's ``spread``, which is NaN for a hard mask, and each rater's true value."""

    value: float
    spread: float
    truths: list[float]

    @property
    def rows(self) -> np.ndarray:
        """Its value, spread and truth (3, N), for each rater who has a truth."""
        truths = [true for true in self.truths if math.isfinite(true + self.value)]
        return np.reshape([(self.value, self.spread, true) for true in truths], (-1, 3)).T


@dataclass(frozen=True)
class IntervalRule:
    """On a scale that suits the measure, an interval reaches down and up from the value without its bias.

    With the defaults, it is the value plus or minus a multiple of its spread. Its methods take the ``rows`` of
    :class:`Observation`.

    Attributes:
        below, above: how many units of doubt it reaches.
        power, offset: the scale is the Box-Cox transform of this power, of the value plus the offset.
        shift: what the truth usually lies above the value, on that scale.
        spread_power: how far the unit of doubt follows the spread, from 0 for not at all to 1 for in proportion.
        largest_spread: of the calibration, on that scale. Beyond it the unit always grows in proportion, because a
            scan that is more doubtful than any before it must not get the interval of an easy one. It is None if
            the spread is not used at all, as for hard masks.
    """

    below: _Reach
    above: _Reach
    power: float = 1.0
    offset: float = 0.0
    shift: float = 0.0
    spread_power: float = 1.0
    largest_spread: Annotated[float, msgspec.Meta(gt=0)] | None = 1.0

    def around(self, estimate: Estimate, lowest: float = 0.0, highest: float = math.inf) -> Estimate:
        """Return the estimate with its interval, cut to what is possible."""
        low, high = self.ends(np.array([estimate.value, estimate.spread])).clip(lowest, highest)
        return replace(estimate, low=float(low), high=float(high))

    def ends(self, rows: np.ndarray, widening: np.ndarray | float = 1.0) -> np.ndarray:
        """Return the low and the high ends (2, ...) of the intervals, made so many times as wide."""
        centres, units = self._on_scale(rows[_VALUE]) + self.shift, widening * self.units(rows)
        ends = np.array([centres - self.below * units, centres + self.above * units])
        # Nothing on the scale of a root lies below that of 0.
        lowest = -1 / self.power if self.power else -np.inf
        return ends if self.power == 1 else inv_boxcox(ends.clip(min=lowest), self.power) - self.offset

    def widening_needed(self, rows: np.ndarray) -> np.ndarray:
        """Return how many times as wide each interval would have to be to hold its truth."""
        errors = (self._differences(rows) - self.shift) / self.units(rows)
        return np.maximum(-errors / max(self.below, _TINY), errors / max(self.above, _TINY))

    def shaped(self, rows: np.ndarray, num_patients: int) -> "IntervalRule":
        """Return this form with the bias and the skew of these rows.

        Its intervals are about 1 wide on average, so that the widening which a case needs compares between forms.
        """
        differences, largest = self._differences(rows), float(np.max(rows[_SPREAD] * self._slopes(rows)))
        # The median is shrunk by its standard error, so that chance does not pass for a bias.
        lower, median, upper = np.quantile(differences, [0.25, 0.5, 0.75]).tolist()
        shift = median * max(1 - ((upper - lower) / median) ** 2 / num_patients, 0) if median else 0.0
        rule = replace(self, shift=shift, largest_spread=largest if largest > 0 else None)
        units = rule.units(rows)
        down, up = np.abs(np.quantile((differences - shift) / units, [0.05, 0.95])).tolist()
        skew = up / (down + up) - 0.5 if down + up else 0
        share_above = 0.5 + skew * num_patients / (num_patients + _PATIENTS_FOR_SKEW)
        width = float(np.mean(units / self._slopes(rows)))
        return replace(rule, below=(1 - share_above) / width, above=share_above / width)

    def _on_scale(self, values: np.ndarray) -> np.ndarray:
        return values if self.power == 1 else boxcox(values + self.offset, self.power)

    def _differences(self, rows: np.ndarray) -> np.ndarray:
        return self._on_scale(rows[_TRUTH]) - self._on_scale(rows[_VALUE])

    def _slopes(self, rows: np.ndarray) -> np.ndarray:
        return (rows[_VALUE] + self.offset) ** (self.power - 1)

    def units(self, rows: np.ndarray) -> np.ndarray:
        """Return the unit of doubt of each row."""
        if self.largest_spread is None:
            return np.ones_like(rows[_VALUE])
        shares = (rows[_SPREAD] * self._slopes(rows) / self.largest_spread).clip(min=1e-9)
        return np.maximum(shares**self.spread_power, shares)


def fit_rules(
    observed: Sequence[Mapping[str, Observation]], cohort: Cohort, powers: Sequence[float] | None
) -> dict[str, IntervalRule]:
    """Return a rule for each name that enough patients have, from each case's observations by name.

    Args:
        powers: the scales to choose among. With None the rule is a plain multiple of the spread, which alone holds
            for values in several units.
    """
    rows, patients = defaultdict(list), defaultdict[str, list[int]](list)
    for of_case, patient, has_failed in zip(observed, cohort.patients, cohort.have_failed, strict=True):
        # A failed case gets no promise, so it does not count.
        for name, own in () if has_failed else of_case.items():
            rows[name].append(own.rows)
            patients[name] += [patient] * rows[name][-1].shape[1]
    return {
        name: fit_rule(np.hstack(rows[name]), owners, cohort.guarantee, powers)
        for name, owners in patients.items()
        if len(set(owners)) >= cohort.guarantee.patients_needed
    }


def fit_rule(
    rows: np.ndarray, patients: Sequence[int], guarantee: Guarantee, powers: Sequence[float] | None
) -> IntervalRule:
    """Fit a rule to the rows (3, N) of observations, which are of these patients.

    The errors that set its width are each measured by a rule whose form, bias and skew were chosen without that
    patient. So a choice that merely suits these patients' chance errors makes it no narrower.
    """
    count = len(set(patients))
    if powers is None or count < _PATIENTS_FOR_FORM:
        rule = IntervalRule(1, 1, largest_spread=1.0 if np.isfinite(rows[_SPREAD]).all() else None)
        needed = rule.widening_needed(rows)
    else:
        folds, needed = folds_of(patients, rows[_VALUE]), np.zeros(len(patients))
        missed = (guarantee.allowed_misses(count) + 1) / (count + 1)
        for fold in np.unique(folds):
            of_others = _narrowest(rows[:, folds != fold], powers, count, missed)
            needed[folds == fold] = of_others.widening_needed(rows[:, folds == fold])
        rule = _narrowest(rows, powers, count, missed)
    widening = guarantee.bound(needed, patients) * (1 + _ROUNDING) + _ROUNDING * float(np.abs(rows[_VALUE]).mean())
    return replace(rule, below=widening * rule.below, above=widening * rule.above)


def _narrowest(rows: np.ndarray, powers: Sequence[float], num_patients: int, missed: float) -> IntervalRule:
    """Return the form whose intervals hold all but the share ``missed`` of these rows with the least mean width."""
    offset = _OFFSET * float(rows[_VALUE].mean())
    spread_powers = _SPREAD_POWERS if np.isfinite(rows[_SPREAD]).all() else (0.0,)
    forms = (
        IntervalRule(1, 1, power, 0.0 if power == 1 else offset, spread_power=spread_power)
        for power, spread_power in product(powers, spread_powers)
    )

    def mean_width(rule: IntervalRule) -> float:
        widenings = np.quantile(rule.widening_needed(rows), (1 - missed * _RATED_AT).clip(min=0))
        with np.errstate(over="ignore"):
            low, high = rule.ends(rows, widenings[:, None])
            return float(np.mean(high - (low if powers == OF_SIGNED else low.clip(min=0))))

    rules = [form.shaped(rows, num_patients) for form in forms]
    widths = list(map(mean_width, rules))
    widths[0] /= 1 + _CLEARLY_NARROWER / math.sqrt(num_patients)
    return rules[int(np.argmin(widths))]

"""The ejection fraction of each patient who has the cavity's volume at two or more phases."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from typing_extensions import Self

from monai_uq.calibration.fit import Cohort, Estimate, Fit, LabelledCase
from monai_uq.calibration.intervals import OF_SIGNED, IntervalRule, Observation, fit_rules
from monai_uq.cases.case import Case
from monai_uq.metrics.overlap import mean_of_defined
from monai_uq.prediction.comparison import Comparison

NAME = "ejection_fraction"


@dataclass(frozen=True)
class Cavity:
    """The innermost structure of one stack of contours. Its volumes are in ml, and the true one may be NaN."""

    patient: str
    volume: float
    spread: float
    true_volume: float

    @classmethod
    def of(cls, case: Case, comparison: Comparison) -> "Cavity | None":
        """Return None unless the prediction is a stack of contours of a known patient."""
        surface = comparison.prediction.surface
        if surface is None or surface.dims != 2 or case.patient is None:
            return None
        (region,) = (region for region in comparison.prediction.regions if region.value == surface.label_values[0])
        assert region.doubt
        return cls(case.patient, region.size, region.doubt.spread, mean_of_defined(comparison.true_sizes(region)))


@dataclass(frozen=True)
class EjectionFraction:
    """One patient's fraction in percent, its spread to first order, and the true one or NaN."""

    percent: float
    spread: float
    true_percent: float


def ejection_fractions(
    cavities: Iterable[Cavity | None], failed: Collection[str | None]
) -> dict[str, EjectionFraction]:
    """Return the fraction of each patient, taking the largest cavity for diastole and the smallest for systole.

    A patient who has ``failed`` gets none, since the stack that is void or lost may be either of those two.
    """
    by_patient, fractions = defaultdict(list), {}
    for cavity in cavities:
        if cavity and cavity.patient not in failed:
            by_patient[cavity.patient].append(cavity)
    for patient, stacks in by_patient.items():
        systole, *_, diastole = sorted(stacks * 2, key=lambda cavity: cavity.volume)
        if len(stacks) > 1 and systole.volume > 0:
            left = systole.volume / diastole.volume
            spread = math.hypot(systole.spread, left * diastole.spread) / diastole.volume
            truths = [cavity.true_volume for cavity in stacks if not math.isnan(cavity.true_volume)]
            truly_left = min(truths) / max(*truths, 1e-9) if truths else math.nan
            fractions[patient] = EjectionFraction(100 * (1 - left), 100 * spread, 100 * (1 - truly_left))
    return fractions


@dataclass(frozen=True)
class EjectionFit(Fit[Cavity | None]):
    """The ``rule`` of the fraction's interval is None if too few patients had one."""

    rule: IntervalRule | None = None

    @staticmethod
    def note(labelled: LabelledCase) -> Cavity | None:
        return Cavity.of(labelled.case, labelled.comparison)

    @classmethod
    def fit(cls, notes: Sequence[Cavity | None], cohort: Cohort) -> Self:
        failed = {case.patient for case, has_failed in zip(cohort.cases, cohort.have_failed, strict=True) if has_failed}
        observed = {
            patient: {NAME: Observation(fraction.percent, fraction.spread, [fraction.true_percent])}
            for patient, fraction in ejection_fractions(notes, failed).items()
        }
        # Each patient's one fraction goes with their first stack.
        of_cases = [observed.pop(case.patient or "", {}) for case in cohort.cases]
        return cls(fit_rules(of_cases, cohort, OF_SIGNED).get(NAME))

    def estimate(self, fraction: EjectionFraction) -> Estimate:
        estimate = Estimate(fraction.percent, unit="%", spread=fraction.spread)
        return self.rule.around(estimate, highest=100.0) if self.rule else estimate

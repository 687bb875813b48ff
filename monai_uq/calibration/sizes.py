"""The interval of a region's volume or area."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.base.grid import UNITS
from monai_uq.base.regions import Region
from monai_uq.calibration.fit import Bounds, Cohort, Estimate, Fit, LabelledCase
from monai_uq.calibration.intervals import OF_SIZES, IntervalRule, Observation, fit_rules
from monai_uq.prediction.doubt import spread_of
from monai_uq.prediction.prediction import Prediction


@dataclass(frozen=True)
class SizeNote:
    """One case's sizes by region, in the unit that ``size_name`` says. An ``absent`` one has its soft size."""

    found: dict[str, Observation]
    absent: dict[str, Observation]
    size_name: str

    @property
    def excesses(self) -> dict[str, list[float]]:
        """For each absent region and rater, how far the root of the true size exceeds that of the soft size."""
        return {
            region: [max(math.sqrt(true) - math.sqrt(own.value), 0) for true in own.truths]
            for region, own in self.absent.items()
        }


@dataclass(frozen=True)
class SizeFit(Fit[SizeNote]):
    """The intervals of the structures and unions, by their ids. Those that are not found are calibrated apart.

    Attributes:
        rules: for a region that is found.
        absent_reaches: for one that is not, how far the root of its true size may exceed that of its summed
            probability. Its interval begins at 0.
        plain_factors: the simplest rival of each rule, which is the size plus or minus this factor times the spread.
        spread_on_input: whether a spread is the undecided voxels on the input's grid, as in weights of format 1.
    """

    rules: dict[str, IntervalRule] = field(default_factory=dict)
    absent_reaches: Bounds = field(default_factory=dict)
    plain_factors: Bounds = field(default_factory=dict)
    spread_on_input: bool = False

    @staticmethod
    def note(labelled: LabelledCase) -> SizeNote:
        note = SizeNote({}, {}, labelled.prediction.grid.size_name)
        for region in (*labelled.prediction.regions, *labelled.unions):
            kind, size = (note.found, region.size) if region.is_found else (note.absent, region.soft_size)
            kind[region.id] = Observation(size, _spread(region), labelled.comparison.true_sizes(region))
        return note

    @classmethod
    def fit(cls, notes: Sequence[SizeNote], cohort: Cohort) -> Self:
        found, units = [note.found for note in notes], sorted({note.size_name for note in notes})
        plain = fit_rules(found, cohort, None)
        if len(units) > 1:
            if any(math.isnan(own.spread) for of_case in found for own in of_case.values()):
                raise InputError(f"The cases' sizes are {' and '.join(units)}. Calibrate on cases of one kind.")
            return cls(plain)
        plain_factors = {region: rule.above for region, rule in plain.items()}
        return cls(fit_rules(found, cohort, OF_SIZES), cohort.bounds([note.excesses for note in notes]), plain_factors)

    def plain_errors(self, note: SizeNote) -> dict[str, float]:
        """Return a case's largest error in spreads, with the bias left in, of each found region that has a rule."""
        found = {region: own for region, own in note.found.items() if region in self.rules and own.truths}
        return {
            region: max(abs(own.value - true) for true in own.truths) / (own.spread if own.spread > 0 else 1)
            for region, own in found.items()
        }

    def shares_of_bounds(self, note: SizeNote) -> dict[str, float]:
        """Return how much of each interval a case's largest error takes. That of an absent region K is "K_missed"."""
        found = {
            region: float(self.rules[region].widening_needed(own.rows).max())
            for region, own in note.found.items()
            if region in self.rules and own.truths
        }
        reaches = self.absent_reaches
        absent = {region: own for region, own in note.excesses.items() if reaches.get(region) and own}
        return found | {f"{region}_missed": max(own) / reaches[region] for region, own in absent.items()}

    def estimate(self, region: Region, prediction: Prediction) -> Estimate:
        """Return the size of one of the prediction's regions, with an interval if enough patients had its like."""
        estimate = Estimate(region.size, unit=UNITS[prediction.grid.size_name], spread=_spread(region))
        if not region.is_found and region.id in self.absent_reaches:
            return replace(estimate, low=0.0, high=(math.sqrt(region.soft_size) + self.absent_reaches[region.id]) ** 2)
        if not region.is_found or region.id not in self.rules:
            return estimate
        spread, whole_scan = estimate.spread, math.prod(prediction.shape) * prediction.voxel_size
        if self.spread_on_input and prediction.probabilities:
            everywhere = tuple(slice(size) for size in prediction.shape)
            probability = prediction.probabilities.in_box(prediction.values.index(region.value), everywhere)
            spread = spread_of(probability) * prediction.voxel_size
        bounded = self.rules[region.id].around(replace(estimate, spread=spread), highest=whole_scan)
        return replace(bounded, spread=estimate.spread)


def _spread(region: Region) -> float:
    return region.doubt.spread if region.doubt else math.nan

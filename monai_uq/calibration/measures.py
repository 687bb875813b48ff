"""The interval of a structure's diameter, and of the user's own measures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from typing_extensions import Self

from monai_uq.base.regions import Region
from monai_uq.calibration.fit import Cohort, Estimate, Fit, LabelledCase
from monai_uq.calibration.intervals import OF_SIGNED, OF_SIZES, IntervalRule, Observation, fit_rules
from monai_uq.prediction.measures import CaseMeasures


@dataclass(frozen=True)
class MeasureNote:
    """One case's diameters and its other measures, by ``CaseMeasures.key_of``."""

    diameters: dict[str, Observation]
    others: dict[str, Observation]


@dataclass(frozen=True)
class MeasureFit(Fit[MeasureNote]):
    """The ``rules`` of the measures' intervals go by ``CaseMeasures.key_of``."""

    rules: dict[str, IntervalRule] = field(default_factory=dict)

    @staticmethod
    def note(labelled: LabelledCase) -> MeasureNote:
        measures, note = labelled.measured or CaseMeasures(labelled.prediction, {}, None), MeasureNote({}, {})
        for region in (region for region in labelled.prediction.regions if region.id in measures.values):
            of_raters = list(map(measures.of_voxels, labelled.comparison.true_voxels(region)))
            for name, value in measures.values[region.id].items():
                # A truth may lack a measure, such as the mean of nothing.
                truths = [true.get(name, math.nan) for true in of_raters]
                kind = note.diameters if name == measures.diameter_name else note.others
                kind[measures.key_of(name, region)] = Observation(value, measures.spreads[region.id][name], truths)
        return note

    @classmethod
    def fit(cls, notes: Sequence[MeasureNote], cohort: Cohort) -> Self:
        diameters = fit_rules([note.diameters for note in notes], cohort, OF_SIZES)
        return cls(diameters | fit_rules([note.others for note in notes], cohort, OF_SIGNED))

    def estimates(self, region: Region, measures: CaseMeasures) -> dict[str, Estimate]:
        """Return a region's measures by name. Only a structure that was found has any."""
        estimates = {}
        for name, value in measures.values.get(region.id, {}).items():
            is_diameter = name == measures.diameter_name
            estimate = Estimate(
                value, unit=measures.length_unit if is_diameter else "", spread=measures.spreads[region.id][name]
            )
            possible = (0.0, measures.longest_possible) if is_diameter else (-math.inf, math.inf)
            rule = self.rules.get(measures.key_of(name, region))
            estimates[name] = rule.around(estimate, *possible) if rule else estimate
        return estimates

"""The interval of a structure's diameter, and of the user's own measures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from monai_uq.base.regions import Region
from monai_uq.calibration.fit import Bounds, Cohort, Errors, Estimate, Fit, LabelledCase
from monai_uq.prediction.measures import CaseMeasures


@dataclass(frozen=True)
class MeasureFit(Fit[Errors]):
    """A measure's interval reaches by a factor times its spread. The ``factors`` go by ``CaseMeasures.key_of``."""

    factors: Bounds = field(default_factory=dict)

    @staticmethod
    def note(labelled: LabelledCase) -> Errors:
        measures = labelled.measured or CaseMeasures(labelled.prediction, {}, None)
        errors: Errors = {}
        for region in (region for region in labelled.prediction.regions if region.id in measures.values):
            for true_voxels in labelled.comparison.true_voxels(region):
                for name, true in measures.of_voxels(true_voxels).items():
                    error = abs(measures.values[region.id][name] - true) / measures.spreads[region.id][name]
                    # A truth may lack a measure, such as the mean of nothing.
                    if math.isfinite(error):
                        errors.setdefault(measures.key_of(name, region), []).append(error)
        return errors

    @classmethod
    def fit(cls, notes: Sequence[Errors], cohort: Cohort) -> Self:
        return cls(cohort.bounds(notes))

    def estimates(self, region: Region, measures: CaseMeasures) -> dict[str, Estimate]:
        """Return a region's measures by name. Only a structure that was found has any."""
        estimates = {}
        for name, value in measures.values.get(region.id, {}).items():
            spread, factor = (
                measures.spreads[region.id][name],
                self.factors.get(measures.key_of(name, region), math.nan),
            )
            unit, lowest = (measures.length_unit, 0.0) if name == measures.diameter_name else ("", -math.inf)
            estimates[name] = Estimate(value, unit=unit, spread=spread).reaching(factor * spread, lowest)
        return estimates

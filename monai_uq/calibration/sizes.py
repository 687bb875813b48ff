"""The interval of a region's volume or area."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from monai_uq.base.errors import InputError
from monai_uq.base.grid import UNITS
from monai_uq.base.regions import Region
from monai_uq.calibration.fit import Bounds, Cohort, Errors, Estimate, Fit, LabelledCase
from monai_uq.prediction.doubt import spread_of
from monai_uq.prediction.prediction import Prediction


@dataclass(frozen=True)
class SizeNote:
    """One case's ``errors`` in spreads or, for a hard mask, in the ``constant_unit``. They are named by region."""

    errors: Errors
    constant_unit: str


@dataclass(frozen=True)
class SizeFit(Fit[SizeNote]):
    """A size's interval reaches to either side by a factor times its spread.

    Attributes:
        factors: by the id of each structure and union that enough patients had.
        spread: what a factor multiplies: the "model"'s own spread, a "constant" of 1 for hard masks, or, in weights of
            format 1, the undecided voxels on the "input" grid.
    """

    factors: Bounds = field(default_factory=dict)
    spread: Literal["model", "constant", "input"] = "model"

    @staticmethod
    def note(labelled: LabelledCase) -> SizeNote:
        prediction, errors = labelled.prediction, {}
        # Only a region that is found gets an interval, so only those errors count.
        for region in (region for region in (*prediction.regions, *labelled.unions) if region.is_found):
            spread = max(region.doubt.spread, 1e-9) if region.doubt else 1.0
            errors[region.id] = [abs(region.size - true) / spread for true in labelled.comparison.true_sizes(region)]
        return SizeNote(errors, "" if prediction.regions[0].doubt else prediction.grid.size_name)

    @classmethod
    def fit(cls, notes: Sequence[SizeNote], cohort: Cohort) -> Self:
        units = sorted({note.constant_unit for note in notes})
        if len(units) > 1:
            raise InputError(f"The cases' sizes are {' and '.join(units)}. Calibrate on cases of one kind.")
        return cls(cohort.bounds([note.errors for note in notes]), "constant" if units[0] else "model")

    def estimate(self, region: Region, prediction: Prediction) -> Estimate:
        """Return the size of one of the prediction's regions, with an interval if it is found and has a factor."""
        spread = region.doubt.spread if region.doubt else math.nan
        estimate = Estimate(region.size, unit=UNITS[prediction.grid.size_name], spread=spread)
        if not region.is_found or region.id not in self.factors:
            return estimate
        if self.spread == "constant":
            spread = 1.0
        elif self.spread == "input" and prediction.probabilities:
            everywhere = tuple(slice(size) for size in prediction.shape)
            probability = prediction.probabilities.in_box(prediction.values.index(region.value), everywhere)
            spread = spread_of(probability) * prediction.voxel_size
        return estimate.reaching(self.factors[region.id] * spread)

"""How deep the margins must reach to hold the truth."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from typing_extensions import Self

from monai_uq.base.regions import Box, Mask, Region, box_of
from monai_uq.calibration.fit import MARGIN_SHARE, Bounds, Cohort, Errors, Fit, LabelledCase
from monai_uq.prediction.margins import Depths, Margins, needed_depth
from monai_uq.prediction.prediction import Prediction


@dataclass(frozen=True)
class MarginNote:
    """The depths that one case's structures need, and the two settings of the fit."""

    depths: Errors
    share: float
    uses_probabilities: bool


@dataclass(frozen=True)
class MarginFit(Fit[MarginNote]):
    """At the calibration's level, at most 1 - ``share`` of a structure's true size is on the wrong side of its margins.

    Attributes:
        depths: by the id of each structure, in mm or pixels.
        uses_probabilities: False if the depths are plain distances, as for masks and surfaces.
    """

    depths: Bounds = field(default_factory=dict)
    share: float = MARGIN_SHARE
    uses_probabilities: bool = False

    @staticmethod
    def note(labelled: LabelledCase) -> MarginNote:
        prediction, share = labelled.prediction, labelled.margin_share
        uses_probabilities, shape = prediction.probabilities is not None, prediction.shape
        depths: Errors = {}
        for region in (region for region in prediction.regions if len(region.voxels)):
            for true_voxels in labelled.comparison.true_voxels(region):
                box = box_of(np.concatenate([region.voxels, true_voxels]), shape, 1)
                inside, truth = (Mask.of_voxels(0, own, shape, box).inside for own in (region.voxels, true_voxels))
                probability = _probability_in(box, region, prediction)
                needed = needed_depth(inside, truth, shape, prediction.grid.spacing_or_pixels, probability, share)
                depths.setdefault(region.id, []).append(needed)
        return MarginNote(depths, share, uses_probabilities)

    @classmethod
    def fit(cls, notes: Sequence[MarginNote], cohort: Cohort) -> Self:
        if len({note.uses_probabilities for note in notes}) > 1:
            return cls(share=notes[0].share)
        return cls(cohort.bounds([note.depths for note in notes]), notes[0].share, notes[0].uses_probabilities)

    def around(self, region: Region, prediction: Prediction) -> Margins | None:
        """Return the margins of a region of an uncalibrated prediction, or None if it is not found or has no depth."""
        lacks_probabilities = self.uses_probabilities and prediction.probabilities is None
        if region.id not in self.depths or not len(region.voxels) or lacks_probabilities:
            return None
        depth, shape = self.depths[region.id], prediction.shape
        # No voxel's depth is less than its distance, so this box holds the outer mask.
        padding = np.ceil(depth / prediction.grid.spacing_or_pixels[: len(shape)]).astype(int) + 1
        mask = Mask.of_voxels(region.value, region.voxels, shape, box_of(region.voxels, shape, padding))
        probability = _probability_in(mask.box, region, prediction) if self.uses_probabilities else None
        return Depths.of(mask, shape, prediction.grid.spacing_or_pixels, probability).margins(depth, self.share)


def _probability_in(box: Box, region: Region, prediction: Prediction) -> np.ndarray | None:
    probabilities = prediction.probabilities
    return probabilities.in_box(prediction.values.index(region.value), box) if probabilities else None

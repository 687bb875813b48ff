"""The regions around a surface's vertices, and the intervals of its contours' areas."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from monai_uq.calibration.fit import Cohort, Errors, Fit, LabelledCase
from monai_uq.prediction.prediction import Prediction
from monai_uq.shapes.calibration import SurfaceCalibration


@dataclass(frozen=True)
class SurfaceNote:
    """One case's errors, as ``SurfaceErrors`` has them. Those of the areas are in standard deviations."""

    dims: int
    squared_radii: list[float]
    squared_errors: list[float]
    areas: Errors


@dataclass(frozen=True)
class SurfaceFit(Fit[SurfaceNote | None]):
    """The calibration of the ``vertices`` is None for a model that labels voxels."""

    vertices: SurfaceCalibration | None = None

    @staticmethod
    def note(labelled: LabelledCase) -> SurfaceNote | None:
        surface = labelled.prediction.surface
        # Where nothing was found there are no vertices to judge, and the case counts as failed.
        errors = labelled.comparison.surface_errors if surface and surface.present.any() else None
        if errors is None:
            return None
        areas = {
            name: (np.abs(rows[:, 0] - rows[:, 2]) / rows[:, 1].clip(min=1e-9)).tolist()
            for name, rows in errors.areas.items()
        }
        return SurfaceNote(errors.dims, errors.squared_radii.tolist(), errors.squared_errors.tolist(), areas)

    @classmethod
    def fit(cls, notes: Sequence[SurfaceNote | None], cohort: Cohort) -> Self:
        surfaces = [note for note in notes if note]
        if not surfaces:
            return cls()
        squared_radii = np.concatenate([note.squared_radii for note in surfaces])
        squared_errors = np.concatenate([note.squared_errors for note in surfaces])
        vertices = SurfaceCalibration.fit(squared_radii, squared_errors, surfaces[0].dims)
        return cls(vertices.with_areas(cohort.bounds([note.areas for note in surfaces]), cohort.guarantee.level))

    def apply(self, prediction: Prediction, is_void: bool) -> Prediction:
        if self.vertices is None:
            return prediction
        return prediction.with_vertices(self.vertices.without_promises() if is_void else self.vertices)

"""The confidence, volumes and regions of a predicted mesh or stack of contours."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.calibration.surfaces import for_surface
from monai_uq.cases.case import Case
from monai_uq.io.images import source_of
from monai_uq.io.surface_files import write_contours, write_meshes
from monai_uq.metrics.distances import outline_scores_on
from monai_uq.metrics.overlap import mean_of_defined
from monai_uq.metrics.raters import mean_over_raters
from monai_uq.metrics.surface_errors import SurfaceErrors, measure_surface
from monai_uq.prediction.confidence import Measuring
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.outlines import BoxedMasks
from monai_uq.prediction.surface import SurfacePrediction
from monai_uq.prediction.truth import TrueVoxels
from monai_uq.report.contours import plot_contours
from monai_uq.report.review import report_id
from monai_uq.report.shapes import plot_mesh
from monai_uq.report.views import surface_views
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.placed import shells
from monai_uq.shapes.sizes import label_confidences, label_volumes, surface_row
from monai_uq.workflow.raters import most_typical
from monai_uq.workflow.result import CaseResult, Row, structure_row
from monai_uq.workflow.unions import MeasuredUnion

_FAILED_BELOW = 0.5
_LEVELS = np.arange(0.05, 1, 0.1)


def figure_paths(output_dir: Path, case: str) -> list[Path]:
    """That of a mesh, and that of contours."""
    return [output_dir / case / f"{case}_{kind}.png" for kind in ("mesh", "contours")]


def _true_masks(truth: Mapping[str, Any]) -> np.ndarray:
    return shells(np.asarray(truth["masks"].cpu()) > 0.5)


class SurfaceCaseResult(CaseResult):
    """A truth is the "masks" on the input's grid and, for contours, the "vertices".

    Attributes:
        surface: calibrated, if the calibration was made with predictions like this one and holds for this scan.
    """

    prediction: SurfacePrediction
    calibration: SurfaceCalibration
    size_name = "volume_ml"

    def __init__(
        self,
        case: Case,
        prediction: SurfacePrediction,
        calibration: SurfaceCalibration,
        truths: Sequence[Mapping[str, Any]] = (),
        measuring: Measuring | None = None,
    ) -> None:
        self.case, self.prediction, self.truths = case, prediction, list(filter(None, truths))
        self.measuring, self.calibration = measuring or Measuring(), for_surface(calibration, prediction.key)
        holding = self.calibration.without_promises() if self.verdict.is_void else self.calibration
        self.surface = prediction.surface.calibrated(replace(holding, verdicts={}, margins={}))
        self._volumes = label_volumes(self.surface)
        self.sizes = {value: volume for value, (volume, _) in self._volumes.items()}
        self.spreads = {value: std for value, (_, std) in self._volumes.items()}

    @property
    def is_calibrated(self) -> bool:
        return self.calibration.is_fitted

    @cached_property
    def true_voxels(self) -> list[TrueVoxels]:  # type: ignore[override]
        values = self.surface.label_values
        return [dict(zip(values, map(np.flatnonzero, _true_masks(truth)), strict=True)) for truth in self.truths]

    @property
    def true_sizes(self) -> dict[int, list[float]]:
        values = self.surface.label_values if self.truths else ()
        return {value: self._errors.sizes[f"volume_{value}"][:, 2].tolist() for value in values}

    def measure_union(self, values: Sequence[int]) -> MeasuredUnion:
        """Its spread and soft Dice follow from its parts'. They only scale what a calibration fits to the whole."""
        sizes, stds = zip(*(self._volumes[value] for value in values), strict=True)
        soft_dices = [self.evidence.soft_dices.get(value, 0.0) for value in values]
        soft_dice = float(np.average(soft_dices, weights=sizes)) if sum(sizes) > 0 else math.nan
        union = MeasuredUnion(sum(sizes), math.hypot(*stds), soft_dice)
        if not self.truths:
            return union
        voxel_ml = float(abs(np.linalg.det(self.surface.affine))) / 1000
        return union.beside(values, self.prediction.outlined().voxels, self.true_voxels, voxel_ml)

    @cached_property
    def evidence(self) -> Evidence:  # type: ignore[override]
        surface = self.prediction.surface
        volumes, dices = label_volumes(surface), label_confidences(surface)
        found = {value: dices[value] for value, (volume, _) in volumes.items() if volume > 0}
        absent = tuple(value for value in surface.label_values if value not in found)
        evidence = Evidence(found, tuple(found), absent, absent)
        return replace(evidence, has_collapsed=evidence.soft_dice < _FAILED_BELOW)

    @property
    def true_dices(self) -> dict[int, float]:
        return {value: self._errors.scores[f"dice_{value}"] for value in self.surface.label_values}

    @cached_property
    def row(self) -> Row:  # type: ignore[override]
        return surface_row(self.surface, self._gives_intervals) | self.verdict.columns

    def write_surface(self, output_dir: Path, case: str, num_meshes: int, seed: int | None) -> None:
        """Contours as JSON and markups, or a mesh and ``num_meshes`` samples of it as VTK."""
        if self.surface.dims == 2:
            write_contours(self.surface, output_dir / case, case)
        elif self.surface.present.any():
            write_meshes(self.surface, output_dir / case, case, num_meshes, seed)

    def plausible_masks(self, rng: np.random.Generator) -> Iterator[BoxedMasks]:
        return self.prediction.plausible_masks(rng, self.surface)

    def outlines(self, rng: np.random.Generator) -> Iterator[MetaTensor]:
        while True:
            yield self.prediction.as_label(self.surface.drawn(rng))

    def write_figure(self, output_dir: Path, case: str) -> None:
        of_mesh, of_contours = figure_paths(output_dir, case)
        if self.surface.present.any() and self.surface.dims == 3:
            plot_mesh(self.surface, of_mesh)
        elif self.surface.present.any():
            plot_contours(self.surface, self.prediction.image, of_contours, self._shown_truth.get("vertices"))

    def review_entry(self) -> Row:
        surface, row = self.surface, self.row
        entry = {
            "row": row,
            "structures": [self._structure_row(value) for value in sorted(surface.label_values)],
            "views": surface_views(self.prediction.image, surface, self._shown_truth.get("masks")),
            "scale": "",
            "has_calibration": self.is_calibrated,
            "min_dice": self.measuring.min_dice,
            "is_void": self.verdict.is_void,
            "report_id": report_id(self.prediction.image),
            "source": str(Path(source_of(self.prediction.image)).absolute()),
            "phase": [self._patient, self._volumes[surface.label_values[0]]],
            "calibration": asdict(surface.calibration),
        }
        return entry | self._against_truth() if self.truths else entry

    def score_note(self) -> Row:
        note = self._errors_note() | {"calibration": asdict(self.surface.calibration)}
        note["gives_intervals"] = self._gives_intervals
        scores = note["errors"]["scores"] | {"mean_dice": self._mean_dice, "confidence": self.row["confidence"]}
        for value, own in self._outline_scores.items():
            scores |= {f"{name}_{value}": score for name, score in own.items()}
        return note | {"scores": scores, "reliability": {"regions": self._region_bins()}}

    def calibration_note(self) -> Row:
        if not self.surface.present.any():
            raise InputError(
                f"{self.case.name}: nothing was found in it, and an error without a spread would make every "
                "interval boundless. Check the image, train for longer, or calibrate without this case."
            )
        note = self._errors_note()
        for label, union in self.unions_to_calibrate.items():
            note["errors"]["sizes"][f"volume_{label}"] = [[union.size, union.spread, true] for true in union.true_sizes]
        note["size_errors"] = {
            name: [abs(size - true) / max(std, 1e-9) for size, std, true in rows]
            for name, rows in note["errors"]["sizes"].items()
        }
        return note | {"key": self.prediction.key, "always_present": self.surface.label_values}

    @cached_property
    def _errors(self) -> SurfaceErrors:
        return SurfaceErrors.of_raters([measure_surface(self.surface, truth) for truth in self.truths])

    @property
    def _shown_truth(self) -> Mapping[str, Any]:
        if len(self.truths) > 1:
            return self.truths[most_typical(self.true_voxels)]
        return self.truths[0] if self.truths else {}

    @property
    def _gives_intervals(self) -> bool:
        return not (self.is_calibrated and self.verdict.is_void)

    @property
    def _mean_dice(self) -> float:
        return mean_of_defined(self.true_dices.values())

    @property
    def _patient(self) -> str | None:
        """Whose stack of contours this is. A mesh has no phases."""
        return self.case.patient if self.surface.dims == 2 else None

    @cached_property
    def _outline_scores(self) -> dict[int, dict[str, float]]:
        return mean_over_raters(list(map(self._outline_scores_against, self.truths)))

    def _outline_scores_against(self, rater: Mapping[str, Any]) -> dict[int, dict[str, float]]:
        surface, spacing = self.surface, self.prediction.grid.spacing
        predicted, true = shells(surface.fill()), _true_masks(rater)
        if surface.dims == 2:
            # A field of a few slices is not judged on the others.
            predicted, true = (
                np.take(masks, np.sort(surface.slices), 1 + surface.slice_axis) for masks in (predicted, true)
            )
        return {
            value: outline_scores_on(
                np.flatnonzero(mask), np.flatnonzero(truth), mask.shape, spacing, True, self.surface_tolerance
            )
            for value, mask, truth in zip(surface.label_values, predicted, true, strict=True)
        }

    def _errors_note(self) -> Row:
        cavity = self._errors.sizes[f"volume_{self.surface.label_values[0]}"].mean(axis=0).tolist()
        return {"errors": self._errors.to_plain(), "phase": [self._patient, cavity]}

    def _structure_row(self, value: int) -> Row:
        is_calibrated = f"volume_{value}" in self.surface.calibration.interval_factors
        row = structure_row(self, value, is_calibrated)
        if not self.truths:
            return row
        return row | {"dice": self._errors.scores[f"dice_{value}"]} | self._outline_scores[value]

    def _against_truth(self) -> Row:
        true_sizes = {str(value): float(np.mean(sizes)) for value, sizes in self.true_sizes.items()}
        return {"dice": self._mean_dice, "true_sizes": true_sizes, "reliability": [self._region_bins()]}

    def _region_bins(self) -> list[list[float]]:
        """(3, levels): the true vertices that each level's regions should hold, those that they do hold, and all."""
        errors, calibration = self._errors, self.surface.calibration
        count = len(errors.squared_radii)
        inside = [np.sum(errors.squared_radii <= calibration.radius(level, errors.dims) ** 2) for level in _LEVELS]
        return np.array([count * _LEVELS, inside, np.full_like(_LEVELS, count)]).tolist()

"""The runner for one case. Our own loop, Ignite's and MONAI Label's all go through it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.calibration.document import Calibration
from monai_uq.calibration.examples import Example
from monai_uq.calibration.faults import degrade
from monai_uq.calibration.key import MODEL
from monai_uq.calibration.margins import MarginFit
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.cases.case import Case, one_per_rater
from monai_uq.io.map_files import map_paths, outline_names
from monai_uq.io.surface_files import surface_paths
from monai_uq.io.writer import writing_case
from monai_uq.models.model import Model, Scan
from monai_uq.prediction.confidence import Measuring
from monai_uq.prediction.prediction import CalibrationKey, Prediction
from monai_uq.prediction.surface import SurfacePrediction
from monai_uq.prediction.voxels import VoxelPrediction
from monai_uq.report.review import report_id
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.workflow.exports import Export
from monai_uq.workflow.margins import margin_names
from monai_uq.workflow.result import SURFACE_TOLERANCE, CaseResult
from monai_uq.workflow.surface_result import SurfaceCaseResult, figure_paths
from monai_uq.workflow.voxel_result import VoxelResult


def measure(
    case: Case,
    prediction: Prediction,
    calibration: Calibration | None,
    measuring: Measuring,
    truths: Sequence[Any] = (),
) -> CaseResult:
    """Calibrate and measure the ``prediction`` of a case."""
    fit = calibration and calibration.fit
    if calibration:
        calibration.require_fit(prediction.key | {"unit": prediction.grid.size_name})
    if isinstance(prediction, SurfacePrediction):
        fit = fit if isinstance(fit, SurfaceCalibration) else SurfaceCalibration()
        return SurfaceCaseResult(case, prediction, fit, truths, measuring)
    assert isinstance(prediction, VoxelPrediction)
    fit = fit if isinstance(fit, SegmentationCalibration) else SegmentationCalibration()
    return VoxelResult(case, prediction, fit, measuring, truths)


def read_calibration_for(path: PathLike, key: CalibrationKey) -> Calibration:
    """Read the calibration that the user has named. That of another model, or of other settings, is refused."""
    calibration = replace(Calibration.read(path), path=Path(path))
    theirs, ours = calibration.fit.key[MODEL], key[MODEL]
    if theirs != ours:
        which = f"{theirs}, but this is {ours}" if " " in theirs + ours else "other weights or folds"
        raise InputError(
            f"{path}: is the calibration of another model ({which}). Calibrate this one with monai-uq calibrate, "
            "or leave out the calibration."
        )
    calibration.require_fit(key)
    return calibration


class CaseRunner:
    """Loads, predicts, measures and writes one case of a model.

    Args:
        calibration: None leaves the results uncalibrated.
        output_dir: None writes nothing.
        exports: the formats that are written beside the NIfTI maps.
    """

    def __init__(
        self,
        model: Model,
        calibration: Calibration | None,
        output_dir: Path | None,
        surface_tolerance: float = SURFACE_TOLERANCE,
        exports: Collection[Export] = (),
    ) -> None:
        self.model, self.calibration, self.output_dir = model, calibration, output_dir
        self.surface_tolerance, self.exports = surface_tolerance, list(exports)

    def __call__(self, case: Case) -> CaseResult:
        return self.run(self.load(case))

    def load(self, case: Case) -> Scan:
        if case.fault:
            raise InputError(case.fault)
        scan = self.model.load(one_per_rater([case])[0])
        return replace(scan, case=case, stored_image=case.read_image() if self.model.measuring.measures else None)

    def run(self, scan: Scan) -> CaseResult:
        return self.finish(scan, self.model.predict(scan))

    def finish(self, scan: Scan, prediction: Prediction) -> CaseResult:
        """For those who have run the network themselves."""
        return self._finish(scan, prediction, self._read_truths(scan, prediction))

    def _read_truths(self, scan: Scan, prediction: Prediction) -> list[Any]:
        model = self.model
        truths = [model.truth(scan, prediction)] if scan.case.is_labelled else []
        return truths + [model.truth_of_case(case, prediction) for case in one_per_rater([scan.case])[1:]]

    def _finish(self, scan: Scan, prediction: Prediction, truths: Sequence[Any]) -> CaseResult:
        model = self.model
        result = measure(scan.case, prediction, self.calibration, model.measuring, truths)
        result.surface_tolerance, result.stored_image = self.surface_tolerance, scan.stored_image
        result.seed = model.seed or 0
        if self.output_dir is not None:
            self._write(result, self.output_dir, scan)
        return result

    def planned_files(self, case: str) -> list[Path]:
        model, folder = self.model, self.output_dir
        if folder is None:
            return []
        names = ["seg", *model.maps, *outline_names(model.measuring.num_outlines)]
        if model.measuring.margins and self.calibration:
            names += margin_names(MarginFit(**self.calibration.fit.margins))
        paths = [path for name in names for path in map_paths(folder, case, name)]
        paths += [path for export in self.exports for path in export.paths(folder / case, case)]
        if model.predicts_surfaces:
            paths += [path for dims in (2, 3) for path in surface_paths(folder / case, case, dims, model.num_meshes)]
        return paths + figure_paths(folder, case) if model.figures else paths

    def _write(self, result: CaseResult, folder: Path, scan: Scan) -> None:
        model, case = self.model, scan.case.name
        with writing_case(folder, case):
            result.write_maps(folder, case, ["seg", *model.maps])
            if model.measuring.num_outlines:
                result.write_outlines(folder, case)
            if model.measuring.margins:
                result.margins.write(folder, case)
            for export in self.exports:
                export.write(result, scan.case, folder / case)
            if isinstance(result, SurfaceCaseResult):
                result.write_surface(folder, case, model.num_meshes, model.seed)
                if model.figures:
                    result.write_figure(folder, case)


class CalibrationRunner(CaseRunner):
    """Also predicts degraded copies of each labelled scan, if the model can take them, and writes nothing."""

    def __init__(self, model: Model, num_copies: int) -> None:
        if not (isinstance(num_copies, int) and num_copies >= 0):
            raise InputError(f"num_copies is {num_copies!r}, but must be a whole number from 0.")
        super().__init__(model, None, None)
        self.num_copies = num_copies

    def run(self, scan: Scan) -> CaseResult:
        result = super().run(scan)
        if self.model.takes_changed_scans:
            # By the scan's voxels, so that neither its name nor the order of the cases changes the calibration.
            rng = np.random.default_rng(report_id(result.prediction.image))
            result.copies = [self._copy(scan, rng, result) for _ in range(self.num_copies)]
        return result

    def _copy(self, scan: Scan, rng: np.random.Generator, original: CaseResult) -> Example:
        def degraded(image: MetaTensor) -> MetaTensor:
            image = image.clone()  # type: ignore[assignment]
            image[...] = torch.from_numpy(degrade(image.cpu().numpy(), rng))
            return image

        copy = self.model.changed(scan, degraded)
        prediction = self.model.predict(copy)
        # A truth is read for the structures of its prediction, and with some postprocessings those may vary.
        is_alike = _values_of(prediction) == _values_of(original.prediction)
        truths = original.truths if is_alike else self._read_truths(copy, prediction)
        return self._finish(copy, prediction, truths).as_example()


def _values_of(prediction: Prediction) -> list[int]:
    return [found.value for found in prediction.structures] if isinstance(prediction, VoxelPrediction) else []

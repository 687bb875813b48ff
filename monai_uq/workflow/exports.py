"""The formats in which a result is handed to other programs, beside the NIfTI maps that are always written."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from monai.utils import ensure_tuple
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.cases.case import Case
from monai_uq.io.dicom import stack_at
from monai_uq.io.dicom_results import require_highdicom, write_parametric_map, write_segmentation
from monai_uq.io.exported import ExportedStructure
from monai_uq.io.images import has_dicom_name
from monai_uq.io.input_grid import affine_of, loaded_affine
from monai_uq.io.pictures import is_picture
from monai_uq.io.slicer_files import picture_affine, write_slicer_segments
from monai_uq.prediction.prediction import Outlined
from monai_uq.prediction.voxels import VARIANCES
from monai_uq.workflow.result import CaseResult


class Export(ABC):
    """One format. A new one is a subclass, with a name in ``_EXPORTS``."""

    def check(self, cases: Sequence[Case]) -> None:  # noqa: B027 (most formats take any case)
        """Refuse, before any work, cases that it cannot write."""

    @abstractmethod
    def paths(self, folder: Path, case: str) -> list[Path]:
        """The files that it may write in a case's own folder."""

    @abstractmethod
    def write(self, result: CaseResult, case: Case, folder: Path) -> None: ...


class SlicerExport(Export):
    def paths(self, folder: Path, case: str) -> list[Path]:
        return [folder / f"{case}.seg.nrrd"]

    def write(self, result: CaseResult, case: Case, folder: Path) -> None:
        prediction, outlined = result.prediction, result.prediction.outlined()
        if is_picture(_first_image(case)):
            label = result.map("seg")
            assert label is not None
            affine = picture_affine(label)
        else:
            affine = prediction.grid.viewer_affine @ np.linalg.solve(loaded_affine(prediction.image), outlined.affine)
        (path,) = self.paths(folder, case["case"])
        write_slicer_segments(path, _structures(result, outlined), (*outlined.shape, 1)[:3], affine)


class DicomExport(Export):
    def check(self, cases: Sequence[Case]) -> None:
        require_highdicom()
        for case in cases:
            if "fault" not in case and not has_dicom_name(_first_image(case)):
                raise InputError(
                    f'{_first_image(case)}: is no DICOM series, and the format "dicom" must refer to one. Give the '
                    "series from which it was converted, or leave out that format."
                )

    def paths(self, folder: Path, case: str) -> list[Path]:
        return [folder / f"{case}_{name}.dcm" for name in ("seg", *VARIANCES)]

    def write(self, result: CaseResult, case: Case, folder: Path) -> None:
        stack, outlined = stack_at(_first_image(case)), result.prediction.outlined()
        slices = stack.phases[case.get("phase", 0)]
        turn = _turn_onto(stack.grid, outlined.shape, outlined.affine, _first_image(case))
        structures = [
            replace(structure, voxels=_turned(structure.voxels, outlined.shape, turn))
            for structure in _structures(result, outlined)
        ]
        segmentation, *maps = self.paths(folder, case["case"])
        write_segmentation(segmentation, structures, slices, result.verdict.columns["decision"], _verdict(result))
        for number, (name, path) in enumerate(zip(VARIANCES, maps, strict=True), start=2):
            map_ = result.map(name)
            if map_ is not None:
                channels = map_.as_tensor().cpu().numpy()
                variance = channels[0] if len(channels) == 1 else channels.sum(axis=0)
                own_turn = _turn_onto(stack.grid, variance.shape, affine_of(map_), _first_image(case))
                write_parametric_map(path, apply_orientation(variance, own_turn), slices, name, number)


_EXPORTS: dict[str, Export | None] = {"nifti": None, "dicom": DicomExport(), "slicer": SlicerExport()}


def exports_of(formats: str | Sequence[str]) -> dict[str, Export]:
    """By name, in a fixed order."""
    names = {name.lower() for text in ensure_tuple(formats) for name in str(text).replace(",", " ").split()}
    unknown = sorted(names - _EXPORTS.keys())
    if unknown:
        raise InputError(f"{unknown[0]!r} is no format. Choose among {', '.join(_EXPORTS)}.")
    return {name: export for name, export in _EXPORTS.items() if export and name in names}


def _first_image(case: Case) -> Path:
    """The outputs lie on its grid."""
    return Path(ensure_tuple(case["image"])[0])


def _structures(result: CaseResult, outlined: Outlined) -> list[ExportedStructure]:
    """Also those that were not found, so that a reader can draw them."""
    prediction, structures = result.prediction, []
    for value in sorted({*outlined.voxels, *prediction.names} - {0} or {1}):
        dice = _expected_dice(*result.verdict.structures.get(value, (math.nan, math.nan)))
        voxels = outlined.voxels.get(value, np.zeros(0, dtype=np.int64))
        structures.append(ExportedStructure(value, prediction.name_of(value), voxels, dice and f"{dice}."))
    return structures


def _verdict(result: CaseResult) -> str:
    verdict = result.verdict
    parts = (verdict.columns["decision"], _expected_dice(verdict.expected_dice, verdict.expected_dice_low))
    return f"Verdict: {', '.join(filter(None, parts))}. {verdict.reason}".strip()


def _expected_dice(expected: float, low: float) -> str:
    if math.isnan(expected):
        return ""
    return f"expected Dice {expected:.2f}" + ("" if math.isnan(low) else f" (lower bound {low:.2f})")


def _turn_onto(grid: Grid, shape: Sequence[int], affine: np.ndarray, series: Path) -> np.ndarray:
    """nibabel's orientation from a map's axes to the series', which a pipeline's own reader may have changed."""
    to_series = np.linalg.solve(grid.affine, affine)
    turn = io_orientation(to_series)
    if len(shape) == 3 and tuple(np.take(shape, turn[:, 0].argsort())) == grid.shape:
        error = to_series @ inv_ornt_aff(turn, shape) - np.eye(4)
        # ITK drops the shear of a tilted gantry, which moves no voxel to another slice.
        if abs(error[2, 2]) * grid.shape[2] < 0.5 and abs(error[2, 3]) < 0.5:
            return turn
    raise InputError(
        f"{series}: the pipeline's loader has not stacked its slices as their positions say, so the results cannot "
        "refer to them. Leave the loader out of the preprocessing."
    )


def _turned(voxels: np.ndarray, shape: Sequence[int], turn: np.ndarray) -> np.ndarray:
    """Flat indices after nibabel's ``apply_orientation``."""
    if (turn == [[0, 1], [1, 1], [2, 1]]).all():
        return voxels
    places = np.unravel_index(voxels, shape)
    flipped = [
        place if sign > 0 else size - 1 - place for place, size, sign in zip(places, shape, turn[:, 1], strict=True)
    ]
    order = turn[:, 0].argsort()
    return np.ravel_multi_index([flipped[axis] for axis in order], [shape[axis] for axis in order])

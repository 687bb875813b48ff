"""The formats in which a result is handed to other programs, beside the NIfTI maps that are always written."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.io.dicom import stack_at
from monai_uq.io.dicom_results import require_highdicom, write_parametric_map, write_segmentation
from monai_uq.io.exported import ExportedStructure
from monai_uq.io.images import has_dicom_name
from monai_uq.io.input_grid import loaded_affine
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
        if is_picture(case.images[0]):
            label = result.map("seg")
            assert label is not None
            affine = picture_affine(label)
        else:
            affine = prediction.grid.viewer_affine @ np.linalg.solve(loaded_affine(prediction.image), outlined.affine)
        (path,) = self.paths(folder, case.name)
        write_slicer_segments(path, _structures(result, outlined), (*outlined.shape, 1)[:3], affine)


class DicomExport(Export):
    def check(self, cases: Sequence[Case]) -> None:
        require_highdicom()
        for case in cases:
            if not case.fault and not has_dicom_name(case.images[0]):
                raise InputError(
                    f'{case.images[0]}: is no DICOM series, and the format "dicom" must refer to one. Give the '
                    "series from which it was converted, or leave out that format."
                )

    def paths(self, folder: Path, case: str) -> list[Path]:
        return [folder / f"{case}_{name}.dcm" for name in ("seg", *VARIANCES)]

    def write(self, result: CaseResult, case: Case, folder: Path) -> None:
        stack, outlined = stack_at(case.images[0]), result.prediction.outlined()
        slices = stack.phases[case.phase or 0]
        if outlined.shape != stack.grid.shape or not np.allclose(outlined.affine, stack.grid.affine, atol=0.01):
            raise InputError(
                f"{case.images[0]}: the model's label does not lie on this series' grid, so it cannot refer to "
                'its slices. Let the model read the series with monai_uq\'s reader, or leave out the format "dicom".'
            )
        structures = _structures(result, outlined)
        segmentation, *maps = self.paths(folder, case.name)
        write_segmentation(segmentation, structures, slices, result.verdict.columns["decision"], _verdict(result))
        for number, (name, path) in enumerate(zip(VARIANCES, maps, strict=True), start=2):
            map_ = result.map(name)
            if map_ is not None:
                channels = map_.as_tensor().cpu().numpy()
                variance = channels[0] if len(channels) == 1 else channels.sum(axis=0)
                write_parametric_map(path, variance, slices, name, number)


_EXPORTS: dict[str, Export | None] = {"nifti": None, "dicom": DicomExport(), "slicer": SlicerExport()}


def exports_of(formats: str | Sequence[str]) -> dict[str, Export]:
    """By name, in a fixed order."""
    names = {name.lower() for text in ensure_tuple(formats) for name in str(text).replace(",", " ").split()}
    unknown = sorted(names - _EXPORTS.keys())
    if unknown:
        raise InputError(f"{unknown[0]!r} is no format. Choose among {', '.join(_EXPORTS)}.")
    return {name: export for name, export in _EXPORTS.items() if export and name in names}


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

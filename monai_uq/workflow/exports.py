"""The formats in which a result is handed to other programs, beside the NIfTI maps that are always written."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from monai.utils import ensure_tuple

from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.base.regions import Region
from monai_uq.cases.case import Case
from monai_uq.io.dicom import stack_at
from monai_uq.io.dicom_headers import Slice
from monai_uq.io.dicom_results import require_highdicom, write_parametric_map, write_segmentation
from monai_uq.io.formats import RAS_TO_LPS
from monai_uq.io.images import has_dicom_name
from monai_uq.io.input_grid import affine_of, loaded_affine
from monai_uq.io.pictures import is_picture
from monai_uq.io.slicer_files import picture_affine, write_slicer_segments
from monai_uq.prediction.prediction import VARIANCES, Prediction


@dataclass(frozen=True)
class ReviewedLabel:
    """The ``structures`` of a case on their ``grid``, which its ``review`` has "corrected" or "confirmed"."""

    case: Case
    structures: list[Region]
    grid: Grid
    review: str


class Export(ABC):
    """One format. A new one is a subclass, with a name in ``_EXPORTS``."""

    def check(self, cases: Sequence[Case]) -> None:  # noqa: B027 (most formats take any case)
        """Refuse, before any work, cases that it cannot write."""

    @abstractmethod
    def paths(self, folder: Path, case: str) -> list[Path]:
        """Return the files that it may write in a case's own folder."""

    @abstractmethod
    def write(self, result: CaseResult, folder: Path) -> None: ...

    @abstractmethod
    def write_reviewed(self, label: ReviewedLabel, folder: Path) -> None: ...


class SlicerExport(Export):
    def paths(self, folder: Path, case: str) -> list[Path]:
        return [folder / f"{case}.seg.nrrd"]

    def write(self, result: CaseResult, folder: Path) -> None:
        case, prediction = result.case, result.prediction
        if is_picture(case.images[0]):
            label = result.map("seg")
            assert label is not None
            affine = picture_affine(label)
        else:
            affine = prediction.grid.viewer_affine @ np.linalg.solve(
                loaded_affine(prediction.image), affine_of(prediction.frame)
            )
        (path,) = self.paths(folder, case.name)
        write_slicer_segments(path, _structures(prediction), (*prediction.shape, 1)[:3], affine)

    def write_reviewed(self, label: ReviewedLabel, folder: Path) -> None:
        (path,), grid = self.paths(folder, label.case.name), label.grid
        affine = RAS_TO_LPS if label.case.is_picture else grid.viewer_affine
        write_slicer_segments(path, label.structures, grid.shape, affine)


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

    def write(self, result: CaseResult, folder: Path) -> None:
        case, prediction, verdict = result.case, result.prediction, result.verdict
        slices = _slices_under(case, prediction.shape, affine_of(prediction.frame))
        structures = _structures(prediction)
        notes = [(dice := verdict.of_part(region).dice_in_words) and f"{dice}." for region in structures]
        in_words = f"Verdict: {', '.join(filter(None, (verdict.decision, verdict.dice_in_words)))}. {verdict.reason}"
        segmentation, *maps = self.paths(folder, case.name)
        write_segmentation(segmentation, structures, notes, slices, verdict.decision, in_words.strip())
        for number, (name, path) in enumerate(zip(VARIANCES, maps, strict=True), start=2):
            map_ = result.map(name)
            if map_ is not None:
                channels = map_.as_tensor().numpy()
                variance = channels[0] if len(channels) == 1 else channels.sum(axis=0)
                write_parametric_map(path, variance, slices, name, number)

    def write_reviewed(self, label: ReviewedLabel, folder: Path) -> None:
        slices = _slices_under(label.case, label.grid.shape, label.grid.affine)
        path, notes = self.paths(folder, label.case.name)[0], [""] * len(label.structures)
        in_words = f"A reader has {label.review} the model's outline."
        write_segmentation(path, label.structures, notes, slices, label.review, in_words, "SEMIAUTOMATIC")


_EXPORTS: dict[str, Export | None] = {"nifti": None, "dicom": DicomExport(), "slicer": SlicerExport()}


def exports_of(formats: str | Sequence[str]) -> dict[str, Export]:
    """Return the named formats by name, in a fixed order."""
    names = {name.lower() for text in ensure_tuple(formats) for name in str(text).replace(",", " ").split()}
    unknown = sorted(names - _EXPORTS.keys())
    if unknown:
        raise InputError(f"{unknown[0]!r} is no format. Choose among {', '.join(_EXPORTS)}.")
    return {name: export for name, export in _EXPORTS.items() if export and name in names}


def _slices_under(case: Case, shape: Sequence[int], affine: np.ndarray) -> Sequence[Slice]:
    """Return the slices of a case's DICOM series, on which a label with this grid must lie."""
    stack = stack_at(case.images[0])
    if tuple(shape) != stack.grid.shape or not np.allclose(affine, stack.grid.affine, atol=0.01):
        raise InputError(
            f"{case.images[0]}: the model's label does not lie on this series' grid, so it cannot refer to "
            'its slices. Let the model read the series with monai_uq\'s reader, or leave out the format "dicom".'
        )
    return stack.phases[case.phase or 0]


def _structures(prediction: Prediction) -> list[Region]:
    """Return its structures, and also those that it only names, so that a reader can draw them."""
    return prediction.structures_of(sorted({*prediction.values, *prediction.names} - {0} or {1}))

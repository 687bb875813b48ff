"""Which true labels began as a model's outline, and whether their cases were drawn at random."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Literal

from monai_uq.io.export_record import ExportRecord, export_record
from monai_uq.io.marks import Mark, mark_of
from monai_uq.runs.correction_files import stamp_of
from monai_uq.runs.record import inputs_path

_ENDING_IN_AN_EXPORT = re.compile(r"(_seg\.dcm|\.seg\.nrrd|\.nii\.gz|\.png)$")
_FLATTER = "began as a model's outline. A reader lets small errors stand, so they flatter the model"


def began_as_outline(labels: Iterable[Path]) -> bool:
    """Whether any of a case's label files is one that we wrote, or lies in a case's folder of a run or in an export."""
    return any(mark_of(label) is Mark.EDITABLE or run_folder_of(label) or exported_as(label) for label in labels)


def caveat_of_calibration(count: int) -> str:
    """Return the sentences that go with a calibration of which ``count`` labels began as an outline, or ""."""
    consequence = "against labels drawn from scratch, its intervals may be too narrow and its expected Dice too high"
    return f"{count} label(s) of the calibration {_FLATTER}: {consequence}." if count else ""


def caveat_of_scores(count: int) -> str:
    """Return the sentences that go with scores against ``count`` labels that began as an outline, or ""."""
    consequence = "its Dice and agreement are higher, and its bias is smaller, than against labels drawn from scratch"
    return f"{count} label(s) {_FLATTER}: {consequence}." if count else ""


def run_folder_of(label: Path) -> Path | None:
    """Return the run among whose files of a case a label lies, if it does."""
    folder = label.absolute().parent
    is_of_a_case = label.name.startswith((f"{folder.name}_seg", f"{folder.name}_corrected", f"{folder.name}.seg"))
    return folder.parent if is_of_a_case and inputs_path(folder.parent).is_file() else None


def exported_as(label: Path) -> Literal["drawn", "chosen", ""]:
    """Return whether ``monai-uq export`` wrote a label for a random case or for a chosen one, or "" if it did not."""
    folder, case = label.absolute().parent, _ENDING_IN_AN_EXPORT.sub("", label.name)
    if folder.name not in ("labelsTr", "slicer", "dicom") or not (path := folder.with_name("dataset.json")).is_file():
        return ""
    record = _record_in(path, stamp_of(path))
    # The user may have added labels of their own since.
    return "" if case not in record.reviews else "drawn" if case in record.drawn_at_random else "chosen"


@lru_cache(maxsize=8)
def _record_in(path: Path, stamp: tuple[int, ...]) -> ExportRecord:
    try:
        content = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):  # Whoever reads it as a data set says what is wrong with it.
        return ExportRecord()
    return export_record(path, content) or ExportRecord()

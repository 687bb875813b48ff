"""Which true labels began as a model's outline, and whether their cases were drawn at random."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from monai_uq.io.marks import Mark, mark_of
from monai_uq.io.runs import EXPORT_KEY
from monai_uq.runs.record import inputs_path

_FLATTER = "began as a model's outline. A reader lets small errors stand, so they flatter the model"


def began_as_outline(labels: Iterable[Path]) -> bool:
    """Whether any of a case's label files is one that we wrote, or lies in a case's folder of a run or in an export."""
    return any(mark_of(label) is Mark.EDITABLE or run_folder_of(label) or export_record_of(label) for label in labels)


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


def export_record_of(label: Path) -> dict[str, object]:
    """Return what ``monai-uq export`` has recorded of the data set that a label is in, or nothing."""
    folder = label.absolute().parent
    with suppress(OSError, ValueError, KeyError, TypeError):
        if folder.name in ("labelsTr", "slicer", "dicom"):
            return dict(json.loads((folder.parent / "dataset.json").read_bytes())[EXPORT_KEY])
    return {}

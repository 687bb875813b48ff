"""Outlines that were changed after their run, whose sizes in its tables are therefore out of date."""

import math
import re
from collections.abc import Mapping

from monai_uq.base.errors import InputError
from monai_uq.io.tables import Cells
from monai_uq.runs.columns import SIZE_COLUMN, number_in, size_name_in
from monai_uq.runs.outline import OutlineFile
from monai_uq.runs.reader import Run

EDITED = "The outline has been changed since the run. Its size is measured anew, and has no interval."
# The tables hold six digits.
_ROUNDING = 2e-5


class Edits:
    """Finds the outlines of a run that were changed, and measures each version of a file once."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._sizes: dict[tuple[str, bool, str], dict[str, float]] = {}

    def sizes(self, case: str, is_marked: bool) -> dict[str, float]:
        """Return by label the sizes in a case's label file that differ from the tables', or NaN if it is damaged.

        Args:
            is_marked: whether the reader has judged the case. Its file is then measured even if no receipt lists it.
        """
        try:
            outline = self.run.outline_of(case)
        except InputError:
            # A link that leads out of the run is not followed, so the tables hold, as they do without the file.
            return {}
        key = case, is_marked, outline.checksum
        if key not in self._sizes:
            self._sizes[key] = self._measure(outline) if self._may_be_edited(outline, is_marked) else {}
        return self._sizes[key]

    def _may_be_edited(self, outline: OutlineFile, is_marked: bool) -> bool:
        if not outline.path.is_file():
            return False
        is_as_written = outline.is_as_written
        # An unfinished rerun has replaced files and their receipts, but not yet the tables.
        if is_as_written is None or outline.is_of_probabilities or self.run.record.get("status") == "unfinished":
            return is_marked
        return not is_as_written

    def _measure(self, outline: OutlineFile) -> dict[str, float]:
        rows = self.run.structure_rows[outline.case]
        before = {row["label"]: number_in(row, size_name_in(row) or "") or 0 for row in rows}
        # A model that finds whichever labels a scan holds writes no row for the others.
        labels = [found[2] for found in map(SIZE_COLUMN.fullmatch, self.run.case_rows[outline.case]) if found]
        try:
            sizes = outline.sizes([*before, *labels]).items()
        except InputError:
            return dict.fromkeys(before, math.nan)
        return {label: size for label, size in sizes if not math.isclose(size, before.get(label, 0), rel_tol=_ROUNDING)}


def edited_case_row(run: Run, row: Cells, sizes: Mapping[str, float]) -> Cells:
    """Return a row of ``cases.csv`` with the new ``sizes``, and without the figures of the earlier outline."""
    if not sizes:
        return row
    kept = {"case", "familiarity", "unfamiliar_in", "report_id", "interval_level", "calibrated", *run.list_columns}
    edited = {}
    for column, text in row.items():
        of_label = re.search(r"_(\d+(?:\+\d+)*)(?:_[a-z]+)?$", column)
        if column in kept or (of_label and of_label[1] not in sizes):
            edited[column] = text
        else:
            edited[column] = _text(sizes[of_label[1]]) if of_label and SIZE_COLUMN.fullmatch(column) else ""
    return edited | {"decision": "review", "reason": EDITED}


def edited_structure_row(run: Run, row: Cells, sizes: Mapping[str, float]) -> Cells:
    """Return a row of ``structures.csv`` with its new size, if ``sizes`` has one, and then no other figure."""
    size_name = size_name_in(row)
    if row["label"] not in sizes or not size_name:
        return row
    kept = {"case", "label", "structure", f"true_{size_name}", *run.list_columns}
    edited = {column: text if column in kept else "" for column, text in row.items()}
    verdict = {"decision": "review", "reason": EDITED} if "decision" in row else {}
    return edited | verdict | {size_name: _text(sizes[row["label"]])}


def _text(size: float) -> str:
    return "" if math.isnan(size) else f"{size:.6g}"

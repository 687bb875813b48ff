"""Outlines that were corrected after their run, whose sizes in its tables are therefore out of date."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from monai_uq.base.errors import InputError
from monai_uq.io.tables import Cells
from monai_uq.runs.columns import SIZE_COLUMN, number_in, size_name_in
from monai_uq.runs.masks import changed_values, count_voxels
from monai_uq.runs.outline import CorrectedOutline, OutlineFile

if TYPE_CHECKING:
    from monai_uq.runs.reader import Run, TableName

EDITED = "The outline has been corrected. Its size is measured anew, and has no interval."
# The tables hold six digits.
_ROUNDING = 2e-5


class Edits:
    """Finds the outlines of a run that were changed, and measures each version of a file once."""

    def __init__(self, run: "Run") -> None:
        self.run = run
        self._sizes: dict[tuple[str, bool, str], dict[str, float]] = {}

    def sizes(self, case: str, is_marked: bool) -> dict[str, float]:
        """Return by label the sizes of a case's corrected structures and unions, or NaN if their file is damaged.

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
        if isinstance(outline, CorrectedOutline):
            return True
        if not outline.path.is_file():
            return False
        is_as_written = outline.is_as_written
        # An unfinished rerun has replaced files and their receipts, but not yet the tables.
        if is_as_written is None or outline.is_of_probabilities or self.run.record.get("status") == "unfinished":
            return is_marked
        return not is_as_written

    def _measure(self, outline: OutlineFile) -> dict[str, float]:
        run, case = self.run, outline.case
        before = {row["label"]: number_in(row, size_name_in(row) or "") or 0 for row in run.structure_rows[case]}
        # A model that finds whichever labels a scan holds writes no row for the others.
        labels = [found[2] for found in map(SIZE_COLUMN.fullmatch, run.case_rows[case]) if found]
        try:
            sizes = outline.sizes([*before, *labels])
        except InputError:
            return dict.fromkeys(before, math.nan)
        resized = {
            label for label, size in sizes.items() if not math.isclose(size, before.get(label, 0), rel_tol=_ROUNDING)
        }
        model, edited = run.model_outline_of(case), resized
        with suppress(InputError):
            # An outline that was moved has kept its size, but none of its other figures.
            edited = {label for label in sizes if _has_other_voxels(label, outline, model)}
            # Otherwise a size that differs from the table's is no correction: a surface is measured by itself, and
            # overlapping masks each as a whole.
            if model.path == outline.path or model.is_corrected or run.record.get("status") == "unfinished":
                edited |= resized
            else:
                covered = _covered_sizes(model, {label: before[label] for label in edited & before.keys()})
                sizes |= {label: sizes[label] + size for label, size in covered.items() if sizes[label]}
        return {label: size for label, size in sizes.items() if label in edited}


def _covered_sizes(model: OutlineFile, in_tables: Mapping[str, float]) -> dict[str, float]:
    """Return how much of each label lies under smaller masks, which the tables count and the model's file hides."""
    is_surface = any(model.run.path_of(model.case, ending).is_file() for ending in ("contours.json", "mesh.vtk"))
    if is_surface or not model.is_as_written:
        return {}
    in_file = model.sizes(in_tables)
    return {
        label: size - in_file[label] for label, size in in_tables.items() if size > in_file[label] * (1 + _ROUNDING)
    }


def _has_other_voxels(label: str, outline: OutlineFile, model: OutlineFile) -> bool:
    """Whether a structure or union differs between two files. A border that moves within it changes nothing."""
    now, before = (file.masks_in(label, file.read()) for file in (outline, model))
    if not changed_values(now, before):
        return False
    is_one_mask = len({mask.value for mask in now + before}) == 1
    return is_one_mask or len({count_voxels(masks, outline.grid.shape) for masks in (now, before, now + before)}) > 1


def reviewed_rows(run: "Run", table: "TableName") -> list[Cells]:
    """Return the rows of "cases", "structures" or "lesions" with the reader's marks and corrected sizes."""
    marks, edits = run.marks, Edits(run)
    if table == "lesions":
        return [
            row | {"review_mark": marks.on_lesion(row["case"], int(row.get("lesion") or 0)).in_force}
            for row in run.cells(table)
        ]
    if table not in ("cases", "structures"):
        raise InputError(
            f"The table {table!r} is of the model's outlines. Only cases, structures and lesions are reviewed."
        )
    rows = []
    for case, row in run.case_rows.items():
        sizes = edits.sizes(case, case in marks.of_cases)
        if table == "cases":
            review = {"review_edited": str(bool(sizes)), "review_mark": marks.on(case).in_force}
            rows.append(edited_case_row(run, row, sizes) | review)
        for own in edited_structure_rows(run, case, sizes) if table == "structures" else ():
            label = own["label"]
            rows.append(own | {"review_edited": str(label in sizes), "review_mark": marks.of_label(case, label)})
    return rows


def edited_structure_rows(run: "Run", case: str, sizes: Mapping[str, float]) -> list[Cells]:
    """Return a case's rows of ``structures.csv`` with the new ``sizes``, and one for each that only the reader drew."""
    rows = list(run.structure_rows[case])
    for label in sorted(sizes.keys() - {row["label"] for row in rows}):
        of_others = next((row for row in run.cells("structures") if row["label"] == label), None)
        if of_others and (size_name := size_name_in(of_others)):
            listed = {column: run.case_rows[case][column] for column in run.list_columns if column in of_others}
            named = {"case": case, "label": label, "structure": of_others["structure"], size_name: "0"}
            rows.append(dict.fromkeys(of_others, "") | named | listed)
    return [edited_structure_row(run, row, sizes) for row in rows]


def edited_case_row(run: "Run", row: Cells, sizes: Mapping[str, float]) -> Cells:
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


def edited_structure_row(run: "Run", row: Cells, sizes: Mapping[str, float]) -> Cells:
    """Return a row of ``structures.csv`` with its new size, if ``sizes`` has one, and then no other figure."""
    size_name = size_name_in(row)
    if row["label"] not in sizes or not size_name:
        return row
    kept = {"case", "label", "structure", "cut_off", f"true_{size_name}", *run.list_columns}
    edited = {column: text if column in kept else "" for column, text in row.items()}
    verdict = {"decision": "review", "reason": EDITED} if "decision" in row else {}
    return edited | verdict | {size_name: _text(sizes[row["label"]])}


def _text(size: float) -> str:
    return "" if math.isnan(size) else f"{size:.6g}"

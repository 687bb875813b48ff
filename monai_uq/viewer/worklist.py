"""Searching, filtering, sorting and exporting a run's cases or structures."""

import heapq
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.io.tables import Cells, csv_text
from monai_uq.runs.columns import UNITS, decision_in, number_in
from monai_uq.runs.edits import edited_case_row, edited_structure_row
from monai_uq.runs.marks import ACCEPTED, FLAGGED, REJECTED, WHOLE_CASE, Mark, Marks
from monai_uq.viewer.descriptions import describe_case, describe_structure, rank_of_structure
from monai_uq.viewer.listing import Listing

_STRUCTURES_OF_A_CASE = 3


class Worklist:
    """The rows of ``cases.csv``, or of ``structures.csv``, that a query asks for.

    Args:
        query: may have "by", which is "case" or "structure"; the words to "search" for; a "structure", a "decision" and
            a "mark" to keep; a column to "sort" by; and "descending".
    """

    def __init__(self, listing: Listing, marks: Marks, query: Mapping[str, str]) -> None:
        self.listing, self.run, self.marks = listing, listing.run, marks
        self.is_by_structure = query.get("by") == "structure"
        rows = [self.run.case_rows[case] for case in listing.cases]
        rows = [row for row in rows if query.get("decision", "") in ("", decision_in(row))]
        if self.is_by_structure:
            rows = [row for case in rows for row in self.run.structure_rows[case["case"]]]
            rows = [row for row in rows if query.get("structure", "") in ("", row["structure"])]
            rows.sort(key=rank_of_structure)
        if query.get("mark"):
            rows = [row for row in rows if self._is_marked(row, query["mark"])]
        for word in query.get("search", "").casefold().split():
            rows = [row for row in rows if word in self._text_of(row)]
        self.rows = self._sorted(rows, query.get("sort", ""), bool(query.get("descending")))

    def describe(self, count: int) -> list[dict[str, Any]]:
        """Return the first ``count`` rows, for the page."""
        run, described, edits = self.run, [], self._edits_in(self.rows[:count])
        for row in self.rows[:count]:
            case, sizes = row["case"], edits[row["case"]]
            entry = describe_case(edited_case_row(run, run.case_rows[case], sizes)) | asdict(self._mark_of(row))
            entry["dice"] = None if sizes else self.listing.dices.get(case)
            if self.is_by_structure:
                entry |= describe_structure(edited_structure_row(run, row, sizes))
            else:
                own = run.structure_rows[case]
                worst = heapq.nsmallest(_STRUCTURES_OF_A_CASE, own, key=rank_of_structure)
                shown = [edited_structure_row(run, one, sizes) for one in own if one in worst]
                entry |= {"structures": list(map(describe_structure, shown)), "num_structures": len(own)}
                marks = self.marks.of_cases.get(case, {})
                entry["structure_marks"] = [asdict(mark) for name, mark in marks.items() if name]
            described.append(entry)
        return described

    def export(self) -> str:
        """Return all rows as CSV, with the reader's marks, and with the new sizes of outlines that were changed."""
        edits, exported = self._edits_in(self.rows), []
        edit = edited_structure_row if self.is_by_structure else edited_case_row
        for row in self.rows:
            sizes = edits[row["case"]]
            is_edited = row["label"] in sizes if self.is_by_structure else bool(sizes)
            review = asdict(self._mark_of(row)) | {"edited": is_edited}
            cells = {f"review_{name}": str(value) for name, value in review.items()}
            exported.append(edit(self.run, row, sizes) | cells | self._other_marks(row))
        return csv_text(exported, ["case"])

    def _edits_in(self, rows: list[Cells]) -> dict[str, dict[str, float]]:
        cases = {row["case"] for row in rows}
        return {case: self.listing.edits.sizes(case, case in self.marks.of_cases) for case in cases}

    def _other_marks(self, row: Cells) -> Cells:
        """Return the marks on a structure's whole case, or on a case's structures, as a cell."""
        marks = {
            name: mark.in_force or f"{mark.mark} (stale)"
            for name, mark in self.marks.of_cases.get(row["case"], {}).items()
            if mark.mark
        }
        if self.is_by_structure:
            return {"review_of_case": marks.get(WHOLE_CASE, "")}
        return {"review_of_structures": "; ".join(f"{name}: {mark}" for name, mark in marks.items() if name)}

    def _mark_of(self, row: Cells) -> Mark:
        return self.marks.on(row["case"], row["structure"] if self.is_by_structure else WHOLE_CASE)

    def _marks_bearing_on(self, row: Cells) -> list[Mark]:
        """A case's row holds the sizes of all its structures, and a structure shares the fate of its case."""
        if self.is_by_structure:
            return self.marks.bearing_on(row["case"], row["label"])
        return list(self.marks.of_cases.get(row["case"], {}).values())

    def _is_marked(self, row: Cells, wanted: str) -> bool:
        """A stale mark counts as none, so that no list of accepted cases holds an outline that nobody has seen."""
        own, marks = self._mark_of(row), self._marks_bearing_on(row)
        if wanted == "none":
            return not own.in_force
        if wanted == "stale":
            return any(mark.stale is not False for mark in marks)
        if wanted == ACCEPTED:
            return own.in_force == ACCEPTED and not any(mark.mark in (REJECTED, FLAGGED) for mark in marks)
        return any(mark.in_force == wanted for mark in marks)

    def _text_of(self, row: Cells) -> str:
        case = self.run.case_rows[row["case"]]
        texts = [case.get(column, "") for column in ("case", "reason", "report_id", "error", *self.run.list_columns)]
        texts += [row["structure"]] if self.is_by_structure else []
        return "\n".join(texts + [mark.note for mark in self._marks_bearing_on(row)]).casefold()

    def _sorted(self, rows: list[Cells], column: str, descending: bool) -> list[Cells]:
        """Without a column, the worst come first. Empty cells come last either way."""
        if not column:
            return rows[::-1] if descending else rows
        keys: dict[str, Callable[[Cells], Any]] = {
            "case": lambda row: _in_natural_order(row["case"]),
            "structure": lambda row: _in_natural_order(row.get("structure", "")),
            "mark": lambda row: self._mark_of(row).mark or None,
            "expected_dice": lambda row: number_in(row, "expected_dice"),
            "confidence": lambda row: number_in(row, "confidence"),
            "dice": lambda row: number_in(row, "dice") if self.is_by_structure else self.listing.dices.get(row["case"]),
            "size": self._size_of,
        }
        if column not in keys:
            raise InputError(f"The list cannot be sorted by {column!r}, but by {', '.join(keys)}.")
        keyed = [(keys[column](row), row) for row in rows]
        known = sorted((pair for pair in keyed if pair[0] is not None), key=lambda pair: pair[0], reverse=descending)
        return [row for _, row in known] + [row for key, row in keyed if key is None]

    def _size_of(self, row: Cells) -> float | None:
        """A case's is that of all its structures."""
        parts = (
            [row]
            if self.is_by_structure
            else [one for one in self.run.structure_rows[row["case"]] if one["label"].isdigit()]
        )
        return sum(number_in(part, name) or 0 for part in parts for name in UNITS) if parts else None


def _in_natural_order(name: str) -> str:
    """So that case 9 comes before case 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())

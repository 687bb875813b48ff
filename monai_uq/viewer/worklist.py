"""Searching, filtering, sorting and exporting a run's cases or structures."""

import heapq
import re
from collections.abc import Callable, Mapping
from itertools import dropwhile
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.io.tables import csv_text
from monai_uq.report.encoding import UNITS
from monai_uq.viewer.marks import MarksByCase
from monai_uq.viewer.run import Cells, ReviewedRun, number_in, rank_of_structure

_NO_MARK = {"mark": "", "note": "", "stale": False}
_STRUCTURES_OF_A_CASE = 3


class Worklist:
    """The rows of ``cases.csv``, or of ``structures.csv``, that a query asks for.

    Args:
        query: may have "by", which is "case" or "structure"; the words to "search" for; a "structure", a "decision" and
            a "mark" to keep; a column to "sort" by; and "descending".
    """

    def __init__(self, run: ReviewedRun, marks: MarksByCase, query: Mapping[str, str]) -> None:
        self.run, self.marks = run, marks
        self.is_by_structure = query.get("by") == "structure"
        self._last_columns = list(
            dropwhile(lambda name: name not in ("report_id", "error"), next(iter(run.cases.values()), ()))
        )
        cases = [case for case in run.cases if query.get("decision", "") in ("", run.decision_of(case))]
        if self.is_by_structure:
            wanted = query.get("structure", "")
            rows = [row for case in cases for row in run.structures[case] if wanted in ("", row["structure"])]
            rows.sort(key=rank_of_structure)
        else:
            rows = [run.cases[case] for case in cases]
        if query.get("mark"):
            rows = [row for row in rows if self._is_marked(row, query["mark"])]
        for word in query.get("search", "").casefold().split():
            rows = [row for row in rows if word in self._text_of(row)]
        self.rows = self._sorted(rows, query.get("sort", ""), bool(query.get("descending")))

    def describe(self, count: int) -> list[dict[str, Any]]:
        """The first rows, for the page."""
        described = []
        for row in self.rows[:count]:
            case, own = row["case"], self.run.structures[row["case"]]
            entry = self.run.describe_case(case) | self._mark_of(row)
            if self.is_by_structure:
                entry |= self.run.describe_structure(row)
            else:
                worst = heapq.nsmallest(_STRUCTURES_OF_A_CASE, own, key=rank_of_structure)
                entry["structures"] = [self.run.describe_structure(one) for one in own if one in worst]
                entry["num_structures"] = len(own)
                entry["structure_marks"] = [mark for name, mark in self.marks.get(case, {}).items() if name]
            described.append(entry)
        return described

    def export(self) -> str:
        """As CSV: all columns of its rows, and the reader's."""
        rows = [
            row | {f"review_{name}": str(value) for name, value in self._mark_of(row).items()} | self._other_marks(row)
            for row in self.rows
        ]
        return csv_text(rows, ["case"])

    def _other_marks(self, row: Cells) -> Cells:
        """Those on a structure's whole case, or on a case's structures."""
        marks = {
            name: mark["mark"] + ("" if mark["stale"] is False else " (stale)")
            for name, mark in self.marks.get(row["case"], {}).items()
            if mark["mark"]
        }
        if self.is_by_structure:
            return {"review_of_case": marks.get("", "")}
        return {"review_of_structures": "; ".join(f"{name}: {mark}" for name, mark in marks.items() if name)}

    def _mark_of(self, row: Cells) -> dict[str, Any]:
        return self.marks.get(row["case"], {}).get(row["structure"] if self.is_by_structure else "", _NO_MARK)

    def _marks_within(self, row: Cells) -> list[dict[str, Any]]:
        """A case is also found by the marks and notes on its structures."""
        return [self._mark_of(row)] if self.is_by_structure else [*self.marks.get(row["case"], {}).values()]

    def _is_marked(self, row: Cells, wanted: str) -> bool:
        """A stale mark counts as none, so that no list of accepted cases holds an outline that nobody has seen."""
        own = self._mark_of(row)
        if wanted == "none":
            return not own["mark"] or own["stale"] is not False
        if wanted == "stale":
            return any(mark["stale"] is not False for mark in self._marks_within(row))
        if wanted == "accepted":
            # A case's row holds the volumes of all its structures.
            is_doubted = any(mark["mark"] in ("rejected", "flagged") for mark in self._marks_within(row))
            return own["mark"] == wanted and own["stale"] is False and not is_doubted
        return any(mark["mark"] == wanted and mark["stale"] is False for mark in self._marks_within(row))

    def _text_of(self, row: Cells) -> str:
        case = self.run.cases[row["case"]]
        # The user's own columns, such as the patient or the site, follow our last.
        texts = [case["case"], case.get("reason", ""), *(case[column] for column in self._last_columns)]
        texts += [row["structure"]] if self.is_by_structure else []
        return "\n".join(texts + [mark["note"] for mark in self._marks_within(row)]).casefold()

    def _sorted(self, rows: list[Cells], column: str, descending: bool) -> list[Cells]:
        """Without a column, the worst come first. Empty cells come last either way."""
        if not column:
            return rows[::-1] if descending else rows
        keys: dict[str, Callable[[Cells], Any]] = {
            "case": lambda row: _in_natural_order(row["case"]),
            "structure": lambda row: _in_natural_order(row.get("structure", "")),
            "mark": lambda row: self._mark_of(row)["mark"] or None,
            "expected_dice": lambda row: number_in(row, "expected_dice"),
            "confidence": lambda row: number_in(row, "confidence"),
            "dice": lambda row: number_in(row, "dice") if self.is_by_structure else self.run.dice_of(row["case"]),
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
            else [one for one in self.run.structures[row["case"]] if one["label"].isdigit()]
        )
        return sum(number_in(part, name) or 0 for part in parts for name in UNITS) if parts else None


def _in_natural_order(name: str) -> str:
    """So that case 9 comes before case 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())

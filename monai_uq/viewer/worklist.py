"""Searching, filtering, sorting and exporting a run's cases or structures."""

import heapq
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from operator import itemgetter

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain
from monai_uq.io.tables import Cells, csv_text
from monai_uq.runs.columns import UNITS, decision_in, number_in
from monai_uq.runs.edits import edited_case_row, edited_structure_row
from monai_uq.runs.marks import ACCEPTED, FLAGGED, REJECTED, WHOLE_CASE, Mark, Marks
from monai_uq.runs.unfamiliar import unfamiliar_in
from monai_uq.viewer.descriptions import describe_structure, rank_of_structure
from monai_uq.viewer.listing import Listing

_STRUCTURES_OF_A_CASE = 3


@dataclass(frozen=True)
class _Query:
    """What the page asks for. An empty ``structure``, ``decision`` or ``mark`` keeps all rows."""

    by: str = "case"
    search: str = ""
    structure: str = ""
    decision: str = ""
    mark: str = ""
    sort: str = ""
    descending: str = ""


class Worklist:
    """The rows of ``cases.csv``, or of ``structures.csv``, that the ``arguments`` of a request ask for."""

    def __init__(self, listing: Listing, marks: Marks, arguments: Mapping[str, str]) -> None:
        self.listing, self.run, self.marks = listing, listing.run, marks
        query = from_plain(dict(arguments.items()), _Query)
        self.is_by_structure = query.by == "structure"
        rows = [self.run.case_rows[case] for case in listing.cases]
        if self.is_by_structure:
            rows = [row for case in rows for row in self.run.structure_rows[case["case"]]]
            rows = sorted((row for row in rows if query.structure in ("", row["structure"])), key=rank_of_structure)
        if query.decision:
            # A structure without a decision of its own, as in earlier releases, has that of its case.
            rows = [row for row in rows if query.decision == (row.get("decision") or self._decision_of_case(row))]
        if query.mark:
            rows = [row for row in rows if self._is_marked(row, query.mark)]
        for word in query.search.casefold().split():
            rows = [row for row in rows if word in self._text_of(row)]
        self.rows = self._sorted(rows, query.sort, bool(query.descending))

    def describe(self, count: int) -> list[dict[str, object]]:
        """Return the first ``count`` rows, for the page."""
        run, described, edits = self.run, [], self._edits_in(self.rows[:count])
        for row in self.rows[:count]:
            case, sizes = row["case"], edits[row["case"]]
            entry = self.listing.describe_case(case, sizes) | asdict(self._mark_of(row))
            if self.is_by_structure:
                entry |= describe_structure(edited_structure_row(run, row, sizes))
            else:
                structures = run.structure_rows[case]
                worst = heapq.nsmallest(_STRUCTURES_OF_A_CASE, structures, key=rank_of_structure)
                shown = [edited_structure_row(run, one, sizes) for one in structures if one in worst]
                entry |= {"structures": list(map(describe_structure, shown)), "num_structures": len(structures)}
                entry["structure_marks"] = [mark for name, mark in self.marks.of_cases.get(case, {}).items() if name]
            if self.listing.batch and entry["reason"]:
                entry["reason"] = self.listing.batch.without_cause(str(entry["reason"])) or "Unfamiliar."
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

    def _decision_of_case(self, row: Cells) -> str:
        return decision_in(self.run.case_rows[row["case"]])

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
        """Return the marks on a case and all its structures, or those on a structure, its case and its unions."""
        if self.is_by_structure:
            return self.marks.bearing_on(row["case"], row["label"])
        return list(self.marks.of_cases.get(row["case"], {}).values())

    def _is_marked(self, row: Cells, wanted: str) -> bool:
        """Whether a row has the mark. A stale one is none, so no accepted case holds an outline that nobody saw."""
        of_row, marks = self._mark_of(row), self._marks_bearing_on(row)
        if wanted == "none":
            return not of_row.in_force
        if wanted == "stale":
            return any(mark.stale is not False for mark in marks)
        if wanted == ACCEPTED:
            return of_row.in_force == ACCEPTED and not any(mark.mark in (REJECTED, FLAGGED) for mark in marks)
        return any(mark.in_force == wanted for mark in marks)

    def _text_of(self, row: Cells) -> str:
        case = self.run.case_rows[row["case"]]
        texts = [case.get(column, "") for column in ("case", "reason", "report_id", "error", *self.run.list_columns)]
        texts += [row["structure"], row.get("reason", "")] if self.is_by_structure else []
        texts += ["unfamiliar"] if unfamiliar_in(case) else []
        return "\n".join(texts + [mark.note for mark in self._marks_bearing_on(row)]).casefold()

    def _sorted(self, rows: list[Cells], column: str, descending: bool) -> list[Cells]:
        """Return the rows by a column, or without one the worst first. Empty cells come last either way."""
        if not column:
            return rows[::-1] if descending else rows
        keys: dict[str, Callable[[Cells], str | float | None]] = {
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
        known = sorted((pair for pair in keyed if pair[0] is not None), key=itemgetter(0), reverse=descending)
        return [row for _, row in known] + [row for key, row in keyed if key is None]

    def _size_of(self, row: Cells) -> float | None:
        """Return a structure's size, or that of all structures of a case."""
        of_case = (one for one in self.run.structure_rows[row["case"]] if one["label"].isdigit())
        parts = [row] if self.is_by_structure else list(of_case)
        return sum(number_in(part, name) or 0 for part in parts for name in UNITS) if parts else None


def _in_natural_order(name: str) -> str:
    """Return a key by which case 9 comes before case 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())

"""Searching, filtering, sorting and exporting a run's cases, structures or lesions."""

import heapq
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Literal

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain
from monai_uq.io.tables import Cells, csv_text
from monai_uq.runs.columns import UNITS, decision_in, number_in
from monai_uq.runs.draw import Progress, has_doubt
from monai_uq.runs.edits import edited_case_row, edited_structure_row, edited_structure_rows
from monai_uq.runs.marks import ACCEPTED, FLAGGED, REJECTED, WHOLE_CASE, Mark, Marks
from monai_uq.runs.unfamiliar import unfamiliar_in
from monai_uq.viewer.descriptions import describe_structure, rank_of_structure
from monai_uq.viewer.listing import Listing

_STRUCTURES_OF_A_CASE = 3
_FIGURES = ("expected_dice", "confidence", "suspicion", "agreement", "p_true", "mean_probability", "lesion")


@dataclass(frozen=True)
class _Query:
    """What the page asks for. An empty ``structure``, ``decision`` or ``mark`` keeps all rows."""

    by: Literal["case", "structure", "lesion"] = "case"
    search: str = ""
    structure: str = ""
    decision: str = ""
    mark: str = ""
    sort: str = ""
    descending: str = ""
    draw_first: str = ""


class Worklist:
    """The rows of ``cases.csv``, ``structures.csv`` or ``lesions.csv`` that the ``arguments`` of a request ask for."""

    def __init__(self, listing: Listing, marks: Marks, arguments: Mapping[str, str]) -> None:
        self.listing, self.run, self.marks = listing, listing.run, marks
        try:
            query = from_plain(dict(arguments.items()), _Query)
        except ValueError as error:
            raise InputError("The list has a row for each case, structure or lesion, and no other.") from error
        self.by, self._sizes = query.by, dict[str, dict[str, float]]()
        rows = self._all_rows()
        if query.structure and self.by != "case":
            rows = [row for row in rows if self._structure_of(row) == query.structure]
        if query.decision:
            # A structure without a decision of its own, as in earlier releases, has that of its case.
            rows = [row for row in rows if query.decision == (row.get("decision") or self._decision_of_case(row))]
        if query.mark:
            rows = [row for row in rows if self._is_marked(row, query.mark)]
        for word in query.search.casefold().split():
            rows = [row for row in rows if self._is_found_by(word, row)]
        self.rows = self._sorted(rows, query.sort, bool(query.descending))
        self.progress = listing.draw.progress(marks) if query.draw_first else Progress({}, "")
        self._places = {case: place for place, case in enumerate(self.progress.states, start=1)}
        self.rows.sort(key=lambda row: self._places.get(row["case"], len(self._places) + 1))

    def describe(self, count: int) -> list[dict[str, object]]:
        """Return the first ``count`` rows, for the page."""
        described = []
        for row in self.rows[:count]:
            case, sizes = row["case"], self._sizes_of(row["case"])
            entry = self.listing.describe_case(case, sizes) | asdict(self._shown_mark(row))
            drawn = {"place": self._places[case], "state": self.progress.states[case]} if case in self._places else None
            entry |= {"is_own_mark": entry["mark"] == self._mark_of(row).mark, "drawn": drawn}
            if self.by == "lesion":
                of_row = {key: entry[key] for key in ("case", "drawn", "mark", "note", "stale", "is_own_mark")}
                entry = of_row | self.listing.describe_lesion(row)
            elif self.by == "structure":
                entry |= self._describe_structure(row)
            else:
                structures = edited_structure_rows(self.run, case, sizes)
                corrected = [one for one in structures if one["label"] in sizes]
                worst = corrected + heapq.nsmallest(_STRUCTURES_OF_A_CASE, structures, key=rank_of_structure)
                worst = worst[:_STRUCTURES_OF_A_CASE] if len(structures) > _STRUCTURES_OF_A_CASE + 1 else structures
                entry["structures"] = [self._describe_structure(one) for one in structures if one in worst]
                entry["num_structures"] = len(structures)
                entry["other_marks"] = [{"of": name, **asdict(mark)} for name, mark in self._marks_within(case).items()]
            if self.listing.batch and entry.get("reason"):
                entry["reason"] = self.listing.batch.without_cause(str(entry["reason"])) or "Unfamiliar."
            described.append(entry)
        return described

    def export(self) -> str:
        """Return all rows as CSV, with the reader's marks, and with the new sizes of outlines that were corrected."""
        exported = []
        for row in self.rows:
            sizes, review = self._sizes_of(row["case"]), asdict(self._shown_mark(row))
            if self.by == "case":
                row, within = edited_case_row(self.run, row, sizes), self._marks_within(row["case"]).items()
                review["edited"] = bool(sizes)
                review["of_structures"] = "; ".join(f"{name}: {_in_words(mark)}" for name, mark in within)
            else:
                if self.by == "structure":
                    row, review["edited"] = edited_structure_row(self.run, row, sizes), row["label"] in sizes
                review["of_case"] = _in_words(self.marks.on(row["case"]))
            exported.append(row | {f"review_{name}": str(value) for name, value in review.items()})
        return csv_text(exported, ["case"])

    def count_left(self) -> int:
        """Return how many of the rows are to review, without those of a case whose correction is finished."""

        def is_finished(case: str) -> bool:
            # Only by the file's name, since measuring thousands of labels would hold up the list.
            path = self.run.output_dir / case / f"{Path(case).name}_corrected.nii.gz"
            return path.exists() and not has_doubt(case, self.marks)

        return sum(decision_in(row) == "review" and not is_finished(row["case"]) for row in self.rows)

    def _all_rows(self) -> list[Cells]:
        """Return the rows of the table, the worst first."""
        if self.by == "case":
            return [self.run.case_rows[case] for case in self.listing.cases]
        if self.by == "lesion":
            return self.listing.lesions
        rows = []
        for case in self.listing.cases:
            own = self.run.structure_rows[case]
            if len(self.run.names_of(case)) < len(self.run.names):
                # The reader may have drawn one that the model has missed.
                own = own + edited_structure_rows(self.run, case, self._sizes_of(case))[len(own) :]
            rows += own
        return sorted(rows, key=rank_of_structure)

    def _describe_structure(self, row: Cells) -> dict[str, object]:
        sizes = self._sizes_of(row["case"])
        return describe_structure(edited_structure_row(self.run, row, sizes)) | {"is_corrected": row["label"] in sizes}

    def _decision_of_case(self, row: Cells) -> str:
        return decision_in(self.run.case_rows[row["case"]])

    def _structure_of(self, row: Cells) -> str:
        return self.listing.structure_of(row) if self.by == "lesion" else row.get("structure", WHOLE_CASE)

    def _sizes_of(self, case: str) -> dict[str, float]:
        """Return the sizes of a case's corrected structures by label."""
        if case not in self._sizes:
            self._sizes[case] = self.listing.edits.sizes(case, case in self.marks.of_cases)
        return self._sizes[case]

    def _marks_within(self, case: str) -> dict[str, Mark]:
        """Return the marks on a case's structures and lesions, by their names."""
        of_lesions = {f"lesion {number}": mark for number, mark in self.marks.of_lesions.get(case, {}).items()}
        return {name: mark for name, mark in self.marks.of_cases.get(case, {}).items() if name} | of_lesions

    def _mark_of(self, row: Cells) -> Mark:
        if self.by == "lesion":
            return self.marks.on_lesion(row["case"], int(row["lesion"]))
        return self.marks.on(row["case"], row["structure"] if self.by == "structure" else WHOLE_CASE)

    def _marks_bearing_on(self, row: Cells) -> list[Mark]:
        """Return the marks on a case and all its structures, on a structure, its case and unions, or on a lesion."""
        if self.by == "case":
            return list(self.marks.of_cases.get(row["case"], {}).values())
        return self.marks.bearing_on(row["case"], row["label"]) if self.by == "structure" else [self._mark_of(row)]

    def _state_of(self, row: Cells) -> str:
        """Return the one mark that holds for a row, or "". A doubt about a part or about the whole outweighs its own.

        A stale mark is none, so no accepted case holds an outline that nobody saw.
        """
        marks = self._marks_bearing_on(row)
        for doubt in (REJECTED, FLAGGED):
            if any(mark.in_force == doubt for mark in marks):
                return doubt
        # A case that is accepted as it is now has been seen since any of its structures changed. A structure has not.
        lapsed = [mark for mark in marks if mark.mark in (REJECTED, FLAGGED) and not (self.by == "case" and mark.stale)]
        return ACCEPTED if not lapsed and self._is_accepted(row) else ""

    def _is_accepted(self, row: Cells) -> bool:
        """Whether a row has that mark itself, or is a case each of whose structures has it."""
        case = row["case"]
        names = self.run.names_of(case).values() if self.by == "case" and case in self.marks.of_cases else ()
        return self._mark_of(row).in_force == ACCEPTED or {self.marks.on(case, name).in_force for name in names} == {
            ACCEPTED
        }

    def _shown_mark(self, row: Cells) -> Mark:
        """Return a row's state with its note. Without a state, a stale mark of its own is shown as such."""
        own, state = self._mark_of(row), self._state_of(row)
        return Mark(state, own.note) if state or own.in_force else own

    def _is_marked(self, row: Cells, wanted: str) -> bool:
        if wanted == "stale":
            return self._state_of(row) != ACCEPTED and any(
                one.stale is not False for one in self._marks_bearing_on(row)
            )
        if wanted == "corrected":
            sizes = self._sizes_of(row["case"])
            return bool(sizes) if self.by == "case" else row["label"] in sizes
        return (self._state_of(row) or "none") == wanted

    def _is_found_by(self, word: str, row: Cells) -> bool:
        """Whether a word is part of what the list shows of a row, or a whole word of a column that it does not show."""
        case = self.run.case_rows[row["case"]]
        shown = [one.get(column, "") for one in (case, row) for column in ("case", "reason", "error", "findings")]
        shown += [self._structure_of(row), "unfamiliar" if unfamiliar_in(case) else ""]
        marks = self._marks_within(row["case"]).values() if self.by == "case" else ()
        shown += [mark.note for mark in (*self._marks_bearing_on(row), *marks)]
        hidden = " ".join(case.get(column, "") for column in self._hidden_columns)
        return word in "\n".join(shown).casefold() or word in hidden.casefold().split()

    @cached_property
    def _hidden_columns(self) -> list[str]:
        return ["report_id", *self.run.list_columns]

    def _sorted(self, rows: list[Cells], column: str, descending: bool) -> list[Cells]:
        """Return the rows by a column, or without one the worst first. Empty cells come last either way."""
        if not column:
            return rows[:: -1 if descending else 1]
        keys: dict[str, Callable[[Cells], str | float | None]] = {
            "case": lambda row: _in_natural_order(row["case"]),
            "structure": lambda row: _in_natural_order(self._structure_of(row)),
            "decision": lambda row: row.get("reason") or None,
            "findings": lambda row: row.get("findings") or None,
            "mark": lambda row: self._state_of(row) or None,
            "dice": lambda row: self.listing.dices.get(row["case"]) if self.by == "case" else number_in(row, "dice"),
            "size": self._size_of,
            **dict.fromkeys(_FIGURES, lambda row: number_in(row, column)),
        }
        if column not in keys:
            raise InputError(f"The list cannot be sorted by {column!r}, but by {', '.join(keys)}.")
        keyed = [(keys[column](row), row) for row in rows]
        known = sorted((pair for pair in keyed if pair[0] is not None), key=itemgetter(0), reverse=descending)
        return [row for _, row in known] + [row for key, row in keyed if key is None]

    def _size_of(self, row: Cells) -> float | None:
        """Return the size of a lesion, of a structure as it is now, or of all structures of a case."""
        if self.by == "lesion":
            return sum(number_in(row, name) or 0 for name in UNITS) or number_in(row, "voxels")
        parts = [row] if self.by == "structure" else self.run.structure_rows[row["case"]]
        sizes = {part["label"]: sum(number_in(part, name) or 0 for name in UNITS) for part in parts}
        sizes |= self._sizes_of(row["case"])
        if self.by == "structure":
            return sizes[row["label"]]
        return sum(size for label, size in sizes.items() if label.isdigit()) if sizes else None


def _in_words(mark: Mark) -> str:
    """Return a mark and its note as in 'rejected, "too small"'."""
    said = mark.in_force or (mark.mark and f"{mark.mark} (stale)")
    return ", ".join(filter(None, [said, mark.note and f'"{mark.note}"']))


def _in_natural_order(name: str) -> str:
    """Return a key by which case 9 comes before case 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())

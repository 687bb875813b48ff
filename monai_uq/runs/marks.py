"""The reader's marks, in ``review.csv``."""

import math
import re
import time
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from typing import TYPE_CHECKING

from filelock import FileLock

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path, naming_write_errors
from monai_uq.io.tables import Cells, csv_text, read_csv
from monai_uq.runs.lesion_pieces import LesionPieces
from monai_uq.runs.masks import digest_of
from monai_uq.runs.outline import OutlineFile

if TYPE_CHECKING:
    from monai_uq.runs.reader import Run

FORMAT_VERSION = 1
MARKS = ACCEPTED, REJECTED, FLAGGED = "accepted", "rejected", "flagged"
# In place of a structure's name.
WHOLE_CASE = ""
# In place of a structure's name too, with the number that the lesion has in ``lesions.csv``.
_LESION = re.compile(r"lesion ?# ?([1-9]\d{0,8})")
_COLUMNS = ("case", "structure", "mark", "note", "time", "outline", "format_version")
_LOCK_SECONDS = 10
_FIX = "Mend it, or move it away."
_NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?")
_PART_OF_A_DATE = r"(?:\d+|jan|feb|m[aä]r|mrz|apr|ma[iy]|jun|jul|aug|sept?|o[ck]t|nov|de[cz])"
# What a spreadsheet makes of "1-2", "MAR1" or a long number. The name cannot be worked out from it.
_DATE_OR_ROUNDED = re.compile(rf"{_PART_OF_A_DATE}(?:[-/. ]+{_PART_OF_A_DATE}){{1,2}}|\d[.,]?\d*E\+\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Mark:
    """What the reader has said of a case or of one structure.

    Attributes:
        mark: "accepted", "rejected", "flagged", or empty beside a note.
        stale: whether the outline has changed since. It is None if there was no time to find out.
    """

    mark: str = ""
    note: str = ""
    stale: bool | None = False

    @property
    def in_force(self) -> str:
        """The mark, or "" if it may be of another outline than the present one."""
        return self.mark if self.stale is False else ""


@dataclass(frozen=True)
class Marks:
    """All marks of a run.

    Attributes:
        of_cases: by case, and then by structure or under "" for the whole case.
        unplaced: the rows of ``review.csv`` whose case or structure cannot be told.
        of_lesions: by case, and then by the lesion's number. They say nothing of its structure or its case.
    """

    run: "Run"
    of_cases: dict[str, dict[str, Mark]]
    unplaced: list[Cells]
    of_lesions: dict[str, dict[int, Mark]] = field(default_factory=dict)

    def on(self, case: str, structure: str = WHOLE_CASE) -> Mark:
        """Return the mark on a structure itself, or on the whole case."""
        return self.of_cases.get(case, {}).get(structure, Mark())

    def on_lesion(self, case: str, number: int) -> Mark:
        """Return the mark on one of a case's lesions."""
        return self.of_lesions.get(case, {}).get(number, Mark())

    def of_label(self, case: str, label: str) -> str:
        """Return the mark that holds for a label such as "1" or "1+2", or "". A doubt outweighs an acceptance.

        It is accepted if its case is, or it is itself, or all parts of a union are.
        """
        in_force = {mark.in_force for mark in self.bearing_on(case, label)}
        for doubt in (REJECTED, FLAGGED):
            if doubt in in_force:
                return doubt
        return ACCEPTED if self.is_accepted(case, label) else ""

    def is_accepted(self, case: str, label: str) -> bool:
        """Whether the reader has accepted the case, the structure or union itself, or all parts of the union."""
        names = {row["label"]: row["structure"] for row in self.run.structure_rows[case]}
        groups = [WHOLE_CASE], [names.get(label, label)], [names.get(part, part) for part in label.split("+")]
        return any(all(self.on(case, name).in_force == ACCEPTED for name in group) for group in groups)

    def bearing_on(self, case: str, label: str) -> list[Mark]:
        """Return the marks on a label such as "1" or "1+2", on its case, and on any union or part that overlaps it."""
        parts = set(label.split("+"))
        return [
            mark
            for structure, mark in self.of_cases.get(case, {}).items()
            if structure == WHOLE_CASE or parts & set(self.run.label_of(case, structure).split("+"))
        ]

    @property
    def notice(self) -> str:
        """A message about the unplaced rows, or "" if there are none."""
        if not self.unplaced:
            return ""
        return (
            f"{self.run.mark_book.path}: {len(self.unplaced)} row(s), such as that of {_named(self.unplaced[0])!r}, "
            "fit no one case and structure of this run. A spreadsheet may have changed their names. Write those as "
            "in cases.csv and structures.csv, or remove the rows."
        )


class MarkBook:
    """A run's ``review.csv``. It is read anew for every step, so that other tabs, viewers and editors lose nothing."""

    def __init__(self, run: "Run") -> None:
        self.run, self.path = run, run.output_dir / "review.csv"
        self._digests: dict[tuple[str, str], dict[str, str]] = {}
        self._last_marked: LesionPieces | None = None

    def change(self, case: str, structure: str, cells: Mapping[str, str]) -> None:
        """Set a "note", or a "mark" with its "outline", or both. A row that says nothing any more is removed."""
        if cells.get("mark", "") not in ("", *MARKS):
            raise InputError(f"{cells['mark']!r} is no mark. Choose among {', '.join(MARKS)}.")
        with naming_write_errors(self.path), FileLock(self.path.with_name(".review.lock"), timeout=_LOCK_SECONDS):
            rows, others = self._rows()
            row = rows.setdefault((case, structure), {"case": case, "structure": structure})
            row |= {**cells, "time": datetime.now(timezone.utc).isoformat(timespec="seconds")}
            row["format_version"] = str(FORMAT_VERSION)
            if not any(text for column, text in row.items() if column in ("mark", "note") or column not in _COLUMNS):
                del rows[case, structure]
            # Not through the writer, which would refuse a table that the reader has added a column to.
            with atomic_path(self.path) as partial:
                partial.write_bytes(csv_text([*rows.values(), *others], _COLUMNS).encode(errors="replace"))

    def change_lesion(self, case: str, number: int, mark: str | None = None, note: str | None = None) -> None:
        """Mark one of a case's lesions, or write a note on it. None leaves either as it is.

        The mark is only a record. The caller takes a rejected lesion out of the corrected label.
        """
        pieces, last = LesionPieces(self.run, case), self._last_marked
        # A reader marks many lesions of one case, whose file is then read once.
        self._last_marked = pieces = last if last and (last.case, last.checksum) == (case, pieces.checksum) else pieces
        seen = f"{pieces.checksum}:{digest_of([pieces.mask(number)])}"
        cells = {} if note is None else {"note": note}
        if mark is not None:
            cells |= {"mark": mark, "outline": seen if mark else ""}
        self.change(case, f"lesion #{number}", cells)

    def read(self, seconds: float = math.inf, only: str | None = None) -> Marks:
        """Return the marks of all cases, or ``only`` of one, and spend at most ``seconds`` on comparing outlines."""
        deadline, (rows, others) = time.monotonic() + seconds, self._rows()
        marks, outlines = dict[str, dict[str, Mark]](), dict[str, OutlineFile]()
        of_lesions: dict[str, dict[int, Mark]] = {}
        pieces: LesionPieces | None = None
        # Case by case, so that one case's lesions are read once.
        for (case, structure), row in sorted(rows.items(), key=lambda item: item[0][0]):
            if only not in (None, case):
                continue
            has_time = time.monotonic() < deadline
            if number := self._lesion_of(structure):
                pieces = pieces if pieces and pieces.case == case else LesionPieces(self.run, case)
                stale = bool(row["mark"]) and self._is_lesion_stale(row, number, pieces, has_time)
                of_lesions.setdefault(case, {})[number] = Mark(row["mark"], row["note"], stale)
            else:
                if case not in outlines:
                    outlines[case] = self.run.outline_of(case)
                stale = bool(row["mark"]) and self._is_stale(row, outlines[case], has_time)
                marks.setdefault(case, {})[structure] = Mark(row["mark"], row["note"], stale)
        unplaced = [row for row in others if _plain(row["case"]) not in self._earlier_cases]
        return Marks(self.run, marks, unplaced, of_lesions)

    def _is_lesion_stale(self, row: Cells, number: int, pieces: LesionPieces, has_time: bool) -> bool | None:
        """Whether a marked lesion has changed or is gone. As for a structure, a doubt without a digest stays."""
        checksum, _, digest = row["outline"].partition(":")
        if checksum and checksum == pieces.checksum:
            return False
        digests = self._digests.setdefault((pieces.case, pieces.checksum), {})
        if row["structure"] not in digests:
            if not has_time:
                return None
            try:
                digests[row["structure"]] = digest_of([pieces.mask(number)])
            except InputError:
                return True
        return digests[row["structure"]] != digest if digest else row["mark"] == ACCEPTED

    def _is_stale(self, row: Cells, outline: OutlineFile, has_time: bool) -> bool | None:
        """Whether the marked voxels have changed. Where nothing can tell, an acceptance lapses and a doubt stays."""
        checksum, _, digest = row["outline"].partition(":")
        if checksum and checksum == outline.checksum:
            return False
        key = outline.case, outline.checksum
        if digest and key not in self._digests:
            if not has_time:
                return None
            try:
                self._digests[key] = outline.digests(outline.read())
            except InputError:
                digest = ""
        if not digest or (outline.is_of_probabilities and row["mark"] != ACCEPTED):
            return row["mark"] == ACCEPTED
        return self._digests[key].get(row["structure"]) != digest

    def _rows(self) -> tuple[dict[tuple[str, str], Cells], list[Cells]]:
        """Return the rows of this run by case and structure, with those names restored, and all other rows."""
        rows, others = dict[tuple[str, str], Cells](), list[Cells]()
        for row in read_csv(self.path, _FIX, _COLUMNS) if self.path.exists() else ():
            row |= {"mark": row["mark"].strip().lower(), "note": row["note"].strip(), "outline": row["outline"].strip()}
            if _plain(row["format_version"]) not in ("", FORMAT_VERSION):
                raise InputError(f"{self.path}: has format {row['format_version']}. Upgrade monai_uq.")
            if row["mark"] not in ("", *MARKS):
                raise InputError(
                    f"{self.path}: marks {_named(row)} as {row['mark']!r}. Write one of {', '.join(MARKS)}."
                )
            case, structure = self._case_of(row), self._structure_of(row)
            if case is None or structure is None:
                others.append(row)
                continue
            row |= {"case": case, "structure": structure}
            if rows.setdefault((case, structure), row) is not row:
                raise InputError(f"{self.path}: has two rows for {_named(row)}. Remove one.")
        return rows, others

    def _case_of(self, row: Cells) -> str | None:
        """Return the case that a row means. Its outline's checksum decides where a changed name leaves that open."""
        name, checksum = row["case"], row["outline"].partition(":")[0]
        alike = self._cases.get(_plain(name), [])
        if len(alike) == 1 and (alike == [name] or name not in self._folders):
            return alike[0]
        if name not in alike and name in self._folders:
            return None
        possible = alike or (list(self.run.case_rows) if _DATE_OR_ROUNDED.fullmatch(name.strip()) else [])
        seen = [case for case in possible if checksum and self._checksums[case] == checksum]
        if len(seen) == 1:
            return seen[0]
        return name if name in alike else None

    def _structure_of(self, row: Cells) -> str | None:
        name = row["structure"]
        alike = self._structures.get(_plain(name), []) if name.strip() else [WHOLE_CASE]
        if not alike and (number := self._lesion_of(name)):
            return f"lesion #{number}"
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def _lesion_of(self, name: str) -> int | None:
        """Return the number of the lesion that stands in the place of a structure's name, if one does."""
        found = "#" in name and _plain(name) not in self._structures and _LESION.fullmatch(str(_plain(name)))
        return int(found[1]) if found else None

    @cached_property
    def _folders(self) -> set[str]:
        return {path.name for path in self.run.output_dir.iterdir() if path.is_dir()}

    @cached_property
    def _earlier_cases(self) -> dict[str | float, list[str]]:
        """The cases that were taken off the list, and whose files are left over. Their marks wait for their return."""
        return _by_plain_form(self._folders - set(self.run.case_rows))

    @cached_property
    def _checksums(self) -> dict[str, str]:
        return {case: self.run.outline_of(case).checksum for case in self.run.case_rows}

    @cached_property
    def _cases(self) -> dict[str | float, list[str]]:
        return _by_plain_form(self.run.case_rows)

    @cached_property
    def _structures(self) -> dict[str | float, list[str]]:
        """A structure that was marked as "label 1" may have been given a name since."""
        names = {row["label"]: row["structure"] for row in self.run.cells("structures")}
        unnamed: dict[str | float, list[str]] = {f"label {label}": [name] for label, name in names.items()}
        return unnamed | _by_plain_form({row["structure"] for row in self.run.cells("structures")})


def _plain(name: str) -> str | float:
    """Return what is left of a name whatever a spreadsheet does to it: "001" is 1, and "True " is "true"."""
    text = " ".join(unicodedata.normalize("NFC", name).casefold().split())
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text


def _by_plain_form(names: Iterable[str]) -> dict[str | float, list[str]]:
    alike: dict[str | float, list[str]] = {}
    for name in names:
        alike.setdefault(_plain(name), []).append(name)
    return alike


def _named(row: Cells) -> str:
    return f"{row['case']} {row['structure']}".strip()

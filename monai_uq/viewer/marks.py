"""The reader's marks, in ``review.csv``."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path, naming_write_errors
from monai_uq.io.tables import csv_text, read_csv
from monai_uq.viewer.outline import OutlineFile
from monai_uq.viewer.run import Cells, ReviewedRun

FORMAT_VERSION = 1
MARKS = ("accepted", "rejected", "flagged")
_COLUMNS = ("case", "structure", "mark", "note", "time", "outline", "format_version")
_LOCK_SECONDS = 10
_FIX = "Mend it, or move it away."

# By case, and then by structure or under "" for the whole case: its "mark", its "note", and whether it is "stale".
MarksByCase = dict[str, dict[str, dict[str, Any]]]


class MarkBook:
    """The file is read anew for every step, so that other tabs, viewers and editors lose nothing."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "review.csv"
        self._digests: dict[tuple[str, str], dict[str, str]] = {}

    def change(self, case: str, structure: str, cells: Mapping[str, str]) -> None:
        """Set a "note", or a "mark" with its "outline", or both. A row that says nothing any more is removed."""
        if cells.get("mark", "") not in ("", *MARKS):
            raise InputError(f"{cells['mark']!r} is no mark. Choose among {', '.join(MARKS)}.")
        with naming_write_errors(self.path), FileLock(self.path.with_name(".review.lock"), timeout=_LOCK_SECONDS):
            rows = self._read()
            row = rows.setdefault((case, structure), {"case": case, "structure": structure})
            row |= {**cells, "time": datetime.now(UTC).isoformat(timespec="seconds")}
            row["format_version"] = str(FORMAT_VERSION)
            if not any(text for column, text in row.items() if column in ("mark", "note") or column not in _COLUMNS):
                del rows[case, structure]
            # Not through the writer, which would refuse a table that the reader has added a column to.
            with atomic_path(self.path) as partial:
                partial.write_bytes(csv_text(list(rows.values()), _COLUMNS).encode(errors="replace"))

    def marks(self, run: ReviewedRun, seconds: float = float("inf"), only: str | None = None) -> MarksByCase:
        """Of the run's cases, or ``only`` of one. "stale" is None where ``seconds`` did not suffice to find out."""
        deadline, marks, outlines = time.monotonic() + seconds, MarksByCase(), dict[str, OutlineFile]()
        for (case, structure), row in self._read().items():
            if case in run.cases and only in (None, case):
                if case not in outlines:
                    outlines[case] = OutlineFile(run, case)
                stale = bool(row["mark"]) and self._is_stale(row, outlines[case], time.monotonic() < deadline)
                marks.setdefault(case, {})[structure] = {"mark": row["mark"], "note": row["note"], "stale": stale}
        return marks

    def _is_stale(self, row: Cells, outline: OutlineFile, has_time: bool) -> bool | None:
        """A file that has changed may still hold the same voxels of this structure."""
        checksum, _, digest = row["outline"].partition(":")
        if checksum and checksum == outline.checksum:
            return False
        key = outline.case, outline.checksum
        if key not in self._digests:
            if not has_time:
                return None
            try:
                self._digests[key] = outline.digests(outline.read())
            except InputError:
                return True
        return self._digests[key].get(row["structure"]) != digest

    def _read(self) -> dict[tuple[str, str], Cells]:
        rows: dict[tuple[str, str], Cells] = {}
        for row in read_csv(self.path, _FIX) if self.path.exists() else ():
            missing = [column for column in _COLUMNS if column not in row]
            if missing:
                raise InputError(f"{self.path}: has no column {missing[0]!r}. {_FIX}")
            row["mark"], named = row["mark"].strip().lower(), f"{row['case']} {row['structure']}".strip()
            if row["format_version"].strip() not in ("", str(FORMAT_VERSION)):
                raise InputError(f"{self.path}: has format {row['format_version']}. Upgrade monai_uq.")
            if row["mark"] not in ("", *MARKS):
                raise InputError(f"{self.path}: marks {named} as {row['mark']!r}. Write one of {', '.join(MARKS)}.")
            if rows.setdefault((row["case"], row["structure"]), row) is not row:
                raise InputError(f"{self.path}: has two rows for {named}. Remove one.")
        return rows

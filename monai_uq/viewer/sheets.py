"""Tables as text that a spreadsheet cannot run, and back."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from monai_uq.base.errors import InputError

Cells = dict[str, str]

# Where a spreadsheet may begin a cell, whichever sign it splits at.
_CELL_START = r"(^|[;\t\r\n])"
# With any apostrophes before it, so that the text comes back as it was.
_FORMULA = r"'*[\s\"]*[=+\-@]"
_NUMBER = re.compile(r"-\d+(\.\d+)?(e[-+]\d+)?")


def sheet_text(rows: Iterable[Mapping[str, str]], columns: Sequence[str]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_defused, columns))
    writer.writerows([_defused(row.get(column, "")) for column in columns] for row in rows)
    return text.getvalue()


def read_sheet(path: Path, required: Sequence[str]) -> list[Cells]:
    """The rows of a table of ours, also after a spreadsheet has saved it with semicolons or tabs."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
        columns = next(lines, [])
        rows = [cells + [""] * (len(columns) - len(cells)) for cells in lines if any(cells)]
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f'{path}: cannot be read as a table ({error}). Save it as "CSV UTF-8".') from error
    missing = [column for column in required if column not in columns]
    if missing:
        raise InputError(f"{path}: has no column {missing[0]!r} in its first line. Restore it, or move the file away.")
    if any(len(cells) > len(columns) and any(cells[len(columns) :]) for cells in rows):
        raise InputError(f"{path}: has a row with more cells than headings. Give each column a heading.")
    if "'" in text:
        rows = [[_restored(cell) if "'" in cell else cell for cell in cells] for cells in rows]
    return [dict(zip(columns, cells, strict=False)) for cells in rows]


def _defused(text: str) -> str:
    return text if _NUMBER.fullmatch(text) else re.sub(rf"{_CELL_START}(?={_FORMULA})", r"\1'", text)


def _restored(text: str) -> str:
    return re.sub(rf"{_CELL_START}'(?={_FORMULA})", r"\1", text)

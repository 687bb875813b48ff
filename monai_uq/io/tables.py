"""Writing tables and summaries, and reading our tables back."""

import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import charset_normalizer

from monai_uq.base.errors import InputError
from monai_uq.io.writer import new_file

# A table's row as text, by its headings.
Cells = dict[str, str]
# A table's row as it is written, by its headings. A figure that is not given is NaN.
Row = dict[str, str | bool | int | float]

# Some spreadsheets also begin a cell at a semicolon or a tab. An apostrophe that was there is doubled, to come back.
_CELL_START, _FORMULA = r"(^|[;\t\r\n])", r"""(?='*[\s"]*[=+\-@])"""
_TO_GUARD, _GUARDED = re.compile(_CELL_START + _FORMULA), re.compile(f"{_CELL_START}'{_FORMULA}")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?")


def csv_text(rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> str:
    """Return a table of ``columns`` and then all other keys. NaN is an empty cell, and no text runs as a formula."""
    columns = list(dict.fromkeys([*columns, *(column for row in rows for column in row)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, map(row.get, columns)) for row in rows)
    return text.getvalue()


def write_csv(rows: Sequence[Mapping[str, object]], path: Path, columns: Sequence[str] = ()) -> None:
    with new_file(path) as partial:
        partial.write_text(csv_text(rows, columns), encoding="utf-8", errors="backslashreplace", newline="")


def with_own_columns(
    rows: Sequence[Mapping[str, object]], of_cases: Mapping[str, Mapping[str, str]]
) -> list[dict[str, object]]:
    """Return each row with the user's columns of its "case" at the end. One headed like ours gets ``list_``."""
    ours = dict.fromkeys(column for row in rows for column in row)
    own = {
        case: {f"list_{title}" if title in ours or title == "error" else title: text for title, text in cells.items()}
        for case, cells in of_cases.items()
    }
    return [{**ours, **row, **own.get(str(row["case"]), {})} for row in rows]


def read_saved_text(path: Path) -> str:
    """Return the text of a file in any encoding that an editor or a spreadsheet saves. Other bytes give no text."""
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100).best()
    return str(text or "")


def read_csv(path: Path, fix: str = "Restore it, or run again.", columns: Sequence[str] = ("case",)) -> list[Cells]:
    """Return the rows of a table that :func:`write_csv` wrote, and that a spreadsheet may have saved since.

    Args:
        fix: the advice that ends an error's message.
        columns: those that it must have, "case" first. Their headings may have other capitals, or spaces.
    """
    try:
        lines = io.StringIO(read_saved_text(path), newline="")
        first_line = lines.readline()
        delimiter = max(",;\t", key=first_line.count)
        # Excel's line "sep=;" names the delimiter, and is no row.
        if not first_line.startswith("sep="):
            lines.seek(0)
        headings, *rows = [*csv.reader(lines, delimiter=delimiter, strict=True)] or [[]]
    except (OSError, csv.Error) as error:
        raise InputError(f"{path}: cannot be read as a table ({error}). {fix}") from error
    headings = [_text(heading).strip() for heading in headings]
    for column in set(columns) - set(headings):
        headings = [column if heading.lower().replace(" ", "_") == column else heading for heading in headings]
    if headings.count("case") != 1:
        raise InputError(f'{path}: its first line is not the headings that monai_uq wrote, such as "case". {fix}')
    for column in columns:
        if column not in headings:
            raise InputError(f"{path}: has no column {column!r}. {fix}")
    filled = {line: row for line, row in enumerate(rows, start=2) if any(map(str.strip, row))}
    for line, row in filled.items():
        if len(row) < len(headings) or any(row[len(headings) :]):
            raise InputError(f"{path}: line {line} has {len(row)} cells under {len(headings)} headings. {fix}")
    is_guarded = "'" in lines.getvalue()
    return [dict(zip(headings, map(_text, row) if is_guarded else row, strict=False)) for row in filled.values()]


def write_json(content: object, path: Path, indent: int | None = 1) -> None:
    """Write strict JSON, with null for NaN."""
    strict = json.loads(json.dumps(content), parse_constant=lambda _: None)
    with new_file(path) as partial:
        partial.write_text(json.dumps(strict, indent=indent) + "\n", encoding="utf-8")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    return _guarded(value) if isinstance(value, str) else value


@lru_cache(maxsize=10_000)
def _guarded(text: str) -> str:
    """Return text that no spreadsheet runs as a formula. Most cells of a column repeat, so it is kept."""
    return text if _NEGATIVE_NUMBER.fullmatch(text) else _TO_GUARD.sub(r"\1'", text)


def _text(cell: str) -> str:
    return _GUARDED.sub(r"\1", cell) if "'" in cell else cell

"""Writing tables and summaries."""

import csv
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_uq.io.writer import new_file

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(rows: Sequence[Mapping[str, Any]], path: Path, columns: Sequence[str] = ()) -> None:
    """Write ``columns``, then all other keys. NaN is an empty cell, and no text can run as a spreadsheet formula."""
    columns = list(dict.fromkeys([*columns, *(column for row in rows for column in row)]))
    with (
        new_file(path) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({column: _cell(value) for column, value in row.items()} for row in rows)


def write_json(content: Any, path: Path, indent: int | None = 1) -> None:
    """Write strict JSON, with null for NaN."""
    strict = json.loads(json.dumps(content), parse_constant=lambda _: None)
    with new_file(path) as partial:
        partial.write_text(json.dumps(strict, indent=indent) + "\n", encoding="utf-8")


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

"""A run's tables as DataFrames, also after a spreadsheet has saved them."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from monai_uq.base.errors import InputError
from monai_uq.io.tables import Cells
from monai_uq.runs.columns import AMBIGUOUS_NUMBER, RESTORE

_TEXT_COLUMNS = (
    *("case", "label", "structure", "patient", "kind", "decision", "reason", "error"),
    *("findings", "unfamiliar_in", "review_mark"),
)
# An empty cell of these is neither true nor false.
_MAY_BE_UNKNOWN = ("is_true", "kept")


def typed_frame(rows: Sequence[Cells], columns: Sequence[str], list_columns: Collection[str]) -> pd.DataFrame:
    """Return the rows with figures as numbers, and True or False as such. A column with any other cell stays text.

    Args:
        columns: those of a table without rows.
        list_columns: the user's own, which stay text.
    """
    if not rows:
        return pd.DataFrame(columns=list(columns), dtype=object)
    texts, kept = pd.DataFrame(rows, dtype=object).fillna(""), {*_TEXT_COLUMNS, *list_columns}
    return pd.DataFrame(
        {name: cells if name in kept or name.startswith("list_") else _typed(cells) for name, cells in texts.items()}
    )


def numbers_in(table: pd.DataFrame, column: str, path: Path) -> pd.Series:
    """Return a column of a typed frame that must hold figures. All are NaN if there is no such column."""
    if column not in table:
        return pd.Series(np.nan, table.index)
    cells = table[column]
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    unread = cells[numbers.isna() & (cells != "")]
    if not unread.empty:
        raise InputError(f"{path}: {unread.iloc[0]!r} under {column} is no plain number. {RESTORE}")
    return numbers


def _typed(cells: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(cells, errors="coerce")
    unread = cells[numbers.isna() & (cells != "")]
    if unread.empty:
        return numbers
    if {text.casefold() for text in cells.unique()} <= {"true", "false", ""}:
        is_true = cells.str.casefold() == "true"
        return is_true.astype("boolean").mask(cells == "") if cells.name in _MAY_BE_UNKNOWN else is_true
    if unread.str.fullmatch(AMBIGUOUS_NUMBER).all() or cells.str.contains(".", regex=False).any():
        return cells
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
    return cells if (numbers.isna() & (cells != "")).any() else numbers

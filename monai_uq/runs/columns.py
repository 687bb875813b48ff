"""The columns that hold a run's sizes and scores, and the figures in single cells."""

import math
import re

from monai_uq.base.errors import InputError
from monai_uq.base.grid import UNITS
from monai_uq.io.tables import Cells

# A size in ``cases.csv``, such as "volume_ml_1+2". Its groups are the size's name and the label.
SIZE_COLUMN = re.compile(rf"({'|'.join(UNITS)})_(\d+(?:\+\d+)*)")
# With a comma for the decimal point or between the thousands, this is either.
AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2},\d{3}")
# A temperature changes these scores. A run that has one also gives each without it, as "untempered_NAME".
TEMPERED_SCORES = ("error_auroc", "brier", "nll", "ece", "filtered_dice_score")
RESTORE = "Restore the table, or run again."


def number_in(row: Cells, column: str) -> float | None:
    """Return the figure in a cell, or None if that is empty or missing. It may have a decimal comma."""
    text = row.get(column)
    if not text:
        return None
    has_decimal_comma = "," in text and not AMBIGUOUS_NUMBER.fullmatch(text)
    try:
        value = float(text.replace(",", ".") if has_decimal_comma else text)
    except ValueError as error:
        raise InputError(
            f"The {column} of {row['case']} reads {text!r}, so a spreadsheet has changed the run's tables. Move them "
            "away, and predict again."
        ) from error
    return value if math.isfinite(value) else None


def decision_in(row: Cells) -> str:
    """Return "accept", "review" or "failed" for a row of ``cases.csv``. Version 0.1.0 accepted nothing."""
    return "failed" if row.get("error") else row.get("decision") or "review"


def size_name_in(row: Cells) -> str | None:
    """Return the column that holds the size in a row of ``structures.csv``, such as "volume_ml"."""
    return next((name for name in UNITS if row.get(name)), None)

"""The cells of an Excel workbook, as the text that it would save in a CSV file."""

import datetime
import re
import warnings
from pathlib import Path

from monai_uq.base.errors import InputError

WORKBOOK_ENDINGS = (".xlsx", ".xlsm")


def read_sheets(path: Path) -> dict[str, dict[int, list[str]]]:
    """Return by the name of each visible sheet its rows that are not empty, by their numbers."""
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings():
            # It warns of the styles and drop-down lists that it passes over.
            warnings.simplefilter("ignore")
            book, formulas = (load_workbook(path, data_only=has_values) for has_values in (True, False))
    except Exception as error:  # Each kind of damage has an error of its own.
        raise InputError(
            f"{path}: cannot be read as a workbook ({error}). Save it again without a password, or as CSV."
        ) from error
    sheets: dict[str, dict[int, list[str]]] = {}
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        rows = sheets[sheet.title] = {}
        for number, row in enumerate(sheet.iter_rows(), start=1):
            for cell in row:
                # A formula that has given an empty text is stored with the type of a text.
                if cell.value is None and cell.data_type == "n" and formulas[sheet.title][cell.coordinate].value:
                    raise InputError(
                        f"{path}: the formula in {cell.coordinate} has never been calculated. Open the workbook in a "
                        "spreadsheet, and save it."
                    )
            if any(texts := [_as_shown(cell.value, cell.number_format) for cell in row]):
                rows[number] = texts
    return sheets


def _as_shown(value: object, number_format: str) -> str:
    """Return a cell as text. Patient 7 in the format 000 is "007", and a date is written as in 2024-03-01."""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        return str(int(value)).zfill(len(number_format) if re.fullmatch("0+", number_format) else 0)
    return "" if value is None else str(value).strip()

"""A column of dates, in the spellings that lists have."""

import re
from datetime import datetime, timedelta
from typing import Literal

import pandas as pd
from dateutil import parser

from monai_uq.base.errors import InputError

DateOrder = Literal["dmy", "mdy"]

_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
# The first two numbers are the day and the month, in either order.
_SLASHED = re.compile(r"(?<![\d:./-])(\d{1,2})(?:/(\d{1,2})/\d{2}|[-/ ](\d{1,2})[-/ ]\d{4})(?!\d)")
_SHORT_WITH_HYPHENS = re.compile(r"\d{1,2}-\d{1,2}-\d{2}(?!\d)|\d{1,4}$|\d{6,7}$")


def parse_dates(cells: pd.Series, source: str, order: DateOrder | None = None) -> pd.Series:
    """Return the dates, or NaT for an empty cell. 01/02/2024 takes the ``order``, or that of the other dates."""
    if order not in (None, "dmy", "mdy"):
        raise InputError(f"date_order is {order!r}, but must be dmy or mdy.")
    texts = [text for text in cells.unique() if text]
    day_first = _is_day_first(texts, source, order)
    dates = {text: _parse(text, source, day_first) for text in texts}
    return pd.to_datetime(pd.Series([dates.get(text) for text in cells], cells.index))


def _is_day_first(texts: list[str], source: str, order: DateOrder | None) -> bool:
    shown: dict[str, str] = {}
    for text in texts:
        found = _SLASHED.search(text)
        if found:
            first, second = int(found[1]), int(found[2] or found[3])
            if first != second:
                shown.setdefault("dmy" if first > 12 else "mdy" if second > 12 else "either", text)
    fix = "Write the dates as 2024-01-31"
    if "dmy" in shown and "mdy" in shown:
        raise InputError(f"{source}: has the day first in {shown['dmy']}, and the month in {shown['mdy']}. {fix}.")
    other = "mdy" if order == "dmy" else "dmy"
    if order and other in shown:
        raise InputError(f"{source}: {shown[other]} is not in the order {order}. {fix}, or leave out --date_order.")
    if not order and list(shown) == ["either"]:
        raise InputError(
            f"{source}: {shown['either']} may have the day or the month first. {fix}, or pass --date_order dmy or mdy."
        )
    return order == "dmy" or "dmy" in shown


def _parse(text: str, source: str, day_first: bool) -> datetime:
    if re.fullmatch(r"[2-6]\d{4}(\.\d+)?", text):
        return _SPREADSHEET_EPOCH + timedelta(days=float(text))
    # With dots the day comes first, and after a year the month does.
    day_first = day_first if _SLASHED.search(text) else not re.search(r"\d{4}[-/. ]\d\d?[-/. ]\d|\d{8}", text)
    try:
        date, with_other_default = (
            parser.parse(text, dayfirst=day_first, ignoretz=True, default=datetime(year, month, 1))
            for year, month in ((2000, 1), (2004, 3))
        )
        # The parser swaps day and month rather than fail.
        swapped = re.match(r"(?:\d{4}[-/.]|\d{1,2}\.)(1[3-9]|[23]\d)[-/.]", text)
        if date == with_other_default and 1900 < date.year < 2200 and not (swapped or _SHORT_WITH_HYPHENS.match(text)):
            return date
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{source}: {text!r} is no date with a clear year and month. Write it as 2024-01-31.")

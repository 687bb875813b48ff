"""The order in which cases are reviewed."""

import math
from collections.abc import Mapping

ACCEPT, REVIEW = "accept", "review"


def review_order(row: Mapping[str, object], is_new_site: bool = False) -> tuple[bool, bool, float]:
    """Sort rows of ``cases.csv``: cases for which no promise holds, then the others to review, each worst first.

    At a new site the few scans that pass for familiar are no better than the rest, and are ranked among them.
    """
    quality = _first_figure(row, ("expected_dice", "confidence"), default=0.0)
    return row.get("decision") == ACCEPT, bool(row.get("calibrated")) and not is_new_site, quality


def structure_order(row: Mapping[str, object]) -> tuple[bool, float]:
    """Sort rows of ``structures.csv``: the accepted ones last, and else by the true Dice if it is known."""
    return row.get("decision") == ACCEPT, _first_figure(row, ("dice", "expected_dice", "confidence"), default=1.0)


def _first_figure(row: Mapping[str, object], columns: tuple[str, ...], default: float) -> float:
    figures = map(row.get, columns)
    return next((figure for figure in figures if isinstance(figure, int | float) and math.isfinite(figure)), default)

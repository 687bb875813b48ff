"""The order in which cases are reviewed."""

import math
from collections.abc import Mapping
from typing import Any

ACCEPT, REVIEW = "accept", "review"


def review_order(row: Mapping[str, Any]) -> tuple[bool, bool, float]:
    """Sorts rows of ``cases.csv``: cases for which no promise holds, then the others to review, each worst first."""
    figures = [row.get(name) for name in ("expected_dice", "confidence")]
    quality = next((figure for figure in figures if figure is not None and math.isfinite(figure)), 0.0)
    return row.get("decision") == ACCEPT, bool(row.get("calibrated")), quality


def structure_order(row: Mapping[str, Any]) -> float:
    """Sorts rows of ``structures.csv``, by the true Dice if it is known. One of which nothing is known comes last."""
    figures = [row.get(name) for name in ("dice", "expected_dice", "confidence")]
    return next((figure for figure in figures if figure is not None and math.isfinite(figure)), 1.0)

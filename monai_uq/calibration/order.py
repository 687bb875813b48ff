"""The order in which cases are reviewed."""

import math
from collections.abc import Mapping

from monai_uq.base.findings import has_fault

ACCEPT, REVIEW = "accept", "review"
# From this suspicion on, a mask deserves a look. An ordinary one has about 1.
SUSPECT_FROM = 2


def review_order(row: Mapping[str, object], is_new_site: bool = False) -> tuple[float, ...]:
    """Sort rows of ``cases.csv``: cases for which no promise holds, then the others to review, each worst first.

    At a new site the few scans that pass for familiar are no better than the rest, and are ranked among them.
    An audit's cases go by their suspicion. Hard masks have no figure to go by, and those with findings come first.
    So do those with a fault among the accepted.
    """
    has_promises = bool(row.get("calibrated")) and not is_new_site
    quality = _first_figure(row, ("expected_dice", "confidence"), default=0.0)
    is_accepted = row.get("decision") == ACCEPT
    may_be_skipped = is_accepted and not has_fault(row)
    return -_suspicion(row), is_accepted, may_be_skipped, has_promises, quality, *_findings_first(row)


def structure_order(row: Mapping[str, object]) -> tuple[float, ...]:
    """Sort rows of ``structures.csv``: the most suspect and the faulty first, the accepted last, and else by Dice."""
    is_sound, has_no_finding = _findings_first(row)
    quality = _first_figure(row, ("dice", "expected_dice", "confidence"), default=1.0)
    return -_suspicion(row), is_sound, row.get("decision") == ACCEPT, quality, has_no_finding


def _suspicion(row: Mapping[str, object]) -> float:
    return _first_figure(row, ("suspicion",), default=0.0)


def _findings_first(row: Mapping[str, object]) -> tuple[bool, bool]:
    return not has_fault(row), not row.get("findings")


def _first_figure(row: Mapping[str, object], columns: tuple[str, ...], default: float) -> float:
    figures = map(row.get, columns)
    return next((figure for figure in figures if isinstance(figure, int | float) and math.isfinite(figure)), default)

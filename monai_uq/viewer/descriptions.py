"""What the page shows of the rows of a run's tables, as plain values for JSON."""

from monai_uq.base.colours import colour_of
from monai_uq.calibration.order import review_order, structure_order
from monai_uq.io.tables import Cells
from monai_uq.runs.columns import UNITS, decision_in, number_in

_FIGURES = ("expected_dice", "expected_dice_low", "confidence")


def rank_of_case(row: Cells, is_new_site: bool) -> tuple[bool, bool, float]:
    """Return the key that sorts the cases to review first."""
    figures = {name: number_in(row, name) for name in ("expected_dice", "confidence")}
    return review_order(figures | {"decision": row.get("decision"), "calibrated": _is_calibrated(row)}, is_new_site)


def rank_of_structure(row: Cells) -> tuple[bool, float]:
    """Return the key that sorts the worst structures first."""
    figures = {name: number_in(row, name) for name in ("expected_dice", "confidence", "dice")}
    return structure_order(figures | {"decision": row.get("decision")})


def describe_case(row: Cells) -> dict[str, object]:
    """Return the verdict and the figures in a row of ``cases.csv``."""
    return {
        **{name: number_in(row, name) for name in (*_FIGURES, "familiarity", "interval_level")},
        "case": row["case"],
        "decision": decision_in(row),
        "reason": row.get("error") or row.get("reason", ""),
        "ejection_fraction": _estimate(row, "ejection_fraction_percent", "%", "ejection_fraction_calibrated"),
    }


def describe_structure(row: Cells) -> dict[str, object]:
    """Return the name, the colour and the figures in a row of ``structures.csv``, and any verdict of its own."""
    sizes = (_estimate(row, name, unit) for name, unit in UNITS.items())
    return {
        **{name: number_in(row, name) for name in (*_FIGURES, "dice")},
        **({"decision": row["decision"], "reason": row.get("reason", "")} if row.get("decision") else {}),
        "structure": row["structure"],
        "colour": colour_of(int(row["label"])) if row["label"].isdigit() else None,
        "size": next(filter(None, sizes), None),
    }


def _is_calibrated(row: Cells, column: str = "calibrated") -> bool:
    return row.get(column, "").lower() == "true"


def _estimate(row: Cells, column: str, unit: str, calibrated: str = "calibrated") -> dict[str, object] | None:
    value, low, high, spread = (number_in(row, f"{column}{end}") for end in ("", "_low", "_high", "_spread"))
    if value is None:
        return None
    figures = {"value": value, "low": low, "high": high, "spread": spread}
    return {**figures, "unit": unit, "calibrated": _is_calibrated(row, calibrated)}

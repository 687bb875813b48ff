"""What the page shows of the rows of a run's tables, as plain values for JSON."""

from monai_uq.base.colours import colour_of
from monai_uq.base.findings import is_cut_off
from monai_uq.calibration.lesion_order import lesion_order
from monai_uq.calibration.order import review_order, structure_order
from monai_uq.io.tables import Cells
from monai_uq.runs.columns import UNITS, decision_in, number_in

_FIGURES = ("expected_dice", "expected_dice_low", "confidence", "suspicion")


def rank_of_case(row: Cells, is_new_site: bool) -> tuple[float, ...]:
    """Return the key that sorts the cases to review first."""
    return review_order(row | _numbers(row, *_FIGURES) | {"calibrated": _is_calibrated(row)}, is_new_site)


def rank_of_structure(row: Cells) -> tuple[float, ...]:
    """Return the key that sorts the worst structures first."""
    return structure_order(row | _numbers(row, *_FIGURES, "dice"))


def rank_of_lesion(row: Cells) -> tuple[float, ...]:
    """Return the key that sorts the most doubtful lesions and candidates first."""
    return lesion_order(_numbers(row, "p_true", "mean_probability", "voxels") | {"found": not is_candidate(row)})


def is_candidate(row: Cells) -> bool:
    """Return whether a row of ``lesions.csv`` is of a piece that the model's outline does not hold."""
    return row.get("found", "").casefold() == "false"


def describe_case(row: Cells) -> dict[str, object]:
    """Return the verdict and the figures in a row of ``cases.csv``."""
    return {
        **_numbers(row, *_FIGURES, "familiarity", "interval_level"),
        "case": row["case"],
        "decision": decision_in(row),
        "reason": row.get("error") or row.get("reason", ""),
        "findings": row.get("findings") or None,
        "ejection_fraction": _estimate(row, "ejection_fraction_percent", "%", "ejection_fraction_calibrated"),
    }


def describe_structure(row: Cells) -> dict[str, object]:
    """Return the name, the colour and the figures in a row of ``structures.csv``, and any verdict of its own."""
    return {
        **_numbers(row, *_FIGURES, "dice", "agreement", "p_missed"),
        **({"decision": row["decision"], "reason": row.get("reason", "")} if row.get("decision") else {}),
        "structure": row["structure"],
        "colour": _colour(row),
        "size": _size(row),
        "findings": row.get("findings") or None,
        "lesion_count": _estimate(row, "lesion_count", ""),
    }


def describe_lesion(row: Cells, structure: str) -> dict[str, object]:
    """Return the number, the size and the figures in a row of ``lesions.csv``, whose structure has this name."""
    return {
        **_numbers(row, "p_true", "mean_probability"),
        "lesion": int(row["lesion"]),
        "structure": structure,
        "colour": _colour(row),
        "size": _size(row) or _estimate(row, "voxels", "pixels"),
        "is_candidate": is_candidate(row),
        "is_dropped": not is_candidate(row) and row.get("kept", "").casefold() == "false",
        "is_true": {"true": True, "false": False}.get(row.get("is_true", "").casefold()),
    }


def _numbers(row: Cells, *columns: str) -> dict[str, float | None]:
    return {column: number_in(row, column) for column in columns}


def _colour(row: Cells) -> str | None:
    return colour_of(int(row["label"])) if row["label"].isdigit() else None


def _size(row: Cells) -> dict[str, object] | None:
    size = next(filter(None, (_estimate(row, name, unit) for name, unit in UNITS.items())), None)
    # An audit's spread is that of its second opinion, and says little of the mask.
    hidden = {"spread": None} if "suspicion" in row else {}
    return size and size | hidden | {"is_cut_off": is_cut_off(row)}


def _is_calibrated(row: Cells, column: str = "calibrated") -> bool:
    return row.get(column, "").lower() == "true"


def _estimate(row: Cells, column: str, unit: str, calibrated: str = "calibrated") -> dict[str, object] | None:
    value, low, high, spread = (number_in(row, f"{column}{end}") for end in ("", "_low", "_high", "_spread"))
    if value is None:
        return None
    figures = {"value": value, "low": low, "high": high, "spread": spread}
    return {**figures, "unit": unit, "calibrated": _is_calibrated(row, calibrated)}

"""A finished run, as its tables describe it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_uq.base.colours import colour_of
from monai_uq.base.errors import InputError
from monai_uq.calibration.order import review_order, structure_order
from monai_uq.io.formats import is_nifti
from monai_uq.io.tables import read_csv
from monai_uq.report.encoding import UNITS
from monai_uq.report.inputs import read_inputs

# A table's row.
Cells = dict[str, str]

_FIGURES = ("expected_dice", "expected_dice_low", "confidence")


def stamp_of(*paths: Path) -> list[tuple[int, int]]:
    """It changes when one of these files is written, made or removed."""
    statuses = [path.stat() for path in paths if path.exists()]
    return [(status.st_mtime_ns, status.st_size) for status in statuses]


def number_in(row: Mapping[str, str], column: str) -> float | None:
    """None for a cell that is empty or missing."""
    text = row.get(column)
    if not text:
        return None
    try:
        value = float(text)
    except ValueError as error:
        raise InputError(
            f"The {column} of {row['case']} reads {text!r}, so a spreadsheet has changed the run's tables. Move them "
            "away, and predict again."
        ) from error
    return value if math.isfinite(value) else None


def rank_of_case(row: Cells) -> tuple[bool, bool, float]:
    figures = {name: number_in(row, name) for name in ("expected_dice", "confidence")}
    return review_order(figures | {"decision": row.get("decision"), "calibrated": _is_calibrated(row)})


def rank_of_structure(row: Cells) -> float:
    return structure_order({name: number_in(row, name) for name in ("expected_dice", "confidence", "dice")})


class ReviewedRun:
    """Read once. :meth:`is_outdated` tells when the run has been repeated since.

    Args:
        moved_to: a folder to which the scans have moved.

    Attributes:
        cases: the rows of ``cases.csv`` by name, those to review first.
        structures: for each case, its rows of ``structures.csv``.
        inputs: for each case, the files that it was made from.
    """

    def __init__(self, folder: Path, moved_to: Path | None = None) -> None:
        self.folder, self.moved_to = folder, moved_to
        self._tables = cases, structures, scores = [
            folder / f"{name}.csv" for name in ("cases", "structures", "scores")
        ]
        if not cases.is_file():
            raise InputError(
                f"{folder}: {'holds no cases.csv' if folder.is_dir() else 'is no folder'}. Give monai-uq review the "
                "output_dir of a finished prediction or evaluation, at its present place."
            )
        self._stamp = stamp_of(*self._tables)
        self.cases = {row["case"]: row for row in sorted(read_csv(cases), key=rank_of_case)}
        self.inputs = read_inputs(folder)
        self.structures: dict[str, list[Cells]] = {name: [] for name in self.cases}
        rows = read_csv(structures) if structures.is_file() else self._from_columns()
        for row in rows:
            self.structures.get(row["case"], []).append(row)
        # A prediction into the folder of an evaluation leaves its scores behind.
        scored = read_csv(scores) if scores.is_file() else []
        self._dices = {
            row["case"]: number_in(row, "mean_dice") for row in scored if self.inputs.get(row["case"], {}).get("labels")
        }

    @property
    def needs_all_readers(self) -> bool:
        """Whether any input is not NIfTI. The readers of the others are slow to import."""
        files = (file for case in self.inputs.values() for key in ("images", "labels") for file in case.get(key, ()))
        return not all(is_nifti(file["path"]) for file in files)

    def is_outdated(self) -> bool:
        return stamp_of(*self._tables) != self._stamp

    def row_of(self, case: str) -> Cells:
        if case not in self.cases:
            raise InputError(f"{case}: is no case of this run.")
        return self.cases[case]

    def path_of(self, case: str, ending: str) -> Path:
        """Of a case's file such as "seg.nii.gz". Neither a name nor a link leads out of the run."""
        self.row_of(case)
        path = self.folder / case / f"{Path(case).name}_{ending}"
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise InputError(f"{path}: lies outside the run, and is not served. Copy it into {self.folder}.")
        return path

    def names_of(self, case: str) -> dict[int, str]:
        """Of its structures by label value, in the order of a label's channels, and without unions."""
        return {int(row["label"]): row["structure"] for row in self.structures[case] if row["label"].isdigit()}

    def values_of(self, case: str, structure: str) -> list[int]:
        """The label values that make up a structure."""
        for row in self.structures[case]:
            if row["structure"] == structure:
                regions = self.inputs.get(case, {}).get("regions", {})
                return regions.get(row["label"]) or [int(value) for value in re.findall(r"\d+", row["label"])]
        return []

    def describe_case(self, case: str) -> dict[str, Any]:
        row = self.row_of(case)
        described: dict[str, Any] = {
            name: number_in(row, name) for name in (*_FIGURES, "familiarity", "interval_level")
        }
        return described | {
            "case": case,
            "decision": self.decision_of(case),
            "reason": row.get("error") or row.get("reason", ""),
            "dice": self._dices.get(case),
            "ejection_fraction": _estimate(row, "ejection_fraction_percent", "%", "ejection_fraction_calibrated"),
        }

    def describe_structure(self, row: Cells) -> dict[str, Any]:
        described: dict[str, Any] = {name: number_in(row, name) for name in (*_FIGURES, "dice")}
        sizes = (_estimate(row, name, unit) for name, unit in UNITS.items())
        return described | {
            "structure": row["structure"],
            "colour": colour_of(int(row["label"])) if row["label"].isdigit() else None,
            "size": next(filter(None, sizes), None),
        }

    def decision_of(self, case: str) -> str:
        """Version 0.1.0 gave none, and so accepted nothing."""
        return "failed" if self.cases[case].get("error") else self.cases[case].get("decision") or "review"

    def dice_of(self, case: str) -> float | None:
        return self._dices.get(case)

    def _from_columns(self) -> list[Cells]:
        """Version 0.1.0 wrote no ``structures.csv``."""
        rows = []
        for case, row in self.cases.items():
            for column in row:
                name, _, label = column.rpartition("_")
                if name in UNITS and row[column]:
                    own = {f"{name}{end}": row.get(f"{column}{end}", "") for end in ("", "_low", "_high")}
                    own |= {"confidence": row.get(f"confidence_{label}", ""), "calibrated": row.get("calibrated", "")}
                    rows.append({"case": case, "label": label, "structure": f"label {label}", **own})
        return rows


def _is_calibrated(row: Cells, column: str = "calibrated") -> bool:
    return row.get(column, "").lower() == "true"


def _estimate(row: Cells, column: str, unit: str, calibrated: str = "calibrated") -> dict[str, Any] | None:
    value, low, high = (number_in(row, f"{column}{end}") for end in ("", "_low", "_high"))
    if value is None:
        return None
    return {"value": value, "low": low, "high": high, "unit": unit, "calibrated": _is_calibrated(row, calibrated)}

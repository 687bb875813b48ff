"""One case once it is predicted, calibrated and measured."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.data import MetaTensor

from monai_uq.io.map_files import write_map
from monai_uq.prediction.prediction import Prediction

# A table's row, or what a table notes of a case. JSON values.
Row = dict[str, Any]
# How near two outlines must lie to count as equal in the surface Dice: in mm, or in pixels where there is no size.
SURFACE_TOLERANCE = 1.0


class CaseResult(ABC):
    """All that is written of a case comes from here, whoever runs the loop.

    Attributes:
        case: its name, its files and any patient.
        truth: in the form that this kind of result scores, or None.
    """

    case: dict[str, Any]
    prediction: Prediction
    truth: Any
    surface_tolerance = SURFACE_TOLERANCE

    @property
    @abstractmethod
    def row(self) -> Row:
        """Its columns of ``cases.csv``."""

    @property
    @abstractmethod
    def is_calibrated(self) -> bool:
        """Whether any calibration was applied."""

    def map(self, name: str) -> MetaTensor | None:
        """As the prediction's, but calibrated."""
        return self.prediction.map(name)

    def write_maps(self, output_dir: Path, case: str, names: Sequence[str]) -> None:
        """Those of the named maps that it has."""
        for name in names:
            map_ = self.map(name)
            if map_ is not None:
                write_map(map_, output_dir, case, name)

    @abstractmethod
    def review_entry(self) -> Row:
        """What ``write_review`` takes of a case."""

    @abstractmethod
    def score_note(self) -> Row:
        """Its "scores" against the truth, and whatever else a summary needs."""

    @abstractmethod
    def calibration_note(self) -> Row:
        """What a calibration is fitted to, of an uncalibrated result."""


def structure_row(row: Row, value: int, name: str, size_name: str, is_calibrated: bool) -> Row:
    """A structure's row of ``structures.csv``, from its case's ``row``."""
    sizes = {f"{size_name}{end}": row[f"{size_name}_{value}{end}"] for end in ("", "_low", "_high")}
    interval = {"calibrated": is_calibrated, "interval_level": row["interval_level"]}
    return {"label": value, "structure": name, "confidence": row[f"confidence_{value}"]} | sizes | interval

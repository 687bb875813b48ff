"""Scoring predicted surfaces against the truth."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import PathLike

from monai_uq.calibration import ejection
from monai_uq.handlers.ledger import CaseHandler
from monai_uq.handlers.scores import summarize_scores, write_scores
from monai_uq.io.tables import write_csv
from monai_uq.metrics.overlap import mean_of_defined
from monai_uq.metrics.surface_errors import SurfaceErrors, measure_surface, summarize_sizes, summarize_spread
from monai_uq.shapes.calibration import SurfaceCalibration


class SurfaceScores(CaseHandler):
    """Write ``scores.csv`` by case, ``slices.csv`` by contour, and ``summary.json`` with coverage and likelihood.

    It measures each item's "surface", from ``PlaceSurfaced``, against its "masks" and "vertices".
    """

    def __init__(self, output_dir: PathLike) -> None:
        self.output_dir = Path(str(output_dir))

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        return [self.output_dir / name for name in ("scores.csv", "summary.json", "slices.csv")]

    def _note(self, item: dict[str, Any]) -> dict[str, Any]:
        note = note_surface_errors(item)
        scores = note["errors"]["scores"]
        scores["mean_dice"] = mean_of_defined(value for name, value in scores.items() if name.startswith("dice_"))
        scores["confidence"] = item["row"]["confidence"]
        return note | {"calibration": asdict(item["surface"].calibration)}

    def _write(self, entries: dict[str, Any], errors: dict[str, str], evaluator: Any) -> None:
        cases = {case: SurfaceErrors.from_plain(note["errors"]) for case, note in entries.items()}
        summary: dict[str, Any] = summarize_scores([it.scores for it in cases.values()])
        slices = [{"case": case, **row} for case, it in cases.items() for row in it.slices]
        for structure in dict.fromkeys(row["structure"] for row in slices):
            for score in ("filled_dice", "rmse_mm"):
                values = np.array([row[score] for row in slices if row["structure"] == structure])
                mean = summary[f"{structure}_{score}"] = mean_of_defined(values)
                summary[f"{structure}_{score}_std"] = mean_of_defined((values - mean) ** 2) ** 0.5
        if slices:
            write_csv(slices, self.output_dir / "slices.csv")
        calibration = SurfaceCalibration()
        if notes := list(entries.values()):
            calibration = SurfaceCalibration(**notes[0]["calibration"])
            summary |= summarize_spread(list(cases.values()), calibration)
            summary |= summarize_sizes(pool_with_ejection(notes), calibration)
        evaluator.state.metrics.update(summary)
        rows = [{"case": case, **it.scores} for case, it in cases.items()]
        write_scores(rows, errors, {"calibrated": calibration.is_fitted} | summary, self.output_dir)


def note_surface_errors(item: Mapping[str, Any]) -> dict[str, Any]:
    surface = item["surface"]
    errors = measure_surface(surface, item)
    cavity = errors.sizes[f"volume_{surface.label_values[0]}"][0].tolist()
    return {"errors": errors.to_plain(), "phase": [patient_of(item), cavity]}


def patient_of(item: Mapping[str, Any]) -> str | None:
    """Whose stack of contours this is. A mesh has no phases."""
    return item.get("patient") if item["surface"].dims == 2 else None


def pool_with_ejection(notes: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """For each area, volume and any ejection fraction, rows of prediction, standard deviation and truth."""
    sizes = {name: [row for it in notes for row in it["errors"]["sizes"][name]] for name in notes[0]["errors"]["sizes"]}
    if fractions := ejection.ejection_fractions(note["phase"] for note in notes):
        sizes[ejection.NAME] = list(fractions.values())
    return {name: np.reshape(rows, (-1, 3)) for name, rows in sizes.items()}

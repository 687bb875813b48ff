"""The table and pictures of a surface bundle's run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from monai.config import PathLike

from monai_uq.base.processes import rank
from monai_uq.calibration import ejection
from monai_uq.handlers.case_report import CaseReport
from monai_uq.handlers.surface_scores import patient_of
from monai_uq.io.writer import require_free
from monai_uq.metrics.overlap import mean_of_defined
from monai_uq.metrics.surface_errors import measure_surface
from monai_uq.networks.surface_heads import find_surface_head
from monai_uq.report.contours import plot_contours
from monai_uq.report.review import report_id, review_paths
from monai_uq.report.shapes import plot_mesh, plot_shape_modes
from monai_uq.report.views import surface_views
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.sizes import label_volumes

logger = logging.getLogger(__name__)

_LOW_CONFIDENCE = 0.5
_LEVELS = np.arange(0.05, 1, 0.1)


class SurfaceReport(CaseReport):
    """Write ``cases.csv``, ``report.html`` and a picture of each item's "surface".

    Stacks of contours that share a "patient" also get their ejection fraction.

    Args:
        output_dir: the pictures go to ``CASE/CASE_contours.png`` or ``CASE/CASE_mesh.png``.
        figures: False draws none of those.
        labels: name of each label value.
        report_names: as in :class:`CaseReport`.
    """

    def __init__(
        self,
        output_dir: PathLike,
        figures: bool = True,
        labels: Mapping[int, str] | None = None,
        report_names: bool = False,
    ) -> None:
        super().__init__(output_dir, labels, report_names)
        self.figures = figures
        self.rows: list[dict[str, Any]] = []

    def planned_files(self, case: str) -> list[Path]:
        return [self.output_dir / case / f"{case}_{kind}.png" for kind in ("mesh", "contours") if self.figures]

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        return review_paths(self.output_dir)

    def _note(self, item: dict[str, Any]) -> dict[str, Any]:
        case, surface, row = item["case"], item["surface"], item["row"]
        if surface.present.any() and row["confidence"] < _LOW_CONFIDENCE:
            logger.warning("%s: has a confidence of only %.2f. Look at it before you use it.", case, row["confidence"])
        if self.figures and surface.present.any():
            self._draw(item)
        entry = {
            "row": row,
            "views": surface_views(item["image"], surface, item.get("masks")),
            "scale": "",
            "report_id": report_id(item["image"]),
            "phase": [patient_of(item), label_volumes(surface)[surface.label_values[0]]],
            "calibration": asdict(surface.calibration),
            "structures": list(surface.structures.values()),
        }
        return entry | _against_truth(item) if "masks" in item else entry

    def _draw(self, item: dict[str, Any]) -> None:
        case, surface = item["case"], item["surface"]
        if surface.dims == 3:
            plot_mesh(surface, self.output_dir / case / f"{case}_mesh.png")
        else:
            plot_contours(surface, item["image"], self.output_dir / case / f"{case}_contours.png", item.get("vertices"))

    def _write(self, entries: dict[str, Any], errors: dict[str, str], evaluator: Any) -> None:
        fractions = ejection.ejection_fractions(entry["phase"] for entry in entries.values())
        for case, entry in entries.items():
            if fraction := fractions.get(entry["phase"][0]):
                columns = _ejection_columns(*fraction, calibration=SurfaceCalibration(**entry["calibration"]))
                entries[case] = entry | {"row": entry["row"] | columns}
        self.rows = [{"case": case, **entry["row"]} for case, entry in entries.items()]
        super()._write(entries, errors, evaluator)

    def _names(self, entries: dict[str, Any]) -> dict[int, str]:
        """A surface may enclose several labels, and is filled with the lowest."""
        nested: list[list[int]] = next(iter(entries.values()))["structures"] if entries else []
        shells = [sorted(set(outer) - set(inner)) for inner, outer in zip([[], *nested], nested, strict=False)]
        return {shell[0]: " + ".join(self.labels.get(it, f"label {it}") for it in shell) for shell in shells}


def _against_truth(item: dict[str, Any]) -> dict[str, Any]:
    surface = item["surface"]
    errors, values = measure_surface(surface, item), sorted(surface.label_values)
    count = len(errors.squared_radii)
    inside = [np.sum(errors.squared_radii <= surface.calibration.radius(it, errors.dims) ** 2) for it in _LEVELS]
    return {
        "dice": mean_of_defined(errors.scores[f"dice_{value}"] for value in values),
        "true_volumes": [float(errors.sizes[f"volume_{value}"][0, 2]) for value in values],
        "reliability": np.array([[count * _LEVELS, inside, np.full_like(_LEVELS, count)]]).tolist(),
    }


def _ejection_columns(*fraction: float, calibration: SurfaceCalibration) -> dict[str, Any]:
    low, high = calibration.interval(ejection.NAME, *fraction)
    name, calibrated = f"{ejection.NAME}_percent", ejection.NAME in calibration.interval_factors
    return {
        name: fraction[0],
        f"{name}_low": low,
        f"{name}_high": min(high, 100.0),
        f"{ejection.NAME}_calibrated": calibrated,
    }


class ShapeModesPlot:
    """Draw the modes of the trainer's shape model to ``output_dir/modes.png``, after the first epoch."""

    def __init__(self, output_dir: PathLike) -> None:
        self.path = Path(str(output_dir)) / "modes.png"

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.STARTED, lambda: require_free([self.path]))
        trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), self._plot)

    def _plot(self, trainer: Any) -> None:
        if rank() == 0:
            plot_shape_modes(find_surface_head(trainer.network).shape_model, self.path)

"""The table and pictures of a surface bundle's run."""

import logging
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monai.config import PathLike

from monai_uq.networks.surface_heads import find_surface_head
from monai_uq.report.contours import plot_contours
from monai_uq.report.shapes import plot_mesh, plot_shape_modes
from monai_uq.shapes.sizes import label_volumes, surface_confidence
from monai_uq.tables import write_csv

logger = logging.getLogger(__name__)

_LOW_CONFIDENCE = 0.5


class SurfaceReport:
    """Write ``cases.csv``, with confidence and volume intervals, and a picture of each item's "surface".

    Args:
        output_dir: the pictures go to ``CASE/CASE_contours.png`` or ``CASE/CASE_mesh.png``.
        figures: False draws none.
    """

    def __init__(self, output_dir: PathLike, figures: bool = True) -> None:
        self.output_dir = Path(str(output_dir))
        self.figures = figures
        self.rows: list[dict[str, Any]] = []

    def attach(self, evaluator: Engine) -> None:
        evaluator.add_event_handler(Events.STARTED, lambda: self.rows.clear())
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._record_batch)
        evaluator.add_event_handler(Events.COMPLETED, self._write)

    def _record_batch(self, evaluator: Any) -> None:
        for batch, output in zip(evaluator.state.batch, evaluator.state.output, strict=True):
            self._record({**batch, **output})

    def _record(self, item: dict[str, Any]) -> None:
        case, surface = item["case"], item["surface"]
        row, calibrated = {"case": case, "confidence": surface_confidence(surface)}, True
        for value, (volume, std) in sorted(label_volumes(surface).items()):
            low, high = surface.calibration.interval(f"volume_{value}", volume, std)
            row |= {f"volume_ml_{value}": volume, f"volume_ml_{value}_low": low, f"volume_ml_{value}_high": high}
            calibrated &= f"volume_{value}" in surface.calibration.interval_factors
        if surface.present.any() and row["confidence"] < _LOW_CONFIDENCE:
            logger.warning("%s: has a confidence of only %.2f. Look at it before you use it.", case, row["confidence"])
        self.rows.append(row | {"calibrated": calibrated})
        if not self.figures or not surface.present.any():
            return
        if surface.dims == 3:
            plot_mesh(surface, self.output_dir / case / f"{case}_mesh.png")
        else:
            plot_contours(surface, item["image"], self.output_dir / case / f"{case}_contours.png", item.get("vertices"))

    def _write(self) -> None:
        write_csv(self.rows, self.output_dir / "cases.csv")
        if not self.rows[0]["calibrated"]:
            logger.warning(
                "The intervals are uncalibrated, and may be far too narrow. To calibrate the weights, run "
                "inference.json followed by calibrate.json on 9 or more labelled cases."
            )


class ShapeModesPlot:
    """Draw the modes of the trainer's shape model to ``output_dir/modes.png``, after the first epoch."""

    def __init__(self, output_dir: PathLike) -> None:
        self.path = Path(str(output_dir)) / "modes.png"

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), self._plot)

    def _plot(self, trainer: Any) -> None:
        plot_shape_modes(find_surface_head(trainer.network).shape_model, self.path)

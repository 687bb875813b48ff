"""Scoring predicted surfaces against the truth, and calibrating their spread on it."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from monai.config import PathLike

from monai_uq.errors import InputError
from monai_uq.metrics.overlap import mean_of_defined
from monai_uq.metrics.surface_errors import SurfaceErrors, measure_surface, pool_sizes, summarize_spread
from monai_uq.networks.weights import ModelSpec, save_weights
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.placed import PlacedSurface
from monai_uq.tables import write_csv, write_json

logger = logging.getLogger(__name__)


class _SurfaceMeasurer:
    """Measures each item's "surface", from ``PlaceSurfaced``, against its "masks" and "vertices"."""

    def __init__(self, output_dir: PathLike) -> None:
        self.output_dir = Path(str(output_dir))
        self.errors: dict[str, SurfaceErrors] = {}
        self.calibration = SurfaceCalibration()

    def attach(self, evaluator: Engine) -> None:
        evaluator.add_event_handler(Events.STARTED, self._start)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._measure)
        evaluator.add_event_handler(Events.COMPLETED, self._write)

    def _start(self, evaluator: Any) -> None:
        self.errors.clear()

    def _measure(self, evaluator: Any) -> None:
        for batch, output in zip(evaluator.state.batch, evaluator.state.output, strict=True):
            item = {**batch, **output}
            self.errors[item["case"]] = measure_surface(item["surface"], item)
            self.calibration = item["surface"].calibration
            self._check(item["case"], item["surface"])

    def _check(self, case: str, surface: PlacedSurface) -> None:
        pass

    def _write(self, evaluator: Any) -> None:
        raise NotImplementedError


class SurfaceScores(_SurfaceMeasurer):
    """Write ``scores.csv`` by case, ``slices.csv`` by contour, and ``summary.json`` with coverage and likelihood."""

    def _write(self, evaluator: Any) -> None:
        rows: list[dict[str, Any]] = [{"case": case, **errors.scores} for case, errors in self.errors.items()]
        slices = [{"case": case, **row} for case, errors in self.errors.items() for row in errors.slices]
        summary = {name: mean_of_defined(row[name] for row in rows) for name in rows[0] if name != "case"}
        for structure in dict.fromkeys(row["structure"] for row in slices):
            for score in ("filled_dice", "rmse_mm"):
                values = np.array([row[score] for row in slices if row["structure"] == structure])
                mean = summary[f"{structure}_{score}"] = mean_of_defined(values)
                summary[f"{structure}_{score}_std"] = mean_of_defined((values - mean) ** 2) ** 0.5
        summary |= summarize_spread(list(self.errors.values()), self.calibration)
        evaluator.state.metrics.update(summary)
        write_csv(rows, self.output_dir / "scores.csv")
        if slices:
            write_csv(slices, self.output_dir / "slices.csv")
        header = {"format_version": 1, "cases": len(rows), "calibrated": self.calibration.is_fitted}
        write_json(header | summary, self.output_dir / "summary.json")
        shown = (f"{name} {value:.4f}" for name, value in summary.items() if name.startswith(("dice", "coverage")))
        logger.info("%d case(s)  %s. The tables are in %s.", len(rows), "  ".join(shown), self.output_dir)


class SurfaceCalibrator(_SurfaceMeasurer):
    """Fit a :class:`SurfaceCalibration` to uncalibrated surfaces, and write the weights with it to ``model.pt``.

    Args:
        output_dir: must not hold a ``model.pt`` yet.
        spec: of the evaluator's network. Its training cases are refused.
    """

    def __init__(self, output_dir: PathLike, spec: ModelSpec) -> None:
        super().__init__(output_dir)
        self.path = self.output_dir / "model.pt"
        self.spec = spec

    def _start(self, evaluator: Any) -> None:
        super()._start(evaluator)
        if self.path.exists():
            raise InputError(f"{self.path}: exists, and weights are never overwritten. Choose another --output_dir.")

    def _check(self, case: str, surface: PlacedSurface) -> None:
        self.num_members = surface.result.num_members
        if case in self.spec.split.get("training", ()):
            raise InputError(
                f"{case}: is a training case, whose small errors would make every region too small. "
                "Calibrate with --section calibration, or on other cases."
            )
        if self.calibration.is_fitted:
            raise InputError("These surfaces are calibrated already. Give PlaceSurfaced no calibration.")
        if not surface.present.any():
            raise InputError(
                f"{case}: nothing was found in it, and an error without a spread would make every interval boundless. "
                "Check the image, train for longer, or calibrate without this case."
            )

    def _write(self, evaluator: Any) -> None:
        cases = list(self.errors.values())
        size_errors = {
            name: np.abs(rows[:, 0] - rows[:, 2]) / rows[:, 1].clip(min=1e-9)
            for name, rows in pool_sizes(cases).items()
        }
        calibration = SurfaceCalibration.fit(
            np.concatenate([case.squared_radii for case in cases]),
            np.concatenate([case.squared_errors for case in cases]),
            cases[0].dims,
            size_errors,
        )
        if rest := sorted(set(size_errors) - set(calibration.interval_factors)):
            logger.warning("The intervals of %s stay uncalibrated: they need 9 cases.", ", ".join(rest))
        # Cases that calibrated the weights can no longer test them.
        split = {name: [case for case in names if case not in self.errors] for name, names in self.spec.split.items()}
        split["calibration"] = sorted([*split.get("calibration", ()), *self.errors])
        stored = {**self.spec.calibration, "surface": asdict(replace(calibration, num_members=self.num_members))}
        save_weights(evaluator.network, replace(self.spec, calibration=stored, split=split), self.path)
        logger.info("Variances are scaled by %.2f. The weights are in %s.", calibration.variance_scale, self.path)

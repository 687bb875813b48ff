"""Calibrating weights on labelled cases that training never saw."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import PathLike
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.calibration.temperature import fit_temperature, loss_by_temperature
from monai_uq.cases.case import Case
from monai_uq.handlers.labelled import LabelledItem
from monai_uq.handlers.ledger import CaseHandler
from monai_uq.handlers.surface_scores import note_surface_errors, pool_with_ejection
from monai_uq.inferers.network_state import as_members
from monai_uq.metrics.surface_errors import SurfaceErrors
from monai_uq.prediction.maps import SOURCE_KEY
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.training.members import moved_to
from monai_uq.training.splits import sections_by_patient
from monai_uq.training.weights import ModelSpec, save_weights
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL, cases_needed, conformal_factor, require_cases

logger = logging.getLogger(__name__)


class _Calibrator(CaseHandler):
    kind: str

    def __init__(self, output_dir: PathLike, spec: ModelSpec, level: float | None) -> None:
        self.output_dir = Path(str(output_dir))
        self.path = self.output_dir / "model.pt"
        self.spec = spec
        self.level = level

    def _fit(self, entries: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _start(self, evaluator: Any) -> None:
        super()._start(evaluator)
        if self.path.exists():
            raise InputError(f"{self.path}: exists, and weights are never overwritten. Choose another --output_dir.")
        if isinstance(evaluator.network, nn.ModuleList):
            raise InputError("An ensemble has no one weights file to hold a calibration. Calibrate a single network.")
        # Refused now, it costs no prediction.
        if cases := _cases_of(evaluator):
            self._require_usable(cases)

    def _require_usable(self, cases: list[Case]) -> None:
        for name, section in sections_by_patient(cases, self.spec.split).items():
            if section in ("training", "validation"):
                raise InputError(
                    f"{name}: is a {section} case of these weights, whose small errors would make every region too "
                    "small. Calibrate with --section calibration, or on other cases."
                )
        if self.level is not None:
            require_cases(len(cases), self.level)

    def _write(self, entries: dict[str, Any], errors: dict[str, str], evaluator: Any) -> None:
        if errors:
            # The cases that fail are seldom the easy ones.
            raise InputError(f"{next(iter(errors.values()))} Nothing is calibrated while {len(errors)} case(s) fail.")
        given = {case["case"]: case for case in _cases_of(evaluator)}
        cases = [given.get(name, {"case": name}) for name in entries]
        self._require_usable(cases)
        stored = {**self.spec.calibration, self.kind: asdict(self._fit(entries))}
        # Cases that calibrated the weights can no longer test them.
        split = moved_to("calibration", cases, self.spec.split)
        save_weights(as_members(evaluator.network)[0], replace(self.spec, calibration=stored, split=split), self.path)
        logger.info("The calibrated weights are in %s. Pass that as --checkpoint.", self.path)


def _cases_of(evaluator: Any) -> list[Case]:
    return list(getattr(getattr(evaluator.data_loader, "dataset", None), "data", ()))


class SegmentationCalibrator(_Calibrator):
    """Fit a temperature and conformal volume intervals, and write the weights with them to ``model.pt``.

    The evaluator's items need "case", "label" as class indices, and an uncalibrated :class:`MeasureCased`.

    Args:
        output_dir: must not hold a ``model.pt`` yet.
        spec: of the evaluator's network. Its training and validation cases are refused.
        level: the share of true volumes that the intervals are to hold. Too few cases for it are refused.
    """

    kind = "segmentation"
    level: float

    def __init__(self, output_dir: PathLike, spec: ModelSpec, level: float = INTERVAL_LEVEL) -> None:
        super().__init__(output_dir, spec, level)

    def _note(self, item: dict[str, Any]) -> dict[str, Any]:
        if item["row"]["calibrated"]:
            raise InputError("These maps are calibrated already. Give the postprocessing no calibration.")
        case, spreads = LabelledItem(item), item["spreads"]
        return {
            "errors": {
                f"volume_{value}": abs(volume.predicted - volume.truth) / spreads[value]
                for value, volume in case.volumes.items()
            },
            "losses": loss_by_temperature(case.probabilities, case.truth, case.activation),
            "source": item["prob"].meta[SOURCE_KEY],
        }

    def _fit(self, entries: dict[str, Any]) -> SegmentationCalibration:
        cases = list(entries.values())
        errors = {name: np.array([case["errors"][name] for case in cases]) for name in cases[0]["errors"]}
        factors = {name: conformal_factor(values, self.level) for name, values in errors.items()}
        temperature = fit_temperature([case["losses"] for case in cases])
        logger.info("The temperature is %.2f.", temperature)
        return SegmentationCalibration(temperature, self.level, factors, len(cases), cases[0]["source"])


class SurfaceCalibrator(_Calibrator):
    """Fit a :class:`SurfaceCalibration` to uncalibrated surfaces, and write the weights with it to ``model.pt``.

    Args:
        output_dir: must not hold a ``model.pt`` yet.
        spec: of the evaluator's network. Its training and validation cases are refused.
        level: the share of true sizes that the intervals are to hold. Too few cases for it are refused.
            None is 90%, and with too few cases calibrates the vertices' regions alone.
    """

    kind = "surface"

    def __init__(self, output_dir: PathLike, spec: ModelSpec, level: float | None = None) -> None:
        super().__init__(output_dir, spec, level)

    def _note(self, item: dict[str, Any]) -> dict[str, Any]:
        surface = item["surface"]
        if surface.calibration.is_fitted:
            raise InputError("These surfaces are calibrated already. Give PlaceSurfaced no calibration.")
        if not surface.present.any():
            raise InputError(
                f"{item['case']}: nothing was found in it, and an error without a spread would make every interval "
                "boundless. Check the image, train for longer, or calibrate without this case."
            )
        return note_surface_errors(item) | {"num_members": surface.result.num_members}

    def _fit(self, entries: dict[str, Any]) -> SurfaceCalibration:
        notes, level = list(entries.values()), self.level or INTERVAL_LEVEL
        cases, sizes = [SurfaceErrors.from_plain(note["errors"]) for note in notes], pool_with_ejection(notes)
        calibration = SurfaceCalibration.fit(
            np.concatenate([case.squared_radii for case in cases]),
            np.concatenate([case.squared_errors for case in cases]),
            cases[0].dims,
            {name: np.abs(rows[:, 0] - rows[:, 2]) / rows[:, 1].clip(min=1e-9) for name, rows in sizes.items()},
            level,
        )
        if rest := ", ".join(sorted(set(sizes) - set(calibration.interval_factors))):
            logger.warning("The intervals of %s stay uncalibrated: they need %d cases.", rest, cases_needed(level))
        logger.info("Variances are scaled by %.2f.", calibration.variance_scale)
        return replace(calibration, num_members=notes[0]["num_members"])

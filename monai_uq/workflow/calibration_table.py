"""Calibrating on labelled cases that training never saw."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai.config import PathLike
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.calibration.document import FILE_NAME, Calibration, Fit
from monai_uq.calibration.key import MODEL
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.calibration.surfaces import fit_surfaces
from monai_uq.cases.case import Case
from monai_uq.models.checksums import network_checksum
from monai_uq.training.members import Members, as_members, moved_to, without_names
from monai_uq.training.splits import sections_by_patient
from monai_uq.training.weights import ModelSpec, save_weights
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL, require_cases
from monai_uq.workflow.result import CaseResult, Row
from monai_uq.workflow.tables import Notes, Table

logger = logging.getLogger(__name__)


class CalibrationTable(Table):
    """``calibration.json`` and, given ``weights``, a ``model.pt`` that carries the calibration.

    Args:
        level: the share of true sizes that the intervals are to hold. Too few cases for it are refused. None is 90%,
            and with too few cases calibrates a surface's vertices alone.
        split: its training and validation cases are refused.
        predictions: where they come from, for the record.

    Attributes:
        calibration: once it is fitted.
        network: the one that predicts, for predictions that do not know it.
    """

    name = "calibration"

    def __init__(
        self,
        output_dir: PathLike,
        level: float | None,
        split: Members,
        predictions: str = "held out",
        weights: tuple[nn.Module, ModelSpec] | None = None,
    ) -> None:
        self.path, self.weights_path = (Path(str(output_dir)) / name for name in (FILE_NAME, "model.pt"))
        self.level, self.split, self.predictions, self.weights = level, split, predictions, weights
        self.calibration: Calibration | None = None
        self.network: Any = None

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        return [self.path]

    def check(self, cases: Sequence[Case]) -> None:
        if self.weights and self.weights_path.exists():
            raise InputError(
                f"{self.weights_path}: exists, and weights are never overwritten. Choose another --output_dir."
            )
        for name, section in sections_by_patient(cases, self.split).items():
            if section in ("training", "validation"):
                raise InputError(
                    f"{name}: is a {section} case of these weights, whose small errors would make every region too "
                    "small. Calibrate with --section calibration or test, or on other cases."
                )
        if self.level is not None and cases:
            require_cases(len(cases), self.level)

    def note(self, result: CaseResult) -> Row:
        if result.is_calibrated:
            raise InputError("These predictions are calibrated already. Give the postprocessing no calibration.")
        return result.calibration_note()

    def write(self, notes: Notes) -> dict[str, Any]:
        if notes.errors:
            # The cases that fail are seldom the easy ones.
            first = next(iter(notes.errors.values()))
            raise InputError(f"{first} Nothing is calibrated while {len(notes.errors)} case(s) fail.")
        if notes.num_pending:
            logger.info("The shard that finishes last will write %s.", self.path)
            return {}
        cases = list(notes.cases.values())
        self.check(cases)
        hashes = without_names(as_members({"calibration": cases}))["calibration"]
        self.calibration = Calibration(self._fit(list(notes.of_cases.values())), hashes, self.predictions)
        self.calibration.write(self.path)
        logger.info("The calibration is in %s. Pass that as --calibration.", self.path)
        if self.weights:
            network, spec = self.weights
            # Cases that calibrated the weights can no longer test them.
            split = moved_to("calibration", cases, spec.split)
            save_weights(
                network, replace(spec, calibration=self.calibration.for_weights(), split=split), self.weights_path
            )
            logger.info("%s has the weights with that calibration, for --checkpoint.", self.weights_path)
        return {}

    def _fit(self, notes: list[Row]) -> Fit:
        level = self.level or INTERVAL_LEVEL
        fit: Fit = fit_surfaces(notes, level) if "phase" in notes[0] else SegmentationCalibration.fit(notes, level)
        if isinstance(fit, SegmentationCalibration) and not fit.interval_factors:
            raise InputError("No structure was both predicted and labelled in enough cases. Check the labels' values.")
        return fit if MODEL in fit.key else replace(fit, key=fit.key | {MODEL: network_checksum(self.network)})

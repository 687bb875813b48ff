"""Calibrating on submitted patients whom no training has seen."""

import logging
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.calibration.document import Calibration
from monai_uq.cases.case import Case
from monai_uq.cases.patients import group_by_patient
from monai_uq.label.progress import Progress
from monai_uq.label.served import ServedBundle
from monai_uq.label.served_model import ServedModel
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL, Guarantee
from monai_uq.workflow.api import run_task
from monai_uq.workflow.tasks import CalibrateTask

logger = logging.getLogger(__name__)

Patient = list[Case]
NUM_NEEDED = Guarantee().patients_needed


class Calibrating:
    """Calibrates the served model as it is. The calibration that it had stays in use if this one cannot be made."""

    def __init__(self, served: ServedModel) -> None:
        self.served, self.progress = served, Progress(served, ".calibration")

    def __call__(self, cases: Sequence[Case], level: float = INTERVAL_LEVEL, **notes: Any) -> dict[str, Any]:
        """On cases with "case", "image" and "label". ``notes`` are added to the stats, which are returned."""
        guarantee = Guarantee(level)
        with self.progress.running(), self.served.importable():
            self.progress.update(**notes)
            # No error, since a viewer's one button runs every trainer from the first label on.
            try:
                self.progress.update(calibrated=True, **self._calibrate(cases, guarantee))
            except InputError as error:
                logger.warning("No calibration was made. %s", error)
                self.progress.update(calibrated=False, uncalibrated_because=str(error))
            self.progress.update(model_version=self.served.version())
        return self.progress.read()

    def _calibrate(self, cases: Sequence[Case], guarantee: Guarantee) -> dict[str, Any]:
        if not self.served.is_ready:
            raise InputError(f"{self.served.name} has no weights yet. Submit a few labels, then train.")
        patients = _unseen(group_by_patient(cases), Progress(self.served).seen_cases())
        if len(patients) < guarantee.patients_needed:
            raise InputError(
                f"The level {guarantee.level:g} needs {guarantee.patients_needed} labelled patients whom no training "
                f"has seen, but there are {len(patients)}. Submit more, or lower the level."
            )
        with tempfile.TemporaryDirectory(prefix="monai_uq_") as scratch:
            assignment = self.served.to_calibrate([case for own in patients for case in own], Path(scratch))
            task = CalibrateTask(assignment.model, Path(scratch) / "calibration", guarantee.level)
            run_task(task, assignment.cases)
        _keep(task.fit.calibration, self.served.own_calibration)
        return {
            "calibration_cases": [case.name for case in assignment.cases],
            "num_patients": len(group_by_patient(assignment.cases)),
            "predictions": assignment.model.predictions,
        }


def spare_for_calibration(patients: Sequence[Patient], seen: Collection[str]) -> list[Patient]:
    """The last of those with no case in ``seen``: a tenth, and at least 16. None unless as many are left to train."""
    unseen = _unseen(patients, seen)
    if len(unseen) < NUM_NEEDED or len(patients) < 2 * NUM_NEEDED:
        return []
    return unseen[-max(NUM_NEEDED, len(patients) // 10) :]


def calibrate_weights(bundle: ServedBundle, cases: Sequence[Case], folder: Path) -> tuple[Path, str]:
    """Of a bundle with new weights: the file to serve, and why it is uncalibrated, if it is."""
    if not cases:
        why_not = f"It needs {NUM_NEEDED} labelled patients whom no training has seen, and as many to train on."
        return bundle.weights, why_not
    task = CalibrateTask(bundle.open(), folder, saves_weights=True)
    try:
        run_task(task, cases)
    except InputError as error:
        logger.warning("The new weights stay uncalibrated. %s", error)
        return bundle.weights, str(error)
    if bundle.is_ours:
        # Ours carry their calibration.
        return task.fit.weights_path, ""
    _keep(task.fit.calibration, bundle.own_calibration)
    return bundle.weights, ""


def _unseen(patients: Sequence[Patient], seen: Collection[str]) -> list[Patient]:
    names = set(seen)
    return [own for own in patients if not any(case.name in names or case.is_unreviewed for case in own)]


def _keep(calibration: Calibration | None, path: Path) -> None:
    """An earlier one stays beside it, under a name with the time."""
    assert calibration is not None
    if path.exists():
        Calibration.read(path).write(path.with_stem(f"{path.stem}_until_{time.strftime('%Y%m%d_%H%M%S')}"))
    calibration.write(path)

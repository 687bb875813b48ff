"""Calibrating newly trained weights on submitted patients whom no training has seen."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.label.served import ServedBundle
from monai_uq.uncertainty.conformal import Guarantee
from monai_uq.workflow.api import run_task
from monai_uq.workflow.tasks import CalibrateTask

logger = logging.getLogger(__name__)

Patient = list[Case]
NUM_NEEDED = Guarantee().patients_needed


def spare_for_calibration(patients: Sequence[Patient], seen: Collection[str]) -> list[Patient]:
    """The last of those with no case in ``seen``: a tenth, and at least 16. None unless as many are left to train."""
    unseen = [patient for patient in patients if not any(case["case"] in seen for case in patient)]
    if len(unseen) < NUM_NEEDED or len(patients) < 2 * NUM_NEEDED:
        return []
    return unseen[-max(NUM_NEEDED, len(patients) // 10) :]


def calibrate_weights(bundle: ServedBundle, weights: Path, cases: Sequence[Case], folder: Path) -> tuple[Path, str]:
    """The weights to serve, and why they are uncalibrated, if they are. Ours carry their calibration."""
    if not cases:
        return weights, f"It needs {NUM_NEEDED} labelled patients whom no training has seen, and as many to train on."
    task = CalibrateTask(bundle.open(weights)[0], folder, saves_weights=True)
    try:
        run_task(task, cases)
    except InputError as error:
        logger.warning("The new weights stay uncalibrated. %s", error)
        return weights, str(error)
    if bundle.is_ours:
        return task.fit.weights_path, ""
    assert task.fit.calibration is not None
    task.fit.calibration.write(bundle.calibration_of(weights))
    return weights, ""

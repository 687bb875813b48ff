"""Calibrating on submitted patients whom no training has seen, and the progress of such a job or of a training."""

import json
import logging
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from monai_uq.base.errors import InputError, describe_error
from monai_uq.base.files import store_json
from monai_uq.base.plain import from_plain
from monai_uq.calibration.calibration import Calibration
from monai_uq.cases.case import Case
from monai_uq.cases.patients import group_by_patient
from monai_uq.label.served import ServedBundle, ServedModel
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL, Guarantee
from monai_uq.workflow.api import run_task
from monai_uq.workflow.tasks import CalibrateTask

logger = logging.getLogger(__name__)

Patient = list[Case]
NUM_NEEDED = Guarantee().patients_needed


class Progress:
    """A file under ``training`` in the app. A model's jobs share one lock, so that only one runs at a time.

    Args:
        job: added to the file's name.
    """

    def __init__(self, served: ServedModel, job: str = "") -> None:
        self.path = served.folder / "training" / f"{served.name}{job}.json"
        self._lock_path = self.path.with_name(f"{served.name}.lock")

    def stats(self) -> dict[str, object]:
        """Return the progress of the latest run, under the names that 3D Slicer reads."""
        stats = self.read()
        if stats.get("status") != "running":
            return stats
        try:
            with FileLock(self._lock_path, timeout=0):
                # A killed process has lost its lock, and had no time to say so.
                stats = self.read()
                return stats | {"status": "stopped"} if stats["status"] == "running" else stats
        except Timeout:
            return stats

    @contextmanager
    def running(self, total_epochs: int = 1) -> Iterator[None]:
        """Hold the lock, begin the stats anew but for "seen_cases", and note how the block ends."""
        self.path.parent.mkdir(exist_ok=True)
        if self.path.exists() and not {"status", "total_epochs"} <= self.read().keys():
            raise InputError(f"{self.path}: is not an output of monai_uq, and one would replace it. Move it away.")
        try:
            lock = FileLock(self._lock_path).acquire(timeout=0.5)
        except Timeout as error:
            raise InputError(
                f"{self.path.parents[1]}: its model is being trained already, or calibrated. Wait, or stop that run."
            ) from error
        with lock:
            start = time.monotonic()
            kept = {name: value for name, value in self.read().items() if name == "seen_cases"}
            store_json({"status": "running", "epoch": 0, "total_epochs": total_epochs} | kept, self.path)
            try:
                yield
            except Exception as error:
                self.update(status="failed", error=describe_error(error))
                raise
            self.update(status="done", total_time=f"{time.monotonic() - start:.0f} s")

    def read(self) -> dict[str, object]:
        return json.loads(self.path.read_bytes()) if self.path.exists() else {}

    def seen_cases(self) -> list[str]:
        """Return the names of those that have trained or chosen any weights that the app has served."""
        return from_plain(self.read().get("seen_cases", []), list[str])

    def update(self, **stats: object) -> None:
        store_json(self.read() | stats, self.path)


class Calibrating:
    """Calibrates the served model as it is. The calibration that it had stays in use if this one cannot be made."""

    def __init__(self, served: ServedModel) -> None:
        self.served, self.progress = served, Progress(served, ".calibration")

    def __call__(self, cases: Sequence[Case], level: float = INTERVAL_LEVEL, **notes: object) -> dict[str, object]:
        """Calibrate on labelled cases. ``notes`` are added to the stats, which are returned."""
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

    def _calibrate(self, cases: Sequence[Case], guarantee: Guarantee) -> dict[str, object]:
        if not self.served.is_ready:
            raise InputError(f"{self.served.name} has no weights yet. Submit a few labels, then train.")
        patients = _unseen(group_by_patient(cases), Progress(self.served).seen_cases())
        if len(patients) < guarantee.patients_needed:
            raise InputError(
                f"The level {guarantee.level:g} needs {guarantee.patients_needed} labelled patients whom no training "
                f"has seen, but there are {len(patients)}. Submit more, or lower the level."
            )
        with tempfile.TemporaryDirectory(prefix="monai_uq_") as scratch:
            assignment = self.served.to_calibrate([case for own in patients for case in own])
            task = CalibrateTask(assignment.model, Path(scratch) / "calibration", guarantee.level)
            run_task(task, assignment.cases)
        _keep(task.fit.calibration, self.served.own_calibration)
        return {
            "calibration_cases": [case.name for case in assignment.cases],
            "num_patients": len(group_by_patient(assignment.cases)),
            "predictions": assignment.model.predictions,
        }


def spare_for_calibration(patients: Sequence[Patient], seen: Collection[str]) -> list[Patient]:
    """Return a tenth of the patients, and at least 16, of whom none is ``seen``, if as many are left to train."""
    unseen = _unseen(patients, seen)
    if len(unseen) < NUM_NEEDED or len(patients) < 2 * NUM_NEEDED:
        return []
    return unseen[-max(NUM_NEEDED, len(patients) // 10) :]


def calibrate_weights(bundle: ServedBundle, cases: Sequence[Case], folder: Path) -> tuple[Path, str]:
    """Calibrate a bundle's new weights. Return the file to serve, and why it is uncalibrated, if it is."""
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
    """Store a calibration. An earlier one stays beside it, under a name with the time."""
    assert calibration is not None
    if path.exists():
        Calibration.read(path).write(path.with_stem(f"{path.stem}_until_{time.strftime('%Y%m%d_%H%M%S')}"))
    calibration.write(path)

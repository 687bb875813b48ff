"""The progress of a training or a calibration, which runs in another process than the server that reports it."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from filelock import FileLock, Timeout

from monai_uq.base.errors import InputError, describe_error
from monai_uq.base.files import atomic_path
from monai_uq.label.served_model import ServedModel


class Progress:
    """A file under ``training`` in the app. A model's jobs share one lock, so that only one runs at a time.

    Args:
        job: added to the file's name.
    """

    def __init__(self, served: ServedModel, job: str = "") -> None:
        self.path = served.folder / "training" / f"{served.name}{job}.json"
        self._lock_path = self.path.with_name(f"{served.name}.lock")

    def stats(self) -> dict[str, Any]:
        """Of the latest run, under the names that 3D Slicer reads."""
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
            self._write({"status": "running", "epoch": 0, "total_epochs": total_epochs} | kept)
            try:
                yield
            except Exception as error:
                self.update(status="failed", error=describe_error(error))
                raise
            self.update(status="done", total_time=f"{time.monotonic() - start:.0f} s")

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_bytes()) if self.path.exists() else {}

    def seen_cases(self) -> list[str]:
        """The names of those that have trained or chosen any weights that the app has served."""
        return self.read().get("seen_cases", [])

    def update(self, **stats: Any) -> None:
        self._write(self.read() | stats)

    def _write(self, stats: dict[str, Any]) -> None:
        with atomic_path(self.path) as partial:
            partial.write_text(json.dumps(stats, indent=1), encoding="utf-8")

"""Remembering on which case a run was killed, as the system kills one that takes too much memory."""

import hashlib
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from monai_uq.io.receipts import RECEIPTS_FOLDER

# Once may be a time limit or a power cut, which is no fault of the case.
MAX_KILLS = 2
KILLED = (
    "the process was killed while it worked on this case, most likely for its memory. Give it more memory, or crop "
    "the scan. --resume false tries it again."
)


class KillMarks:
    """A mark lies in the folder while a case is worked on. Only a killed process leaves it there."""

    def __init__(self, output_dir: Path) -> None:
        self.folder = output_dir / RECEIPTS_FOLDER / ".working"

    def count(self, case: str, key: str | None) -> int:
        """Return how often it was killed with these settings and inputs."""
        with suppress(OSError, ValueError):
            return self._path(case).read_text(encoding="utf-8").split().count(str(key))
        return 0

    def is_marked(self, case: str) -> bool:
        return os.path.exists(self._path(case))  # noqa: PTH110 - Path.exists raises in a closed folder.

    def forget(self, case: str) -> None:
        with suppress(OSError):
            self._path(case).unlink()

    @contextmanager
    def working_on(self, case: str, key: str | None) -> Iterator[None]:
        # A full disk is reported when the case's own files are written.
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._path(case).open("a", encoding="utf-8") as mark:
                mark.write(f"{key}\n")
        try:
            with self._forgetting_on_sigterm(case):
                yield
        finally:
            self.forget(case)

    @contextmanager
    def _forgetting_on_sigterm(self, case: str) -> Iterator[None]:
        """A scheduler, or torchrun when another process has died, asks first. The case is then not to blame."""
        if (
            threading.current_thread() is not threading.main_thread()
            or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        ):
            yield
            return
        process = os.getpid()

        def end(*_: object) -> None:
            if os.getpid() == process:
                self.forget(case)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

        signal.signal(signal.SIGTERM, end)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _path(self, case: str) -> Path:
        return self.folder / hashlib.sha256(case.encode(errors="replace")).hexdigest()[:32]

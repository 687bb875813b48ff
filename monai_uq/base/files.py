"""Writing files so that an interruption never leaves half of one, and telling whether they have changed."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from monai_uq.base.errors import InputError

_PARTIAL = ".partial"
_LOCK_SECONDS = 10
_watcher: ContextVar[Callable[[Path, str], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same ending, which replaces ``path`` once the block has succeeded."""
    partial = path.with_name(f"{_PARTIAL}{secrets.token_hex(3)}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            # Otherwise a power cut can keep the new name and lose the content.
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            if watcher := _watcher.get():
                with watching_writes(None):
                    watcher(path, checksum(partial))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from error


@contextmanager
def watching_writes(watcher: Callable[[Path, str], None] | None) -> Iterator[None]:
    """Call ``watcher`` with the path and checksum of each file of :func:`atomic_path`, just before it appears."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def claiming(folder: Path) -> Iterator[None]:
    """Keep other runs out of ``folder``, and clear up after a killed one. A killed process loses its claim."""
    # Waiting a little lets the loading workers of a killed process, which share its lock, notice and end.
    lock = FileLock(folder / ".lock", timeout=_LOCK_SECONDS, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(
            f"{folder}: another run is writing there. Wait for it, stop it, or choose another --output_dir."
        ) from error
    except OSError as error:
        raise _unwritable(folder, error) from error
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()


def remove_partial_files(folder: Path) -> None:
    """Remove what a killed process was still writing."""
    with suppress(OSError):
        for path in folder.glob(f"{_PARTIAL}??????.*"):
            path.unlink()


def checksum(path: Path) -> str:
    """SHA-256, as ``sha256sum`` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot be written ({error}). Choose a writable output_dir.")

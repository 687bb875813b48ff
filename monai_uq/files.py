"""Writing files so that an interruption never leaves half of one, and telling whether they have changed."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from monai_uq.errors import InputError

_PARTIAL = ".partial"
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
        raise InputError(f"{path}: cannot be written ({error}). Choose a writable output_dir.") from error


@contextmanager
def watching_writes(watcher: Callable[[Path, str], None] | None) -> Iterator[None]:
    """Call ``watcher`` with the path and checksum of each file of :func:`atomic_path`, just before it appears."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def remove_partial_files(folder: Path) -> None:
    """Remove what a killed process was still writing."""
    with suppress(OSError):
        for path in folder.glob(f"{_PARTIAL}??????.*"):
            path.unlink()


def checksum(path: Path) -> str:
    """SHA-256, as ``sha256sum`` prints it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

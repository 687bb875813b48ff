"""Writing files so that an interruption never leaves half of one, and telling whether they have changed.

These steps replace whatever is there. Anything that goes into a user's folder takes them through ``io.writer``.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from monai_uq.base.errors import InputError, WriteError
from monai_uq.base.plain import from_plain

_PARTIAL = ".partial"
_LOCK_SECONDS = 10
_Stored = TypeVar("_Stored")


@contextmanager
def partial_path(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside ``path``, with the same ending. It is on the disk if the block succeeds, else gone."""
    partial = path.with_name(f"{_PARTIAL}{secrets.token_hex(3)}.{path.name}")
    with naming_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            # Otherwise a power cut can keep the new name and lose the content.
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same ending, which replaces ``path`` once the block has succeeded."""
    with partial_path(path) as partial:
        yield partial
    with naming_write_errors(path):
        try:
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def store_json(content: object, path: Path, indent: int | None = 1) -> None:
    """Write a record that only we read, in place of any earlier one."""
    with atomic_path(path) as partial:
        partial.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")


def read_versioned(path: Path, version: int, kind: type[_Stored]) -> _Stored | None:
    """Return a JSON document of ours as this type, or None if it is missing, damaged or of another format."""
    try:
        content = json.loads(path.read_bytes())
        return from_plain(content, kind) if content["format_version"] == version else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


@contextmanager
def naming_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"{path}: cannot be written ({error}). Choose a writable output_dir with room.") from error


@contextmanager
def claiming(folder: Path, shard: int | None = None) -> Iterator[None]:
    """Keep other runs out of ``folder``, and clear up after a killed one. A killed process loses its claim.

    A ``shard`` keeps out only a whole run, and another of its own number.
    """
    own = folder / (".lock" if shard is None else f".lock_{shard}")
    with naming_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with _locked(own):
        for other in folder.glob(".lock_*") if shard is None else [folder / ".lock"]:
            with _locked(other):
                pass
        remove_partial_files(folder)
        yield


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    # Waiting a little lets the loading workers of a killed process, which share its lock, notice and end.
    lock = FileLock(path, timeout=_LOCK_SECONDS, thread_local=False)
    with naming_write_errors(path.parent):
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(
                f"{path.parent}: another run is writing there. Wait for it, stop it, or choose another --output_dir."
            ) from error
    try:
        yield
    finally:
        lock.release()


def remove_partial_files(folder: Path) -> None:
    """Remove what a killed process was still writing."""
    with suppress(OSError):
        for path in folder.glob(f"{_PARTIAL}??????.*"):
            path.unlink()


def checksum(path: Path) -> str:
    """Return a file's SHA-256, as ``sha256sum`` prints it."""
    sha256 = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            sha256.update(block)
    return sha256.hexdigest()

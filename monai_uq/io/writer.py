"""The one writer. It replaces our own outputs, and never an input or a file that we did not write.

A run first hands every path that it will write to :func:`require_free`. Each file then goes through
:func:`new_file`, which checks again. Within :func:`writing_case`, the files appear together or not at all.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from monai_uq.base.errors import InputError, WriteError
from monai_uq.base.files import checksum, naming_write_errors, partial_path, remove_partial_files
from monai_uq.io.marks import Mark, mark_of
from monai_uq.io.receipts import Receipt

logger = logging.getLogger(__name__)

# Gives a hidden path that becomes the file once it is complete, as ``new_file`` does.
NewFile = Callable[[Path], AbstractContextManager[Path]]

# File systems take 255 bytes a name, and a file that is being written or was set aside has up to 16 more.
_MAX_NAME_BYTES = 239

_inputs: ContextVar[frozenset[tuple[int, int]]] = ContextVar("inputs", default=frozenset())
# Of the case that is being written: the hidden file that will become each path.
_waiting: ContextVar[dict[Path, Path] | None] = ContextVar("waiting", default=None)
_noted: ContextVar[dict[Path, str] | None] = ContextVar("noted", default=None)


@contextmanager
def protecting(inputs: Iterable[Path | str]) -> Iterator[None]:
    """Keep these files from being replaced or removed within the block, even if we wrote them."""
    identities = {identity for identity in map(_identity, inputs) if identity}
    token = _inputs.set(_inputs.get() | identities)
    try:
        yield
    finally:
        _inputs.reset(token)


def is_input(path: Path) -> bool:
    return _identity(path) in _inputs.get()


def require_free(paths: Iterable[Path], receipt: Receipt | None = None) -> None:
    """Refuse unless each path is new or holds an output of ours. ``receipt`` is that of their case, if any."""
    receipts: dict[Path, Receipt] = {}
    for path in (path.absolute() for path in paths):
        if not os.path.lexists(path):
            _require_folder(path.parent)
            continue
        if receipt is None and path.parent not in receipts:
            receipts[path.parent] = Receipt(path.parent)
        _require_ours(path, receipt or receipts[path.parent])


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same ending. It becomes ``path`` after the block, or with the rest of its case."""
    path, waiting = path.absolute(), _waiting.get()
    _require_short_name(path)
    with partial_path(path) as partial:
        yield partial
    if waiting is not None:
        if path in waiting:
            waiting[path].unlink()
        waiting[path] = partial
        return
    try:
        _put_in_place({path: partial}, Receipt(path.parent))
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_case(output_dir: Path, case: str, scan: Sequence[str] = ()) -> Iterator[None]:
    """Keep the case's earlier files until all those of the block are written. Nested blocks are one.

    Args:
        scan: from ``Origin.claim``, so that a later run can tell whose files these are.
    """
    if _waiting.get() is not None:
        yield
        return
    receipt, waiting = Receipt(output_dir, case), dict[Path, Path]()
    _require_short_name(receipt.path)
    receipt.scan = list(scan)
    for folder in {path.parent for path in receipt.checksums} | {receipt.output_dir / case}:
        if folder != receipt.output_dir:
            remove_partial_files(folder)
    token = _waiting.set(waiting)
    try:
        yield
        _put_in_place(waiting, receipt)
    finally:
        _waiting.reset(token)
        for partial in waiting.values():
            partial.unlink(missing_ok=True)
        with suppress(OSError):
            (receipt.output_dir / case).rmdir()


@contextmanager
def noting_writes() -> Iterator[dict[Path, str]]:
    """Yield the checksum of each file that has appeared within the block."""
    noted: dict[Path, str] = {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def adopt(checksums: Mapping[Path, str]) -> None:
    """Enter tables that another record vouches for into their folders' receipts."""
    for path, sha256 in checksums.items():
        receipt = Receipt(path.parent)
        if path.is_file() and path.absolute() not in receipt.checksums:
            receipt.save(receipt.checksums | {path.absolute(): [sha256]})


def _put_in_place(partials: Mapping[Path, Path], receipt: Receipt) -> None:
    """Give hidden files their names, enter them in the receipt, and set aside any file that may hold corrections."""
    new = {path: checksum(partial) for path, partial in partials.items()}
    old = {path: checksum(path) for path in partials if path.is_file()}
    changing = [path for path in partials if old.get(path) != new[path]]
    require_free(changing, receipt)
    # A lone result, such as a figure, needs no receipt, which would litter the user's folder.
    listed = [path for path in partials if receipt.case or path in receipt.checksums or not _is_result(partials[path])]
    earlier = receipt.checksums
    if listed:
        # Entered before they appear, so that the files of a run that is killed now are still known.
        receipt.save(earlier | {path: [*earlier.get(path, ()), new[path]] for path in listed})
    for path in changing:
        with naming_write_errors(path):
            if path in old and _may_hold_edits(path, old[path], earlier):
                kept = path.replace(path.with_name(f"{path.name}.edited_{old[path][:8]}"))
                logger.warning("%s: may have been corrected since it was written, and is now %s.", path, kept.name)
            partials[path].replace(path)
    # The files are in place, and a receipt that also lists their earlier checksums does no harm.
    with suppress(WriteError):
        if listed:
            receipt.save(earlier | {path: [new[path]] for path in listed})
    noted = _noted.get()
    if noted is not None:
        noted.update(new)


def _require_ours(path: Path, receipt: Receipt) -> None:
    if is_input(path):
        raise InputError(f"{path}: is an input of this run, and an output would replace it. Choose another output_dir.")
    fix = "Move it away, or choose another output_dir."
    if path.is_symlink() or not path.is_file() or not (path in receipt.checksums or mark_of(path)):
        raise InputError(f"{path}: is not an output of monai_uq, and one would replace it. {fix}")
    # A case's corrected file is kept under another name. A table that was worked on is still in use under its own.
    if receipt.case is None and path in receipt.checksums and checksum(path) not in receipt.checksums[path]:
        raise InputError(f"{path}: has been changed since monai_uq wrote it, and would be replaced. {fix}")


def _require_short_name(path: Path) -> None:
    if len(os.fsencode(path.name)) > _MAX_NAME_BYTES:
        raise InputError(f"{path}: this name is too long for a file. Give the case one of under 200 characters.")


def _require_folder(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"{nearest}: is no folder, so outputs cannot be written in it. Choose another output_dir.")


def _may_hold_edits(path: Path, sha256: str, checksums: Mapping[Path, list[str]]) -> bool:
    return sha256 not in checksums[path] if path in checksums else not _is_result(path)


def _is_result(path: Path) -> bool:
    return mark_of(path) is Mark.RESULT


def _identity(path: Path | str) -> tuple[int, int] | None:
    """Return what a file has under any name, such as a link, or other capitals where the file system ignores them."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino

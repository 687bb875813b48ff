"""Knowing a scan by its voxels, which survives renaming and names nobody."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from monai_uq.io.arrays import BLOCK_VOXELS
from monai_uq.io.formats import FileState, state_of

FINGERPRINT_KEY = "fingerprint"

# A run asks several times for that of each file and phase, and must not read the scan again for it.
_remembered: dict[tuple[FileState, int | None], str] = {}


def fingerprint(image: torch.Tensor) -> str:
    """Return the SHA-256 of the values of an image's first channel that are not 0, as float32 in rising order.

    It is the same in any format, with the axes in any order and direction, and with any margin of zeros.
    """
    channel, digest = image.as_subclass(torch.Tensor)[0].detach().cpu(), hashlib.sha256()
    values = (channel if channel.dtype in (torch.uint8, torch.int16) else channel.float()).numpy()
    for block in _sorted_without_zeros(values.ravel(order="K")):
        digest.update(np.ascontiguousarray(block, dtype="<f4").data)
    return digest.hexdigest()


def remember(path: Path, phase: int | None, scan: str) -> None:
    """Keep the fingerprint of a file, or of one ``phase`` of it, until the file changes."""
    _remembered[state_of(path), phase] = scan


def remembered(path: Path, phase: int | None) -> str | None:
    """Return the fingerprint of a file, or of one ``phase`` of it, if this process has it."""
    return _remembered.get((state_of(path), phase))


def report_id_of(scan: str) -> int:
    """Return the nine digits that stand for a scan with this fingerprint on a page."""
    return int(scan, 16) % (9 * 10**8) + 10**8


def _sorted_without_zeros(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield flat values in rising order, in blocks. Whole numbers are counted, which needs no copy of the scan."""
    if values.dtype == np.float32:
        values = values[values != 0]
        values.sort()
        yield values
        return
    lowest, highest = int(values.min()), int(values.max())
    levels, counts = np.arange(lowest, highest + 1, dtype=np.float32), np.zeros(highest + 1 - lowest, np.int64)
    for start in range(0, len(values), BLOCK_VOXELS):
        block = np.subtract(values[start : start + BLOCK_VOXELS], lowest, dtype=np.intp)
        counts += np.bincount(block, minlength=len(counts))
    counts[levels == 0] = 0
    ends = counts.cumsum()
    for start in range(0, ends[-1], BLOCK_VOXELS):
        yield np.repeat(levels, np.diff(ends.clip(start, start + BLOCK_VOXELS), prepend=start))

"""Holding a large image's voxels in few bytes, and changing the order in which they lie in memory."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

# So many voxels stay in the processor's cache while several steps work on them.
BLOCK_VOXELS = 1 << 18


def narrowest(values: np.ndarray, at_least: DTypeLike = np.uint8) -> np.ndarray:
    """Return real numbers as uint8 or int16 if that changes none of them, and otherwise as float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        for dtype in (np.uint8, np.int16):
            if np.can_cast(at_least, dtype):
                narrow = values.astype(dtype, copy=False)
                if np.can_cast(values.dtype, dtype) or np.array_equal(narrow, values):
                    return narrow
        return values.astype(np.float32, copy=False)


def join_blocks(blocks: Iterable[np.ndarray], size: int) -> np.ndarray:
    """Return flat blocks of ``size`` values in all as one array, in the type that :func:`narrowest` would give it."""
    values, filled = np.empty(size, np.uint8), 0
    for block in blocks:
        block = narrowest(block, values.dtype)
        if block.dtype != values.dtype:
            values, earlier = np.empty(size, block.dtype), values[:filled]
            values[:filled] = earlier
            del earlier
        values[filled : filled + len(block)] = block
        filled += len(block)
    return values


def in_c_order(volumes: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return an array (C, X, Y, Z) whose last axis is contiguous. A file has its first spatial axis so.

    Tile by tile, this takes a third to a tenth of the time that NumPy or torch need for a whole CT.
    """
    if volumes.flags.c_contiguous:
        return volumes.astype(dtype, copy=False)
    ordered, (_, num_x, num_y, num_z) = np.empty(volumes.shape, dtype), volumes.shape
    step = max(BLOCK_VOXELS // (num_x * num_z), 1)
    for target, source in zip(ordered, volumes, strict=True):
        for start in range(0, num_y, step):
            target[:, start : start + step] = source[:, start : start + step].copy(order="K")
    return ordered


def in_file_order(volumes: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return an array (C, X, Y, Z) whose voxels lie in memory as they do in a NIfTI file."""
    return in_c_order(volumes.swapaxes(1, 3), dtype).swapaxes(1, 3)


def places_in_file(voxels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return where the voxels at these flat indices into a grid (X, Y, Z) lie among those of a NIfTI file."""
    num_x, num_y, num_z = shape
    rows = voxels // num_z
    x = rows // num_y
    return ((voxels - rows * num_z) * num_y + rows - x * num_y) * num_x + x

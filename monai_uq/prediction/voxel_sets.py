"""Sets of voxels as flat indices in rising order. Their cost follows their number, however far they are scattered."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from monai_uq.base.regions import joined


def find_among(voxels: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of ``wanted``, whether it is one of ``voxels``, and its position there if so."""
    if not len(voxels):
        return np.zeros(len(wanted), dtype=bool), np.zeros(len(wanted), dtype=int)
    positions = np.searchsorted(voxels, wanted).clip(max=len(voxels) - 1)
    return voxels[positions] == wanted, positions


def group_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    """Return the flat indices at which each whole number but 0 stands."""
    groups = ndimage.value_indices(values.ravel(), ignore_value=0) if values.size else {}
    return {int(value): indices for value, (indices,) in groups.items()}


def count_boundary(voxels: np.ndarray, shape: Sequence[int]) -> int:
    """Count the voxels that lack a neighbour across one of their faces."""
    is_inner = np.ones(len(voxels), dtype=bool)
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        has_next, positions = find_among(voxels, voxels + stride)
        has_next &= voxels // stride % size < size - 1
        has_previous = np.zeros_like(has_next)
        has_previous[positions[has_next]] = True
        is_inner &= has_next & has_previous
    return len(voxels) - int(is_inner.sum())


def neighbours_of(voxels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return the voxels outside the set that share a face with it."""
    beside = []
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        position = voxels // stride % size
        beside += [voxels[position > 0] - stride, voxels[position < size - 1] + stride]
    return joined(side[~find_among(voxels, side)[0]] for side in beside)


def number_pieces(voxels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return, for each voxel, the number from 1 of its piece. Pieces touch at no corner."""
    if not len(voxels):
        return np.zeros(0, dtype=int)
    places = tuple(map(_without_gaps, np.unravel_index(voxels, shape)))
    mask = np.zeros([axis.max() + 1 for axis in places], dtype=bool)
    mask[places] = True
    return connected_pieces(mask)[0][places]


def connected_pieces(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """Number the pieces that touch at no corner from 1, and count them."""
    return ndimage.label(mask, np.ones((3,) * mask.ndim)) if mask.size else (np.zeros(mask.shape, dtype=int), 0)


def _without_gaps(indices: np.ndarray) -> np.ndarray:
    """Shrink each run of empty planes along one axis to one, so that a far speck does not widen the box."""
    is_filled = np.bincount(indices) > 0
    is_kept = is_filled | np.roll(is_filled, 1)
    return np.cumsum(is_kept)[indices] - 1

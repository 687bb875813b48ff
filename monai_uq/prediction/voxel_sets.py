"""Sets of voxels as flat indices in rising order. Their cost follows their number, however far they are scattered."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from monai_uq.base.regions import joined
from monai_uq.prediction.label_runs import LabelRuns


def find_among(voxels: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of ``wanted``, whether it is one of ``voxels``, and its position there if so."""
    if not len(voxels):
        return np.zeros(len(wanted), dtype=bool), np.zeros(len(wanted), dtype=int)
    positions = np.searchsorted(voxels, wanted).clip(max=len(voxels) - 1)
    return voxels[positions] == wanted, positions


def group_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    """Return the flat indices at which each whole number but 0 stands."""
    return LabelRuns.of(values).by_value() if values.size else {}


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
    return joined([neighbours_by_piece(voxels, np.zeros_like(voxels), shape)[0]])


def number_pieces(voxels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return, for each voxel, the number from 1 of its piece. Pieces touch at no corner."""
    if not len(voxels):
        return np.zeros(0, dtype=int)
    places = tuple(map(_without_gaps, np.unravel_index(voxels, shape)))
    mask = np.zeros([axis.max() + 1 for axis in places], dtype=bool)
    mask[places] = True
    return ndimage.label(mask, np.ones((3,) * mask.ndim))[0][places]


def split_into_pieces(voxels: np.ndarray, shape: Sequence[int]) -> list[np.ndarray]:
    """Return the flat indices of each piece, the largest first. Pieces touch at no corner."""
    pieces = group_by_value(number_pieces(voxels, shape))
    return sorted((voxels[positions] for positions in pieces.values()), key=len, reverse=True)


def neighbours_by_piece(
    voxels: np.ndarray, piece_of_voxel: np.ndarray, shape: Sequence[int], step: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels in no piece that lie ``step`` voxels from one along an axis, and which piece that is.

    The ``voxels`` may come in any order. A neighbour is returned once for each voxel that it lies beside.
    """
    in_order, neighbours, pieces = np.sort(voxels), [], []
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        position = voxels // stride % size
        for shift in (-step, step):
            beside = voxels + shift * stride
            is_outside = (position + shift >= 0) & (position + shift < size) & ~find_among(in_order, beside)[0]
            neighbours.append(beside[is_outside])
            pieces.append(piece_of_voxel[is_outside])
    return np.concatenate(neighbours), np.concatenate(pieces)


def _without_gaps(indices: np.ndarray) -> np.ndarray:
    """Shrink each run of empty planes along one axis to one, so that a far speck does not widen the box."""
    is_filled = np.bincount(indices) > 0
    is_kept = is_filled | np.roll(is_filled, 1)
    return np.cumsum(is_kept)[indices] - 1

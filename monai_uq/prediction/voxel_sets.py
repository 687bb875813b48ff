"""Sets of voxels as flat indices in rising order. Their cost follows their number, however far they are scattered."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from monai_uq.base.regions import joined
from monai_uq.base.voxel_runs import VoxelRuns, outermost
from monai_uq.prediction.label_runs import LabelRuns, indices_of_runs


def find_among(voxels: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of ``wanted``, whether it is one of ``voxels``, and its position there if so."""
    if not len(voxels):
        return np.zeros(len(wanted), dtype=bool), np.zeros(len(wanted), dtype=int)
    positions = np.searchsorted(voxels, wanted).clip(max=len(voxels) - 1)
    return voxels[positions] == wanted, positions


def positions_among(voxels: np.ndarray, some: np.ndarray) -> np.ndarray:
    """Return the positions in a set of ``some`` of its own voxels. Only the first of each run is searched for."""
    if not len(some):
        return some
    firsts = np.concatenate([[0], np.flatnonzero(some[1:] - some[:-1] != 1) + 1])
    return indices_of_runs(np.searchsorted(voxels, some[firsts]), np.diff(firsts, append=len(some)))


def group_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    """Return the flat indices at which each whole number but 0 stands."""
    return LabelRuns.of(values).by_value() if values.size else {}


def count_boundary(voxels: np.ndarray, shape: Sequence[int]) -> int:
    """Count the voxels that lack a neighbour across one of their faces."""
    if not len(voxels):
        return 0
    runs = VoxelRuns.of(voxels, shape).without_gaps()
    return int(np.count_nonzero(outermost(runs.in_box(*runs.bounds(margin=1)))))


def neighbours_of(voxels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return the voxels outside the set that share a face with it."""
    return joined([neighbours_by_piece(voxels, np.zeros_like(voxels), shape)[0]])


def number_pieces(voxels: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return, for each voxel, the number from 1 of its piece. Pieces touch at no corner."""
    if not len(voxels):
        return np.zeros(0, dtype=int)
    runs = VoxelRuns.of(voxels, shape).without_gaps()
    box = runs.bounds()
    numbers = ndimage.label(runs.in_box(*box), np.ones((3,) * len(shape)))[0]
    return np.repeat(numbers.ravel()[runs.starts_in_box(*box)], runs.lengths)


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
    if not len(voxels):
        return voxels, piece_of_voxel
    first, neighbours, pieces = voxels.min(), [], []
    # It has an entry for each flat index from the one before the first voxel to the one after the last.
    is_held, entries = np.zeros(voxels.max() - first + 3, dtype=bool), voxels - first + 1
    is_held[entries] = True
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        for shift in (-step, step):
            at_rim = np.flatnonzero(~is_held.take(entries + shift * stride, mode="clip"))
            position = voxels[at_rim] // stride % size + shift
            at_rim = at_rim[(position >= 0) & (position < size)]
            neighbours.append(voxels[at_rim] + shift * stride)
            pieces.append(piece_of_voxel[at_rim])
    return np.concatenate(neighbours), np.concatenate(pieces)

"""How far two outlines lie apart. The figures equal those of MONAI's metrics.

They need only the distances up to the 95th percentile and the tolerance. Those are mostly a few voxels, and are found
by looking round each voxel of one boundary, nearest first, for the other. Only what is left is searched in a tree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.spatial import KDTree

from monai_uq.base.voxel_runs import VoxelRuns, outermost

# A header stores 1 mm as anything from 0.99999 to 1.00001, and a step of one such voxel is within a tolerance of 1 mm.
_HEADER_ROUNDING = 1e-4
_QUANTILE = np.float32(0.95)
# To look at so many voxels costs about as much as one search in a tree.
_NUM_NEIGHBOURS = 1000
_LOOKS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class _Neighbours:
    """The ``steps`` (N, axes) from a voxel to itself and to those nearest to it, by their rising ``distances`` (N,)."""

    spacing: tuple[float, ...]
    steps: np.ndarray
    distances: np.ndarray


def outline_scores(
    predicted: np.ndarray,
    true: np.ndarray,
    shape: Sequence[int],
    spacing: Sequence[float] | np.ndarray,
    tolerance: float,
) -> tuple[float, float]:
    """The HD95 and the surface Dice of two structures, given as flat indices into a grid of ``shape``.

    ``spacing``, ``tolerance`` and the HD95 share one unit. Both count the voxels of each boundary, whatever their area.
    Two empty structures agree fully. If only one is empty, the surface Dice is 0 and the HD95 is the grid's diagonal,
    which is worse than that of any outline, so that a miss cannot improve a mean.
    """
    # In a single slice every voxel would count as surface.
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not len(predicted) or not len(true):
        diagonal = math.hypot(*(shape[axis] * float(spacing[axis]) for axis in axes))
        return (diagonal, 0.0) if len(predicted) or len(true) else (0.0, 1.0)
    neighbours = _neighbours(tuple(float(spacing[axis]) for axis in axes) or (1.0,))
    runs = [VoxelRuns.of(voxels, [shape[axis] for axis in axes] or [1]) for voxels in (predicted, true)]
    margin = neighbours.steps.max(axis=0).clip(min=1)
    corner = np.minimum(*(own.firsts.min(axis=1) for own in runs)) - margin
    size = np.maximum(*(own.lasts.max(axis=1) for own in runs)) + margin + 1 - corner
    boundaries = [outermost(own.in_box(corner, size)) for own in runs]
    reach = np.float32(tolerance * (1 + _HEADER_ROUNDING))
    both_ways = [_distances(own, other, neighbours, reach) for own, other in (boundaries, boundaries[::-1])]
    num_within = sum(np.count_nonzero(distances <= reach) for distances in both_ways)
    return max(map(_quantile, both_ways)), float(np.float32(num_within) / np.float32(sum(map(len, both_ways))))


@lru_cache(maxsize=16)
def _neighbours(spacing: tuple[float, ...]) -> _Neighbours:
    # The box grows on its narrowest side until it holds enough voxels. Only a ball within it is complete.
    reaches = np.ones(len(spacing), dtype=int)
    while np.prod(2 * reaches + 1) < 2 * _NUM_NEIGHBOURS:
        reaches[((reaches + 1) * spacing).argmin()] += 1
    steps = np.indices(2 * reaches + 1).reshape(len(spacing), -1).T - reaches
    distances = np.linalg.norm(steps * spacing, axis=1)
    nearest = np.argsort(distances)[: np.count_nonzero(distances < ((reaches + 1) * spacing).min())]
    return _Neighbours(spacing, steps[nearest], distances[nearest].astype(np.float32))


def _distances(own: np.ndarray, other: np.ndarray, neighbours: _Neighbours, reach: np.float32) -> np.ndarray:
    """Return the distances from one boundary's voxels to another boundary, in rising order.

    Those that lie beyond both the quantile and ``reach`` may be given as infinite.
    """
    waiting, is_other = np.flatnonzero(own), other.ravel()
    offsets = neighbours.steps @ np.array(other.strides)
    num_spared = len(waiting) - 1 - math.ceil(_rank(len(waiting)))
    counts, num_tried = np.zeros(len(offsets), dtype=int), 0
    while len(waiting) and num_tried < len(offsets):
        if len(waiting) <= num_spared and neighbours.distances[num_tried] > reach:
            return np.repeat(np.append(neighbours.distances, np.float32(np.inf)), np.append(counts, len(waiting)))
        tried = offsets[num_tried : num_tried + min(max(_LOOKS_AT_ONCE // len(waiting), 4), 2 * num_tried + 1)]
        hits = is_other.take(tried[:, None] + waiting)
        has_hit = hits.any(axis=0)
        counts[num_tried : num_tried + len(tried)] = np.bincount(hits[:, has_hit].argmax(axis=0), minlength=len(tried))
        waiting, num_tried = waiting[~has_hit], num_tried + len(tried)
    near = np.repeat(neighbours.distances, counts)
    if not len(waiting):
        return near
    points, targets = (
        np.column_stack(np.unravel_index(voxels, own.shape)) * neighbours.spacing
        for voxels in (waiting, np.flatnonzero(other))
    )
    far = KDTree(targets, leafsize=32, balanced_tree=False).query(points)[0]
    return np.concatenate([near, np.sort(far).astype(np.float32)])


def _rank(count: int) -> np.float32:
    """Return the place of the quantile among so many sorted values, as ``torch.quantile`` rounds it."""
    return _QUANTILE * np.float32(count - 1)


def _quantile(distances: np.ndarray) -> float:
    rank = _rank(len(distances))
    low, high = torch.from_numpy(distances[[math.floor(rank), math.ceil(rank)]])
    return torch.lerp(low, high, float(rank % 1)).item()

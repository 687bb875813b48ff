"""Exact distances from some voxels to the nearest of others, where most of them lie close.

Each voxel looks round itself, nearest first. Only those that find nothing are searched in a tree. So the cost follows
the voxels that are asked about, and not the volume of their box, as that of a distance transform does.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.spatial import KDTree

from monai_uq.base.voxel_runs import outermost

# To look at so many voxels costs about as much as one search in a tree.
_NUM_NEIGHBOURS = 1000
_LOOKS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Neighbourhood:
    """A ball of voxels round one of them.

    Attributes:
        steps: (N, axes), to each of them, beginning with the centre itself.
        distances: (N,), their lengths in the unit of the ``spacing``, in rising order.
        margin: (axes,), the voxels that must lie empty between the masks and the sides of their array.
    """

    spacing: tuple[float, ...]
    steps: np.ndarray
    distances: np.ndarray
    margin: np.ndarray

    def distances_to(
        self, targets: np.ndarray, voxels: np.ndarray, num_spared: int = 0, spared_beyond: float = 0.0
    ) -> np.ndarray:
        """Return the distance (N,) to the nearest of the ``targets``, a mask, from each of these flat indices into it.

        Up to ``num_spared`` of the greatest distances may be given as infinite, if they exceed ``spared_beyond``.
        """
        is_target, offsets = targets.ravel(), self.steps @ _strides(targets.shape)
        distances, waiting, num_tried = np.full(len(voxels), np.inf), np.arange(len(voxels)), 0
        while len(waiting) and num_tried < len(offsets):
            if len(waiting) <= num_spared and self.distances[num_tried] > spared_beyond:
                return distances
            count = min(max(_LOOKS_AT_ONCE // len(waiting), 4), 2 * num_tried + 1, len(offsets) - num_tried, 255)
            hits = is_target.take(offsets[num_tried : num_tried + count, None] + voxels[waiting])
            # The first hit, counted from the end, or 0. This is many times as fast as argmax along that axis.
            from_end = (hits.view(np.uint8) * np.arange(count, 0, -1, dtype=np.uint8)[:, None]).max(axis=0)
            found, num_tried = np.flatnonzero(from_end), num_tried + count
            distances[waiting[found]] = self.distances[num_tried - from_end[found].astype(int)]
            waiting = waiting[from_end == 0]
        if len(waiting) and is_target.any():
            own, theirs = (
                np.column_stack(np.unravel_index(flat, targets.shape))
                for flat in (voxels[waiting], np.flatnonzero(outermost(targets)))
            )
            nearest = KDTree(theirs * self.spacing, leafsize=32, balanced_tree=False).query(own * self.spacing)[1]
            distances[waiting] = np.linalg.norm((own - theirs[nearest]) * self.spacing, axis=1)
        return distances


@lru_cache(maxsize=16)
def neighbourhood(spacing: tuple[float, ...]) -> Neighbourhood:
    """Return the ball of about a thousand voxels of this size."""
    # A box grows on its narrowest side until it holds twice as many. Only a ball within it is complete.
    margin = np.ones(len(spacing), dtype=int)
    while math.prod(2 * margin + 1) < 2 * _NUM_NEIGHBOURS:
        margin[((margin + 1) * spacing).argmin()] += 1
    steps = np.indices(2 * margin + 1).reshape(len(spacing), -1).T - margin
    distances = np.linalg.norm(steps * spacing, axis=1)
    nearest = np.argsort(distances)[: np.count_nonzero(distances < ((margin + 1) * spacing).min())]
    return Neighbourhood(spacing, steps[nearest], distances[nearest], margin)


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

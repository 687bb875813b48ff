"""A set of voxels as its unbroken runs along the last axis. A solid organ has far fewer of those than voxels."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from typing_extensions import Self


@dataclass(frozen=True)
class VoxelRuns:
    """The runs of a set of voxels, in the order of their flat indices.

    Attributes:
        shape: of the grid.
        axis: along which they run. That is the last one with more than one voxel.
        firsts: the indices (axes, N) of each run's first voxel.
        lengths: (N,), in voxels.
    """

    shape: tuple[int, ...]
    axis: int
    firsts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, voxels: np.ndarray, shape: Sequence[int]) -> Self:
        """Return the runs of one or more flat indices in rising order."""
        axis = max((axis for axis, size in enumerate(shape) if size > 1), default=0)
        size, starts = shape[axis], np.flatnonzero(voxels[1:] - voxels[:-1] != 1) + 1
        starts = np.concatenate([[0], starts])
        lengths = np.diff(starts, append=len(voxels))
        # A stretch of flat indices may go on from the end of one row to the start of the next.
        to_row_end = size - voxels[starts] % size
        if (num_crossed := (lengths - to_row_end + size - 1) // size).any():
            nth = np.arange(num_crossed.sum()) - np.repeat(num_crossed.cumsum() - num_crossed, num_crossed)
            starts = np.sort(np.concatenate([starts, np.repeat(starts + to_row_end, num_crossed) + nth * size]))
            lengths = np.diff(starts, append=len(voxels))
        return cls(tuple(shape), axis, np.array(np.unravel_index(voxels[starts], shape)), lengths)

    @cached_property
    def lasts(self) -> np.ndarray:
        """The indices (axes, N) of each run's last voxel."""
        lasts = self.firsts.copy()
        lasts[self.axis] += self.lengths - 1
        return lasts

    def in_box(self, corner: np.ndarray, size: Sequence[int]) -> np.ndarray:
        """Return the voxels as a mask of this ``size``, which holds them all and begins at the index ``corner``."""
        starts = np.ravel_multi_index(tuple(self.firsts - corner[:, None]), size)
        bounds = np.concatenate([[0], np.column_stack([starts, starts + self.lengths]).ravel(), [math.prod(size)]])
        is_run = np.zeros(len(bounds) - 1, dtype=bool)
        is_run[1::2] = True
        return np.repeat(is_run, bounds[1:] - bounds[:-1]).reshape(size)

    def sections(self, axis: int) -> np.ndarray:
        """Return the number of voxels in each of the grid's slices across an axis."""
        size, firsts = self.shape[axis], self.firsts[axis]
        if axis != self.axis:
            return np.bincount(firsts, self.lengths, size).astype(int)
        changes = np.bincount(firsts, minlength=size + 1) - np.bincount(firsts + self.lengths, minlength=size + 1)
        return np.cumsum(changes)[:size]

    def in_slice(self, axis: int, index: int) -> np.ndarray:
        """Return whether each run has a voxel in one slice."""
        return (self.firsts[axis] <= index) & (index <= self.lasts[axis])

    def pieces(self) -> np.ndarray:
        """Return, for each run, the number from 0 of its piece. Pieces touch at no corner."""
        # With a spare voxel at the end of each axis, no step leads from one edge of the grid to the other.
        padded = np.add(self.shape, 1)[: self.axis + 1]
        firsts = np.ravel_multi_index(tuple(self.firsts[: self.axis + 1]), tuple(padded))
        lasts, strides = firsts + self.lengths - 1, np.cumprod(padded[::-1])[-2::-1]
        count, runs, neighbours = len(firsts), [np.zeros(0, dtype=int)], [np.zeros(0, dtype=int)]
        for steps in itertools.product((-1, 0, 1), repeat=self.axis):
            if steps > (0,) * self.axis:
                shift = int(np.dot(steps, strides))
                starts = np.searchsorted(lasts, firsts + shift - 1)
                counts = np.searchsorted(firsts, lasts + shift + 1, side="right") - starts
                runs.append(np.repeat(np.arange(count), counts))
                neighbours.append(np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum()))
        links = np.concatenate(runs), np.concatenate(neighbours)
        graph = sparse.coo_array((np.ones(len(links[0]), dtype=bool), links), shape=(count, count))
        return connected_components(graph, directed=False)[1]


def outermost(mask: np.ndarray) -> np.ndarray:
    """Return which voxels of a mask lack a neighbour across one of their faces. None may touch the array's sides."""
    flat, inner = mask.ravel(), mask.flatten()
    for axis in range(mask.ndim):
        stride = math.prod(mask.shape[axis + 1 :])
        inner[stride:] &= flat[:-stride]
        inner[:-stride] &= flat[stride:]
    return np.not_equal(flat, inner, out=inner).reshape(mask.shape)

"""A set of voxels as its unbroken runs along the last axis. A solid organ has far fewer of those than voxels."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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

    def bounds(self, margin: np.ndarray | int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the corner and the size of the box that holds them with a margin. It may reach beyond the grid."""
        corner = self.firsts.min(axis=1) - margin
        return corner, self.lasts.max(axis=1) + margin + 1 - corner

    def starts_in_box(self, corner: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Return the flat index of each run's first voxel in a box that holds them all."""
        return np.ravel_multi_index(tuple(self.firsts - corner[:, None]), tuple(size))

    def in_box(self, corner: np.ndarray, size: np.ndarray) -> np.ndarray:
        """Return the voxels as a mask that fills a box which holds them all."""
        if (size[self.axis + 1 :] > 1).any():
            # A margin across a single slice would come between the voxels of a run.
            is_flat = np.arange(len(size)) > self.axis
            margins = np.column_stack([-corner, size + corner - 1]) * is_flat[:, None]
            return np.pad(self.in_box(np.where(is_flat, 0, corner), np.where(is_flat, 1, size)), margins)
        starts = self.starts_in_box(corner, size)
        ends = np.concatenate([[0], np.column_stack([starts, starts + self.lengths]).ravel(), [size.prod()]])
        is_run = np.zeros(len(ends) - 1, dtype=bool)
        is_run[1::2] = True
        return np.repeat(is_run, ends[1:] - ends[:-1]).reshape(size)

    def without_gaps(self) -> Self:
        """Return them with each stretch of empty slices shrunk to one, so that a far speck does not widen their box."""
        firsts = []
        for axis, indices in enumerate(self.firsts):
            is_kept = self.sections(axis) > 0
            is_kept[1:] |= is_kept[:-1]
            firsts.append(np.cumsum(is_kept)[indices] - 1)
        return replace(self, firsts=np.array(firsts))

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
        steps = [own for own in itertools.product((-1, 0, 1), repeat=self.axis) if own > (0,) * self.axis]
        shifts = np.array([np.dot(own, strides) for own in steps], dtype=int)[:, None]
        # For each run and each later row beside its own, the runs there that it touches follow each other.
        starts = np.searchsorted(lasts, firsts + shifts - 1).T.ravel()
        counts = np.searchsorted(firsts, lasts + shifts + 1, side="right").T.ravel() - starts
        ends = np.concatenate([[0], counts.cumsum()])
        touched = np.repeat(starts - ends[:-1], counts) + np.arange(ends[-1])
        of_runs = ends[np.arange(len(firsts) + 1) * len(steps)]
        graph = sparse.csr_array((np.ones(len(touched)), touched, of_runs), shape=(len(firsts),) * 2)
        return connected_components(graph, directed=False)[1]


def outermost(mask: np.ndarray) -> np.ndarray:
    """Return which voxels of a mask lack a neighbour across one of their faces. The array's sides must be all alike."""
    flat, inner = mask.ravel(), mask.flatten()
    for axis in range(mask.ndim):
        stride = math.prod(mask.shape[axis + 1 :])
        inner[stride:] &= flat[:-stride]
        inner[:-stride] &= flat[stride:]
    return np.not_equal(flat, inner, out=inner).reshape(mask.shape)

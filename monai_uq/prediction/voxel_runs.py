"""A set of voxels as its unbroken runs along the last axis. A solid organ has far fewer of those than voxels."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from typing_extensions import Self


@dataclass(frozen=True)
class VoxelRuns:
    """The runs of a set of voxels, in the order of their flat indices.

    Attributes:
        shape: of the grid, with three axes.
        axis: along which they run. That is the last one with more than one voxel.
        firsts: the indices (3, N) of each run's first voxel.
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
        is_first = np.ones(len(voxels), dtype=bool)
        is_first[1:] = (np.diff(voxels) > 1) | (voxels[1:] % shape[axis] == 0)
        starts = np.flatnonzero(is_first)
        return cls(
            tuple(shape), axis, np.array(np.unravel_index(voxels[starts], shape)), np.diff(starts, append=len(voxels))
        )

    @property
    def lasts(self) -> np.ndarray:
        """The indices (3, N) of each run's last voxel."""
        return self.firsts + np.eye(3, dtype=int)[:, [self.axis]] * (self.lengths - 1)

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

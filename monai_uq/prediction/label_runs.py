"""A label as its runs of equal values, of which a CT's has under a hundredth as many as voxels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from typing_extensions import Self

from monai_uq.base.regions import Voxels
from monai_uq.io.arrays import BLOCK_VOXELS


@dataclass(frozen=True)
class LabelRuns:
    """The stretches of an array's flat indices over which it has one value.

    Attributes:
        starts: (N,), the flat index at which each run begins, in rising order. It lasts until the next begins.
        values: (N,), of each run.
    """

    shape: tuple[int, ...]
    starts: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, label: np.ndarray) -> Self:
        """Return the runs of an array with one or more voxels, in one pass however those lie in memory."""
        rows = np.atleast_2d(label.squeeze())
        firsts, lasts = rows[..., 0].ravel(), rows[..., -1].ravel()
        between_rows = (np.flatnonzero(firsts[1:] != lasts[:-1]) + 1) * rows.shape[-1]
        # An image that is mistaken for a label has as many runs as voxels, so they get few bytes and come in blocks.
        dtype = np.min_scalar_type(label.size)
        starts = np.concatenate([own.astype(dtype) for own in chain([np.append(0, between_rows)], _changes(rows))])
        starts.sort()
        blocks = np.split(starts, range(BLOCK_VOXELS, len(starts), BLOCK_VOXELS))
        return cls(label.shape, starts, np.concatenate([rows[np.unravel_index(own, rows.shape)] for own in blocks]))

    def as_array(self) -> np.ndarray:
        """Return the label itself."""
        return np.repeat(self.values, self._lengths()).reshape(self.shape)

    def by_value(self) -> Voxels:
        """Return the flat indices at which each whole number but 0 stands."""
        marked = np.flatnonzero(self.values)
        marked = marked[np.argsort(self.values[marked], kind="stable")]
        if not len(marked):
            return {}
        values, lengths = self.values[marked], self._lengths()[marked]
        voxels = indices_of_runs(self.starts[marked].astype(np.intp), lengths)
        lasts = np.flatnonzero(np.append(values[1:] != values[:-1], True))
        return dict(zip(map(int, values[lasts]), np.split(voxels, lengths.cumsum()[lasts[:-1]]), strict=True))

    def _lengths(self) -> np.ndarray:
        return np.diff(self.starts.astype(np.intp), append=math.prod(self.shape))


def indices_of_runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the flat indices of one or more runs, none of which is empty, one after the other."""
    steps = np.ones(lengths.sum(), dtype=np.intp)
    steps[0], steps[lengths[:-1].cumsum()] = starts[0], np.diff(starts) - lengths[:-1] + 1
    return steps.cumsum(out=steps)


def _changes(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, slab by slab, the flat indices of the voxels that differ from the one before along the last axis."""
    in_memory = np.argsort(np.negative(np.abs(rows.strides)), kind="stable")
    before, after = rows[..., :-1].transpose(in_memory), rows[..., 1:].transpose(in_memory)
    if not after.size:
        return
    plane_size, in_grid = after[0].size, np.argsort(in_memory)
    step = max(4 * BLOCK_VOXELS // plane_size, 1)
    for start in range(0, len(after), step):
        changed = np.flatnonzero(before[start : start + step] != after[start : start + step])
        places = np.unravel_index(start * plane_size + changed, after.shape)
        yield np.ravel_multi_index([places[axis] for axis in in_grid], rows.shape) + 1

"""A label as its runs of equal values, of which a CT's has under a hundredth as many as voxels."""

import math
from dataclasses import dataclass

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
        starts = np.sort(np.concatenate([[0], between_rows, _changes_within_rows(rows)]))
        values = rows[np.unravel_index(starts, rows.shape)]
        return cls(label.shape, starts.astype(np.min_scalar_type(label.size)), values)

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


def _changes_within_rows(rows: np.ndarray) -> np.ndarray:
    """Return, in any order, the flat indices of the voxels that differ from the one before along the last axis."""
    in_memory = np.argsort(np.negative(np.abs(rows.strides)), kind="stable")
    before, after = rows[..., :-1].transpose(in_memory), rows[..., 1:].transpose(in_memory)
    if not after.size:
        return np.zeros(0, dtype=np.intp)
    slab_size = after[0].size
    step = max(BLOCK_VOXELS // slab_size, 1)
    changes = [
        start * slab_size + np.flatnonzero(before[start : start + step] != after[start : start + step])
        for start in range(0, len(after), step)
    ]
    places = np.unravel_index(np.concatenate(changes), after.shape)
    return np.ravel_multi_index([places[axis] for axis in np.argsort(in_memory)], rows.shape) + 1

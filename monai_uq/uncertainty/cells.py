"""A coarse grid of cells over a box of voxels, on which a smooth field costs little however large the box is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage
from typing_extensions import Self

from monai_uq.base.regions import Box

# In cells along each axis. A field is brought back to the voxels tile by tile, where it matters.
_TILE = 8


@dataclass(frozen=True)
class Cells:
    """Blocks of ``strides`` voxels along each axis, which cover a grid of that ``shape``."""

    shape: tuple[int, ...]
    strides: np.ndarray

    @classmethod
    def at_most(cls, count: int, shape: Sequence[int], spacing: np.ndarray) -> Self:
        """Return the finest cells, as near to cubes as can be, of which there are at most so many."""
        strides = np.ones(len(shape), dtype=int)
        while math.prod(np.ceil(np.divide(shape, strides))) > count:
            strides[np.argmin(np.where(strides < shape, strides * spacing, np.inf))] += 1
        return cls(tuple(shape), strides)

    @property
    def centres(self) -> list[np.ndarray]:
        """The middle of each cell along each axis, as an index of the voxels."""
        return [np.arange(0, size, step) + (step - 1) / 2 for size, step in zip(self.shape, self.strides, strict=True)]

    def pooled(self, mask: np.ndarray, combine: np.ufunc) -> np.ndarray:
        """Return one value for each cell, which ``combine`` makes of its voxels, such as ``np.logical_or``."""
        # The axis with the longest steps in memory is the quickest to pool, and leaves less for the others.
        for axis in np.argsort(mask.strides)[::-1]:
            rows, stride = np.moveaxis(mask, axis, 0), self.strides[axis]
            pooled = rows[::stride].copy(order="K")
            for offset in range(1, stride):
                part = rows[offset::stride]
                combine(pooled[: len(part)], part, out=pooled[: len(part)])
            mask = np.moveaxis(pooled, 0, axis)
        return mask

    def at(self, field: np.ndarray, voxels: np.ndarray) -> np.ndarray:
        """Return a field (*cells) at voxels (N, axes), by linear interpolation."""
        places = (voxels - (self.strides - 1) / 2) / self.strides
        return ndimage.map_coordinates(field, places.T, output=float, order=1, mode="nearest")

    def where_above(self, field: np.ndarray, level: float) -> Iterator[tuple[Box, np.ndarray]]:
        """Yield disjoint boxes that hold every voxel where a field (*cells) exceeds a level, and the field in each."""
        if (self.strides == 1).all():
            yield tuple(slice(0, size) for size in self.shape), field
            return
        may_exceed = ndimage.maximum_filter(field > level, 3)
        # Each row interpolates one voxel between the cells.
        weights = [
            (1 - np.abs(np.arange(size).clip(centres[0], centres[-1])[:, None] - centres) / stride).clip(min=0)
            for size, centres, stride in zip(self.shape, self.centres, self.strides, strict=True)
        ]
        for corner in product(*(range(0, size, _TILE) for size in field.shape)):
            if not may_exceed[tuple(slice(start, start + _TILE) for start in corner)].any():
                continue
            box = tuple(
                slice(start * step, (start + _TILE) * step) for start, step in zip(corner, self.strides, strict=True)
            )
            with_rim = tuple(slice(max(start - 1, 0), start + _TILE + 1) for start in corner)
            fine = field[with_rim]
            for along_axis, voxels, cells in zip(weights, box, with_rim, strict=True):
                # This takes the first axis and puts the result last, so the axes end in their order.
                fine = np.tensordot(fine, along_axis[voxels, cells], (0, 1))
            yield box, fine

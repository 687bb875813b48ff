"""The grid on which a second opinion sees a scan, and the way back to the scan's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from nibabel.orientations import io_orientation
from scipy import ndimage
from torch.nn import functional
from typing_extensions import Self

from monai_uq.base.grid import Grid

# Slices that are this many times as thick as their pixels are wide are taken one at a time.
THICK = 2.5


@dataclass(frozen=True)
class WorkingGrid:
    """A scan's whole field of view, with the axes (slice, row, column) turned towards RAS, at another voxel size.

    Attributes:
        scan_shape: (X, Y, Z) as the file has it.
        axes: the file's axis behind each of the three.
        flipped: those of the three that run against the file's.
        shape: the voxels along each of the three.
    """

    scan_shape: tuple[int, ...]
    axes: tuple[int, ...]
    flipped: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, grid: Grid, spacing: Sequence[float] | None = None) -> Self:
        """Return a scan's grid at a ``spacing`` in mm or pixels. With two values, its slices stay as they are."""
        world_axes, signs = io_orientation(grid.affine).T
        along_ras = np.argsort(world_axes).tolist()
        slices = thick_axis(grid) if spacing is None or len(spacing) == 2 else None
        slices = along_ras[2] if slices is None else slices
        axes = [slices, *(axis for axis in along_ras if axis != slices)]
        shape = np.array(grid.shape)[axes]
        if spacing is not None:
            resampled = axes[-len(spacing) :]
            extent = (grid.spacing_or_pixels * grid.shape)[resampled]
            shape[-len(spacing) :] = (extent / spacing).round().clip(min=1)
        flipped = [place for place, axis in enumerate(axes) if signs[axis] < 0]
        return cls(tuple(grid.shape), tuple(axes), tuple(flipped), tuple(shape.tolist()))

    def take_image(self, image: torch.Tensor) -> torch.Tensor:
        """Resample an image (C, X, Y, Z) to (slices, C, rows, columns)."""
        # Interpolation would keep all the noise of the few voxels that it reads.
        mode = "area" if any(old >= 2 * new for old, new in self._sizes) else "trilinear"
        values = functional.interpolate(image[None], [new for _, new in self._sizes], mode=mode)[0]
        turned = values.permute(0, *(1 + axis for axis in self.axes)).flip([1 + place for place in self.flipped])
        return turned.movedim(0, 1).contiguous()

    def take_label(self, label: np.ndarray) -> np.ndarray:
        """Resample whole numbers (X, Y, Z) to (slices, rows, columns)."""
        nearest = [((np.arange(new) + 0.5) * old / new).astype(int) for old, new in self._sizes]
        return np.ascontiguousarray(np.flip(label[np.ix_(*nearest)].transpose(self.axes), self.flipped))

    def on_scan(self, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Interpolate a probability (slices, rows, columns), which is mostly 0, at the scan's voxels.

        Returns:
            The flat indices in rising order of the scan's voxels that lie in its non-zero ones, and their values.
        """
        values = np.flip(probability, self.flipped).transpose(np.argsort(self.axes))
        places = list(np.nonzero(values))
        if values.shape == self.scan_shape:
            return np.ravel_multi_index(places, self.scan_shape), values[tuple(places)]
        for axis, (old, new) in enumerate(self._sizes):
            # The scan's planes from firsts[n] up to firsts[n + 1] lie in the working plane n.
            firsts = np.searchsorted(((np.arange(old) + 0.5) * new / old).astype(int), np.arange(new + 1))
            counts = np.diff(firsts)[places[axis]]
            steps = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            places = [np.repeat(along, counts) for along in places]
            places[axis] = firsts[places[axis]] + steps
        voxels = np.sort(np.ravel_multi_index(places, self.scan_shape))
        places = list(np.unravel_index(voxels, self.scan_shape))
        positions = [(along + 0.5) * (new / old) - 0.5 for along, (old, new) in zip(places, self._sizes, strict=True)]
        return voxels, ndimage.map_coordinates(values, positions, order=1, mode="nearest")

    @property
    def _sizes(self) -> list[tuple[int, int]]:
        """Along each axis of the file, its number of voxels and this grid's."""
        return [(old, self.shape[self.axes.index(axis)]) for axis, old in enumerate(self.scan_shape)]


def thick_axis(grid: Grid) -> int | None:
    """Return the axis along which a scan is a stack of thick slices or a single one, or None for a true volume."""
    if min(grid.shape) == 1:
        return 2 - grid.shape[::-1].index(1)
    spacing = grid.spacing_or_pixels
    return int(spacing.argmax()) if spacing.max() > THICK * np.median(spacing) else None

"""A square of one slice, turned as radiologists read it, with positions in mm from its top left corner."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import io_orientation
from scipy.ndimage import map_coordinates

# By the world axis that the slice cuts: the world axes that run leftwards and upwards, and the letters of all sides.
_VIEWS = {2: (0, 1, "RLAP"), 1: (0, 2, "RLSI"), 0: (1, 2, "APSI")}
_MIN_MARGIN_MM = 6


def slice_axis(affine: np.ndarray, shape: tuple[int, ...]) -> int:
    """The axis of thick or single slices if there is one, otherwise the one nearest to head-to-foot."""
    spacing = voxel_sizes(affine)
    if min(shape) == 1:
        return int(np.argmin(shape))
    return int(spacing.argmax() if spacing.max() > 1.5 * np.median(spacing) else io_orientation(affine)[:, 0].argmax())


@dataclass(frozen=True)
class Plane:
    """Voxels of a grid. Pictures are (rows, columns).

    Attributes:
        affine: of the grid, to RAS mm.
        axis: of the grid, across the slice.
        index: of the slice.
        axes: of the grid, along the picture's rows and columns.
        voxels: the indices along these two, in the picture's order. They may lie beyond the grid.
        letters: of the left, right, top and bottom.
    """

    affine: np.ndarray
    axis: int
    index: int
    axes: tuple[int, int]
    voxels: tuple[np.ndarray, np.ndarray]
    letters: str

    @classmethod
    def around(cls, interest: np.ndarray, affine: np.ndarray, axis: int, index: int) -> Self:
        """The square that holds a mask (X, Y, Z) in this slice with a margin, or the whole slice if it is empty."""
        world, signs = io_orientation(affine).astype(int).T
        leftwards, upwards, letters = _VIEWS[world[axis]]
        axes = world.tolist().index(upwards), world.tolist().index(leftwards)
        inside = np.argwhere(np.take(interest, [index], axis))
        low, high = (inside.min(axis=0), inside.max(axis=0)) if len(inside) else (0, np.array(interest.shape) - 1)
        spacing = voxel_sizes(affine)
        side = ((high - low + 1) * spacing)[list(axes)].max()
        side += 2 * max(_MIN_MARGIN_MM, side / 5) * bool(len(inside))
        counts = np.round(side / spacing).clip(min=1).astype(int)
        starts = np.round((low + high + 1 - counts) / 2).astype(int)
        rows, columns = ((starts[side] + np.arange(counts[side]))[:: -signs[side]] for side in axes)
        return cls(affine, axis, index, axes, (rows, columns), letters)

    @property
    def pixel_mm(self) -> np.ndarray:
        """Width and height of a pixel."""
        return voxel_sizes(self.affine)[list(self.axes[::-1])]

    @property
    def size_mm(self) -> np.ndarray:
        return self.pixel_mm * [len(side) for side in self.voxels[::-1]]

    def picture(self, volume: np.ndarray, affine: np.ndarray | None = None, beyond: float = 0) -> np.ndarray:
        """Of a volume (X, Y, Z) on this grid, or interpolated from the grid of ``affine``."""
        indices = np.full((*map(len, self.voxels), 3), float(self.index))
        indices[..., self.axes[0]], indices[..., self.axes[1]] = self.voxels[0][:, None], self.voxels[1]
        if affine is not None:
            indices = apply_affine(np.linalg.solve(affine, self.affine), indices)
        inside = (np.abs(indices - (np.array(volume.shape) - 1) / 2) <= np.array(volume.shape) / 2).all(axis=-1)
        values = map_coordinates(volume, np.moveaxis(indices, -1, 0), order=int(affine is not None), mode="nearest")
        return np.where(inside, values, beyond)

    def project(self, points: np.ndarray) -> np.ndarray:
        """For points (..., 3) in RAS mm: mm to the right, mm downwards, and slices away from this one."""
        indices = apply_affine(np.linalg.inv(self.affine), points)
        across = [
            (indices[..., axis] - voxels[0]) * (1 if voxels[-1] >= voxels[0] else -1) + 0.5
            for axis, voxels in zip(self.axes[::-1], self.voxels[::-1], strict=True)
        ]
        return np.stack([*across, indices[..., self.axis] - self.index], axis=-1) * [*self.pixel_mm, 1]

"""One slice or a square of it, turned as radiologists read it, with positions in mm from its top left corner."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.orientations import io_orientation
from scipy.ndimage import map_coordinates
from typing_extensions import Self

from monai_uq.io.pictures import exif_orientation

# By the world axis that the slice cuts: the world axes that run leftwards and upwards, and the letters of all sides.
_VIEWS = {2: (0, 1, "RLAP"), 1: (0, 2, "RLSI"), 0: (1, 2, "APSI")}
_MIN_MARGIN_MM = 6
# Of the highest variance in a case. Less is not worth a look.
NOTABLE = 0.2
# The world's directions on the screen, in an axial view.
_RIGHT, _LEFT, _DOWN, _UP = (-1, 0), (1, 0), (0, -1), (0, 1)
# By a picture's Exif orientation: towards where its stored columns follow each other, and its rows.
_EXIF_TURNS = {2: (_LEFT, _DOWN), 3: (_LEFT, _UP), 4: (_RIGHT, _UP), 5: (_DOWN, _RIGHT), 6: (_DOWN, _LEFT)}
_EXIF_TURNS |= {7: (_UP, _LEFT), 8: (_UP, _RIGHT)}


def upright_affine(picture: Path, rows_first: bool = False) -> np.ndarray:
    """Return a matrix under which a 2D picture's file, such as a PNG, is shown as any picture viewer shows it."""
    orientation = 1
    with suppress(OSError):
        orientation = exif_orientation(picture)
    affine = np.eye(4)
    affine[:2, :2] = np.transpose(_EXIF_TURNS.get(orientation, (_RIGHT, _DOWN))[:: -1 if rows_first else 1])
    return affine


def slice_axis(affine: np.ndarray, shape: tuple[int, ...]) -> int:
    """Return the axis of thick or single slices if there is one, otherwise the one nearest to head-to-foot."""
    spacing = voxel_sizes(affine)
    if min(shape) == 1:
        return int(np.argmin(shape))
    return int(spacing.argmax() if spacing.max() > 1.5 * np.median(spacing) else io_orientation(affine)[:, 0].argmax())


@dataclass(frozen=True)
class Plane:
    """The voxels of a grid that make up one picture (rows, columns).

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
    def whole(
        cls, shape: Sequence[int], affine: np.ndarray, axis: int, index: int, upright: np.ndarray | None = None
    ) -> Self:
        """Return one slice of a grid. ``upright``, from :func:`upright_affine`, turns it in place of ``affine``."""
        world, signs = io_orientation(affine if upright is None else upright).astype(int).T
        leftwards, upwards, letters = _VIEWS[world[axis]]
        axes = world.tolist().index(upwards), world.tolist().index(leftwards)
        rows, columns = (np.arange(shape[side])[:: -signs[side]] for side in axes)
        return cls(affine, axis, index, axes, (rows, columns), letters)

    def around(self, inside: np.ndarray, min_share: float = 0) -> Self:
        """Return the square that holds some voxels (N, 3) with a margin or, if there are none, all of this plane.

        It is at least ``min_share`` of this plane's narrower side.
        """
        low, high = np.array([[voxels.min(), voxels.max()] for voxels in self.voxels]).T
        if len(inside):
            low, high = inside[:, self.axes].min(axis=0), inside[:, self.axes].max(axis=0)
        spacing = self.pixel_mm[::-1]
        side = ((high - low + 1) * spacing).max()
        side += 2 * max(_MIN_MARGIN_MM, side / 5) * bool(len(inside))
        side = max(side, min_share * self.size_mm.min())
        counts = np.round(side / spacing).clip(min=1).astype(int)
        starts = np.round((low + high + 1 - counts) / 2).astype(int)
        rows, columns = (
            (start + np.arange(count))[::step] for start, count, step in zip(starts, counts, self.steps, strict=True)
        )
        return replace(self, voxels=(rows, columns))

    @property
    def steps(self) -> list[int]:
        """How the index changes from one row to the next, and from one column to the next: by 1 or -1."""
        return [1 if voxels[-1] >= voxels[0] else -1 for voxels in self.voxels]

    @property
    def pixel_mm(self) -> np.ndarray:
        """The width and the height of a pixel."""
        return voxel_sizes(self.affine)[list(self.axes[::-1])]

    @property
    def size_mm(self) -> np.ndarray:
        return self.pixel_mm * [len(side) for side in self.voxels[::-1]]

    def picture(self, volume: np.ndarray, affine: np.ndarray | None = None, beyond: float = 0) -> np.ndarray:
        """Return this slice of a volume (X, Y, Z) on its grid, or interpolated from the grid of ``affine``."""
        if affine is None:
            cut = volume.transpose(self.axis, *self.axes)[self.index]
            rows, columns = (voxels.clip(0, size - 1) for voxels, size in zip(self.voxels, cut.shape, strict=True))
            inside = (rows == self.voxels[0])[:, None] & (columns == self.voxels[1])
            return np.where(inside, cut[np.ix_(rows, columns)], beyond)
        indices = np.full((*map(len, self.voxels), 3), float(self.index))
        indices[..., self.axes[0]], indices[..., self.axes[1]] = self.voxels[0][:, None], self.voxels[1]
        indices = apply_affine(np.linalg.solve(affine, self.affine), indices)
        inside = (np.abs(indices - (np.array(volume.shape) - 1) / 2) <= np.array(volume.shape) / 2).all(axis=-1)
        values = map_coordinates(volume, np.moveaxis(indices, -1, 0), np.float32, order=1, mode="nearest")
        return np.where(inside, values, beyond)

    def in_pixels(self, indices: np.ndarray) -> np.ndarray:
        """Return for voxel indices (..., 3) the pixels to the right of the picture's corner, and those below it."""
        first = [voxels[0] for voxels in self.voxels]
        return ((indices[..., list(self.axes)] - first) * self.steps + 0.5)[..., ::-1]

    def project(self, points: np.ndarray) -> np.ndarray:
        """Return for points (..., 3) in RAS mm the mm to the right, the mm downwards, and the slices from this one."""
        indices = apply_affine(np.linalg.inv(self.affine), points)
        return np.concatenate([self.in_pixels(indices) * self.pixel_mm, indices[..., [self.axis]] - self.index], -1)

"""Where an image's voxels lie, and how much of that its file really says."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from nibabel.affines import voxel_sizes

# The start of a size's column in the tables.
SizeName = Literal["volume_ml", "area_mm2", "pixels"]
UNITS = {"volume_ml": "ml", "area_mm2": "mm²", "pixels": "pixels"}


@dataclass(frozen=True)
class Grid:
    """The voxels of one image.

    Attributes:
        shape: (X, Y, Z). A 2D image has one slice.
        affine: voxel-to-RAS matrix, 4 x 4, in mm wherever the file gives a unit.
        viewer_affine: the same as ITK and 3D Slicer take it. A NIfTI header holds two matrices, and they may choose
            the other. Meshes, markups and NRRD files use this one, so that they overlay the image there.
        measured_axes: along how many axes the voxel size is known: 3, 2 for an image without a thickness, or 0.
        is_oriented: whether the file says where left, anterior and superior are.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    viewer_affine: np.ndarray
    measured_axes: int = 3
    is_oriented: bool = True

    @property
    def size_name(self) -> SizeName:
        """What can be said of a structure's size."""
        if self.measured_axes == 3:
            return "volume_ml"
        return "area_mm2" if self.measured_axes == 2 else "pixels"

    @property
    def voxel_size(self) -> float:
        """Of one voxel, in the unit of :attr:`size_name`."""
        if self.measured_axes == 3:
            return voxel_ml(self.affine)
        if self.measured_axes == 2:
            return float(np.linalg.norm(np.cross(self.affine[:3, 0], self.affine[:3, 1])))
        return 1.0

    @property
    def spacing(self) -> np.ndarray:
        return voxel_sizes(self.affine)

    @property
    def spacing_or_pixels(self) -> np.ndarray:
        """In mm, or 1 where the file gives no size."""
        return self.spacing if self.measured_axes else np.ones(3)

    @property
    def to_viewer(self) -> np.ndarray:
        """The 4 x 4 matrix from the world of :attr:`affine` to that of :attr:`viewer_affine`."""
        return self.viewer_affine @ np.linalg.inv(self.affine)


def voxel_ml(affine: np.ndarray) -> float:
    """The volume of one voxel of a matrix in mm."""
    return float(abs(np.linalg.det(affine[:3, :3]))) / 1000

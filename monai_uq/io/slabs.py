"""Structures that are given plane by plane, as DICOM gives them, on the voxels of any grid."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from typing_extensions import Self

from monai_uq.io.formats import normal_of

# Planes this near to each other, or to a slice, are that plane. Positions are often rounded to a tenth.
SAME_PLANE_MM = 0.11


@dataclass(frozen=True)
class Plane:
    """What is marked in one plane, which has coordinates of its own.

    Attributes:
        origin: (3,) in mm.
        steps: (2, 3), in mm for a unit of each coordinate.
        bounds: (2, 2), the lowest and the highest coordinates of what is marked.
        contains: given the coordinates (N, 2) of all voxels within those bounds, whether each is marked.
    """

    origin: np.ndarray
    steps: np.ndarray
    bounds: np.ndarray
    contains: Callable[[np.ndarray], np.ndarray]

    def lies_in(self, shape: Sequence[int], affine: np.ndarray) -> bool:
        """Return whether the middle of what it marks lies within a grid."""
        voxel = apply_affine(np.linalg.inv(affine), self.origin + self.bounds.mean(axis=0) @ self.steps)
        return bool(((voxel > -1) & (voxel < shape)).all())


@dataclass(frozen=True)
class Levels:
    """How some parallel planes lie towards each other and towards the slices of a grid.

    Attributes:
        normal: (3,), of unit length.
        gaps: between neighbouring planes, in mm.
        slice_mm: the distance between the grid's slices along the normal.
        num_slices: of the grid, along the axis that is nearest to the normal.
        are_parallel: whether the planes are parallel to those slices.
        lie_on_slices: whether each plane is also one of those slices.
    """

    normal: np.ndarray
    gaps: np.ndarray
    slice_mm: float
    num_slices: int
    are_parallel: bool
    lie_on_slices: bool

    @classmethod
    def of(cls, points: Sequence[np.ndarray], steps: np.ndarray, shape: Sequence[int], affine: np.ndarray) -> Self:
        """Measure the planes that pass through ``points`` and are spanned by ``steps`` (2, 3)."""
        normal = normal_of(steps)
        levels = _distinct(np.array(points) @ normal)
        along_normal = np.abs(normal @ affine[:3, :3])
        slice_mm = float(along_normal.max())
        are_parallel = bool(np.sort(along_normal * shape)[:2].sum() < slice_mm)
        in_slices = (levels - normal @ affine[:3, 3]) / slice_mm
        lie_on_slices = are_parallel and bool(np.abs(in_slices - in_slices.round()).max() < 0.25)
        return cls(normal, np.diff(levels), slice_mm, shape[along_normal.argmax()], are_parallel, lie_on_slices)

    @property
    def least_gap(self) -> float:
        """The smallest gap in mm, which is infinite for a single plane."""
        return float(self.gaps.min(initial=np.inf))

    @property
    def are_regular(self) -> bool:
        """Whether the smallest gap occurs more than once."""
        return bool((self.gaps < 1.25 * self.least_gap).sum() > 1)

    def is_parallel_to(self, other: "Levels") -> bool:
        return bool(abs(self.normal @ other.normal) > 0.999)


def voxels_of_planes(planes: Sequence[Plane], shape: Sequence[int], affine: np.ndarray, step: float) -> np.ndarray:
    """Return the flat indices, in rising order, of the voxels whose centres lie in a structure of parallel planes.

    Each plane stands for a slab that reaches half way to the next, or half a step where that is left out.

    Args:
        affine: from the voxels to the planes' world.
        step: the distance in mm between the planes where none is left out.
    """
    normal = normal_of(planes[0].steps)
    own_levels = np.array([plane.origin @ normal for plane in planes])
    levels = _distinct(own_levels)
    gaps = np.diff(levels, prepend=-np.inf, append=np.inf)
    reaches = np.where(gaps < 1.5 * step, gaps, step) / 2
    parts = []
    for plane, level in zip(planes, own_levels, strict=True):
        index = int(np.abs(levels - level).argmin())
        # The shift keeps rounding from deciding for a voxel that lies exactly between two planes.
        extent = np.array([-reaches[index], reaches[index + 1]]) + 1e-3 * step
        parts.append(_voxels_of_slab(plane, normal, extent, shape, affine))
    voxels = np.sort(np.concatenate(parts))
    return voxels[np.diff(voxels, prepend=-1) > 0]


def _distinct(levels: np.ndarray) -> np.ndarray:
    """Return the levels in rising order, without those that differ from another only by rounding."""
    levels = np.unique(levels)
    return levels[np.diff(levels, prepend=-np.inf) > SAME_PLANE_MM / 4]


def _voxels_of_slab(
    plane: Plane, normal: np.ndarray, extent: np.ndarray, shape: Sequence[int], affine: np.ndarray
) -> np.ndarray:
    """Return the flat indices that a plane marks, from ``extent[0]`` to ``extent[1]`` mm along its normal."""
    to_plane = np.linalg.solve(from_matvec(np.column_stack([*plane.steps, normal]), plane.origin), affine)
    bounds = np.column_stack([plane.bounds, extent])
    corners = apply_affine(np.linalg.inv(to_plane), list(itertools.product(*bounds.T)))
    start = np.ceil(corners.min(axis=0) - 1e-6).astype(int).clip(0, shape)
    stop = (np.floor(corners.max(axis=0) + 1e-6).astype(int) + 1).clip(start, shape)
    voxels = np.indices(stop - start).reshape(3, -1).T + start
    places = apply_affine(to_plane, voxels)
    is_near = ((places >= bounds[0]) & (places < bounds[1])).all(axis=1)
    return np.ravel_multi_index(tuple(voxels[is_near][plane.contains(places[is_near, :2])].T), tuple(shape))

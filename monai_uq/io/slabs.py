"""Structures that are given plane by plane, as DICOM gives them, on the voxels of any grid."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, from_matvec

# Planes this near to each other, or to a slice, are that plane. Positions are often rounded to a tenth.
SAME_PLANE_MM = 0.11


@dataclass(frozen=True)
class Plane:
    """What is marked in one plane, which has coordinates of its own.

    Attributes:
        origin: (3,) in mm.
        steps: (2, 3), in mm for a unit of each coordinate.
        bounds: (2, 2), the lowest and the highest coordinates of what is marked.
        contains: whether each of the coordinates (N, 2) within those bounds is marked.
    """

    origin: np.ndarray
    steps: np.ndarray
    bounds: np.ndarray
    contains: Callable[[np.ndarray], np.ndarray]

    def lies_in(self, shape: Sequence[int], affine: np.ndarray) -> bool:
        """Whether the middle of what it marks lies within a grid."""
        voxel = apply_affine(np.linalg.inv(affine), self.origin + self.bounds.mean(axis=0) @ self.steps)
        return bool(((voxel > -1) & (voxel < shape)).all())


def voxels_of_planes(
    planes: Sequence[Plane], shape: Sequence[int], affine: np.ndarray, spacing: float = 0, thickness: float = 0
) -> np.ndarray:
    """The flat indices, in rising order, of the voxels whose centres lie in a structure of parallel planes.

    Each plane stands for a slab that reaches half way to the next, or half a spacing where that is left out.

    Args:
        affine: from the voxels to the planes' world.
        spacing: of the planes in mm, if their file states it.
        thickness: likewise. It counts only where nothing else tells the spacing.
    """
    if not planes:
        return np.zeros(0, dtype=np.int64)
    normal = np.cross(*planes[0].steps)
    normal /= np.linalg.norm(normal)
    own_levels = np.array([plane.origin @ normal for plane in planes])
    levels = np.unique(own_levels)
    levels = levels[np.diff(levels, prepend=-np.inf) > SAME_PLANE_MM / 4]
    step = _spacing(levels, normal, shape, affine, spacing, thickness)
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


def _spacing(
    levels: np.ndarray, normal: np.ndarray, shape: Sequence[int], affine: np.ndarray, stated: float, thickness: float
) -> float:
    """Files leave out the planes in which nothing is marked, so their distances alone do not tell it."""
    along_normal = np.abs(normal @ affine[:3, :3])
    slice_mm = float(along_normal.max())
    in_slices = (levels - normal @ affine[:3, 3]) / slice_mm
    is_parallel = np.sort(along_normal * shape)[:2].sum() < slice_mm
    lie_on_slices = is_parallel and np.abs(in_slices - in_slices.round()).max() < 0.25
    gaps = np.diff(levels)
    least_gap = float(gaps.min(initial=np.inf))
    if stated:
        step = min(stated, least_gap)
    elif (gaps < 1.25 * least_gap).sum() >= 2:
        step = least_gap
    else:
        step = slice_mm if lie_on_slices else min(least_gap, thickness or (least_gap if len(gaps) else slice_mm))
    return max(step, slice_mm) if lie_on_slices else step


def _voxels_of_slab(
    plane: Plane, normal: np.ndarray, extent: np.ndarray, shape: Sequence[int], affine: np.ndarray
) -> np.ndarray:
    """``extent`` is from where to where it reaches along the normal, in mm from the plane."""
    to_plane = np.linalg.solve(from_matvec(np.column_stack([*plane.steps, normal]), plane.origin), affine)
    bounds = np.column_stack([plane.bounds, extent])
    corners = apply_affine(np.linalg.inv(to_plane), list(itertools.product(*bounds.T)))
    start = np.ceil(corners.min(axis=0) - 1e-6).astype(int).clip(0, shape)
    stop = (np.floor(corners.max(axis=0) + 1e-6).astype(int) + 1).clip(start, shape)
    voxels = np.indices(stop - start).reshape(3, -1).T + start
    places = apply_affine(to_plane, voxels)
    is_near = ((places >= bounds[0]) & (places < bounds[1])).all(axis=1)
    return np.ravel_multi_index(tuple(voxels[is_near][plane.contains(places[is_near, :2])].T), tuple(shape))

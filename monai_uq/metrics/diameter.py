"""The longest diameter of a mask."""

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist


def longest_diameter(mask: np.ndarray, spacing: np.ndarray) -> float:
    """Return the greatest distance between the centres of two voxels of a 2D or 3D mask, in the spacing's unit."""
    # A voxel between two others cannot be an end.
    is_corner = mask.copy()
    for axis in range(mask.ndim):
        along = np.moveaxis(mask, axis, 0)
        np.moveaxis(is_corner, axis, 0)[1:-1] &= ~(along[:-2] & along[2:])
    points = np.transpose(np.unravel_index(np.flatnonzero(is_corner), mask.shape)) * spacing[: mask.ndim]
    if len(points) > 100:
        # With a joggle, since the points may lie in one plane.
        points = points[ConvexHull(points, qhull_options="QJ").vertices]
    return float(pdist(points).max(initial=0))

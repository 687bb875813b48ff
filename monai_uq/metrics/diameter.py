"""The longest diameter of a mask."""

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist


def longest_diameter(mask: np.ndarray, spacing: np.ndarray) -> float:
    """Return the greatest distance between the centres of two voxels of a 2D or 3D mask, in the spacing's unit."""
    # Only the first and the last voxel of a row can be an end.
    rows = np.argwhere(mask.any(axis=0))
    along = mask[(slice(None), *rows.T)]
    ends = along.argmax(axis=0), len(mask) - 1 - along[::-1].argmax(axis=0)
    points = np.unique(np.concatenate([np.column_stack([end, rows]) for end in ends]), axis=0) * spacing[: mask.ndim]
    if len(points) > 100:
        # With a joggle, since the points may lie in one plane.
        points = points[ConvexHull(points, qhull_options="QJ").vertices]
    return float(pdist(points).max(initial=0))

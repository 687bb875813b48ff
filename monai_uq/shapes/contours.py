"""Closed contours (V, 2): from masks, with corresponding vertices, and back to masks."""

import numpy as np
import shapely
from numpy.typing import ArrayLike
from scipy.ndimage import binary_fill_holes, gaussian_filter, label
from skimage.draw import polygon2mask
from skimage.measure import find_contours

from monai_uq.base.errors import InputError

# In pixels: enough to remove the staircase, and to shrink a radius of 10 by only 0.03.
_SMOOTHING = 0.8
_PADDING = 4


def contour_from_mask(mask: np.ndarray, num_vertices: int = 50, spacing: ArrayLike = (1, 1)) -> np.ndarray:
    """Return the contour (V, 2) of a 2D mask's largest part.

    It has sub-pixel precision, and is in pixel indices times ``spacing``.

    The vertices correspond between masks, as :func:`resample_contour` places them.
    """
    if np.ndim(mask) != 2 or not np.any(mask):
        raise InputError(f"A contour needs a 2D mask that is not empty, but this one has shape {np.shape(mask)}.")
    solid = binary_fill_holes(largest_part(np.asarray(mask) != 0))
    smooth = gaussian_filter(np.pad(solid, _PADDING).astype(float), _SMOOTHING)
    outline = max(find_contours(smooth, min(0.5, 0.7 * smooth.max())), key=len)[:-1]
    return resample_contour((outline - _PADDING) * spacing, num_vertices)


def resample_contour(points: np.ndarray, num_vertices: int) -> np.ndarray:
    """Return evenly spaced vertices, counter-clockwise from where the first axis through the centroid leaves the shape.

    That depends on the outline alone. So after a flip or rotation, resampling again gives the vertices
    that the flipped or rotated mask would.
    """
    polygon = shapely.Polygon(points)
    points = points if polygon.exterior.is_ccw else points[::-1]
    closed = np.concatenate([points, points[:1]])
    along = np.concatenate([[0], np.linalg.norm(np.diff(closed, axis=0), axis=1).cumsum()])
    height = closed[:, 1] - polygon.centroid.y
    edges = np.flatnonzero((height[:-1] <= 0) & (height[1:] > 0))
    crossings = along[edges] + np.diff(along)[edges] * height[edges] / (height[edges] - height[edges + 1])
    start = crossings[np.interp(crossings, along, closed[:, 0]).argmax()]
    steps = (start + along[-1] * np.arange(num_vertices) / num_vertices) % along[-1]
    return np.stack([np.interp(steps, along, closed[:, axis]) for axis in range(2)], axis=1)


def fill_contour(vertices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the pixels whose centres lie inside a contour given in pixel indices."""
    return polygon2mask(shape, vertices)


def soft_fill(vertices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return roughly the share of each pixel that lies inside a contour given in pixel indices."""
    low, high = np.floor(vertices.min(axis=0) - 1).clip(0, shape), np.ceil(vertices.max(axis=0) + 2).clip(0, shape)
    rows, columns = np.mgrid[int(low[0]) : int(high[0]), int(low[1]) : int(high[1])]
    polygon = shapely.Polygon(vertices)
    distance = shapely.distance(polygon.exterior, shapely.points(rows, columns))
    shares = np.zeros(shape, dtype=np.float32)
    shares[rows, columns] = 0.5 + np.where(shapely.contains_xy(polygon, rows, columns), distance, -distance)
    return shares.clip(0, 1)


def largest_part(mask: np.ndarray) -> np.ndarray:
    parts, _ = label(mask)
    return parts == 1 + np.bincount(parts[mask], minlength=2)[1:].argmax()


def untangle(vertices: np.ndarray, min_radius: float) -> np.ndarray:
    """Return the contour itself if it is simple, counter-clockwise and not tiny; otherwise its widened convex hull."""
    polygon = shapely.Polygon(vertices)
    if polygon.is_valid and polygon.exterior.is_ccw and not polygon.buffer(-min_radius).is_empty:
        return vertices
    hull = shapely.MultiPoint(vertices).convex_hull.buffer(1.5 * min_radius)
    return resample_contour(np.array(hull.exterior.coords)[:-1], len(vertices))


def nest_contours(inner: np.ndarray, outer: np.ndarray, gap: float) -> tuple[np.ndarray, np.ndarray]:
    """Return two simple contours, the first strictly inside the second. Those that keep ``gap`` apart are unchanged."""
    outer = untangle(outer, 2 * gap)
    room = shapely.Polygon(outer).buffer(-gap)
    nearest = shapely.get_coordinates(shapely.shortest_line(room, shapely.points(inner)))[::2]
    inner = untangle(np.where(shapely.contains_xy(room, *inner.T)[:, None], inner, nearest), gap / 10)
    # An edge can still cut a corner of a concave outer contour.
    centre = shapely.get_coordinates(room.representative_point())[0]
    while not shapely.Polygon(outer).contains_properly(shapely.Polygon(inner)):
        inner = centre + 0.98 * (inner - centre)
    return inner, outer

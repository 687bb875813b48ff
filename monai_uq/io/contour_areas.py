"""The area that one structure's contours enclose in one plane."""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy.spatial import KDTree

from monai_uq.io.slabs import SAME_PLANE_MM

# A voxel whose centre lies this near to a contour is on it, and belongs to the structure.
_ON_THE_CONTOUR_MM = 0.01


@dataclass(frozen=True)
class ContourArea:
    """An area in which contours within another are holes, those that cross or repeat are united, and none is too small.

    Attributes:
        rings: the points (N, 2) of each contour, in mm. One or two points are a contour too.
        is_xor: whether the file says that the area is where an odd number of contours overlap.
        off_centre_mm: how far the farthest point lies from the centre of a voxel.
        reach_mm: half the diagonal of a voxel within the plane.
    """

    rings: list[np.ndarray]
    is_xor: bool
    off_centre_mm: float
    reach_mm: float

    @property
    def bounds(self) -> np.ndarray:
        """The lowest and the highest coordinates (2, 2) that the centre of a voxel in the area can have."""
        points, margin = np.concatenate(self.rings), self.reach_mm + _ON_THE_CONTOUR_MM
        return np.array([points.min(axis=0) - margin, points.max(axis=0) + margin])

    @property
    def is_traced(self) -> bool:
        """Whether the contours run through the centres of a mask's outermost voxels, but for rounding."""
        return self.off_centre_mm < min(SAME_PLANE_MM, self.reach_mm / 4)

    def contains(self, centres: np.ndarray) -> np.ndarray:
        """Return whether each voxel belongs to the area, given the centres (N, 2) of all within its bounds."""
        polygons = list(map(_polygon_of, self.rings))
        shapely.prepare(polygons)
        x, y = centres.T.copy()
        insides = [_indices_inside(polygon, x, y) for polygon in polygons]
        holders = self._holders(polygons)
        is_hole = _are_holes(holders)
        marked = np.zeros(len(centres), dtype=bool)
        for index, inside in enumerate(insides):
            if self.is_xor:
                marked[inside] ^= True
            elif not is_hole[index]:
                holes = [insides[inner] for inner in np.flatnonzero(is_hole & holders[:, index])]
                marked[inside[~np.isin(inside, np.concatenate(holes))] if holes else inside] = True
        on_a_contour, touching = self._on_contours(centres)
        marked[on_a_contour] = True
        for index, ring in enumerate(self.rings):
            if len(centres) and not (is_hole[index] or len(insides[index]) or index in touching):
                # It lies between the centres, and stands for the voxel in which it lies.
                distances = np.linalg.norm(centres - ring.mean(axis=0), axis=1)
                marked[distances.argmin()] |= distances.min() <= self.reach_mm + _ON_THE_CONTOUR_MM
        return marked

    def _on_contours(self, centres: np.ndarray) -> np.ndarray:
        """Return the indices (2, M) of each centre that lies on a contour, and of that contour."""
        tolerance = _ON_THE_CONTOUR_MM + self.off_centre_mm * self.is_traced
        lines = [
            shapely.LineString(np.vstack([ring, ring[0]])) if np.ptp(ring, axis=0).any() else shapely.Point(ring[0])
            for ring in self.rings
        ]
        # Exact distances are slow, so only the centres near some point along the lines are measured.
        step = self.reach_mm / 2
        along = KDTree(shapely.get_coordinates(shapely.segmentize(lines, step)))
        near = np.flatnonzero(np.isfinite(along.query(centres, distance_upper_bound=step / 2 + 2 * tolerance)[0]))
        contours, points = shapely.STRtree(shapely.points(centres[near])).query(lines, "dwithin", tolerance)
        return np.array([near[points], contours])

    def _holders(self, polygons: list[shapely.Geometry]) -> np.ndarray:
        """Return whether (N, N) the contour of a row lies within that of a column. One that is repeated does not."""
        holders = np.zeros((len(polygons), len(polygons)), dtype=bool)
        for inner, outer in shapely.STRtree(polygons).query(polygons, predicate="intersects").T:
            small, large = polygons[inner], polygons[outer]
            if inner == outer or not _lies_within(small, large):
                continue
            if _lies_within(large, small):
                # A wall of one voxel is traced along the same centres from both sides, in opposite directions.
                is_reversed = _signed_area(self.rings[inner]) * _signed_area(self.rings[outer]) < 0
                holders[inner, outer] = self.is_traced and is_reversed and inner > outer
            else:
                holders[inner, outer] = True
        return holders


def _polygon_of(ring: np.ndarray) -> shapely.Geometry:
    """Return the inside of a contour, which may touch or cross itself, as a keyhole does. That of a line is empty."""
    if len(ring) < 3:
        return shapely.Polygon()
    polygon = shapely.Polygon(ring)
    return polygon if polygon.is_valid else shapely.make_valid(polygon).buffer(0)


def _indices_inside(polygon: shapely.Geometry, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    left, bottom, right, top = polygon.bounds
    in_box = np.flatnonzero((x > left) & (x < right) & (y > bottom) & (y < top))
    return in_box[shapely.contains_xy(polygon, x[in_box], y[in_box])]


def _lies_within(inner: shapely.Geometry, outer: shapely.Geometry) -> bool:
    """Return whether an area lies in another but for rounding, which may carry a hole across its outline."""
    if 0.9 * inner.area > outer.area:
        return False
    if outer.covers(inner):
        return True
    outside = inner.difference(outer)
    return outside.area < inner.area / 10 and outside.buffer(-SAME_PLANE_MM / 2).is_empty


def _are_holes(holders: np.ndarray) -> np.ndarray:
    """Return whether each contour is a hole, which it is if the innermost one that holds it is none."""
    is_hole = np.zeros(len(holders), dtype=bool)
    depths = holders.sum(axis=1)
    for index in np.argsort(depths, kind="stable"):
        if depths[index]:
            parent = max(np.flatnonzero(holders[index]), key=lambda outer: depths[outer])
            is_hole[index] = not is_hole[parent]
    return is_hole


def _signed_area(ring: np.ndarray) -> float:
    """Return the area of a contour (N, 2), which is negative if it runs clockwise."""
    x, y = (ring - ring[0]).T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2

"""Closed triangle meshes: a sphere to start from, filling them, and measuring against masks."""

import itertools

import numpy as np
from scipy.ndimage import map_coordinates
from scipy.spatial import ConvexHull, KDTree

_FACES_AT_ONCE = 256


def icosphere(subdivisions: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a unit sphere's ``10 * 4**subdivisions + 2`` vertices, symmetric in each axis, and outward triangles."""
    signs = itertools.product((-1, 1), (-1, 1), range(3))
    vertices = np.array([np.roll([0, a, b * (1 + 5**0.5) / 2], turn) for a, b, turn in signs])
    for level in range(subdivisions + 1):
        vertices /= np.linalg.norm(vertices, axis=1, keepdims=True)
        faces = ConvexHull(vertices).simplices
        if level < subdivisions:
            vertices = np.concatenate([vertices, vertices[mesh_edges(faces)].mean(axis=1)])
    inward = np.linalg.det(vertices[faces]) < 0
    return vertices, np.where(inward[:, None], faces[:, ::-1], faces).astype(np.int64)


def mesh_edges(faces: np.ndarray) -> np.ndarray:
    return np.unique(np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1), axis=0)


def mirror_order(vertices: np.ndarray) -> np.ndarray:
    """Return the index of each vertex's mirror image, for a shape that is symmetric in the first axis."""
    return KDTree(vertices).query(vertices * (-1, 1, 1))[1]


def fill_mesh(vertices: np.ndarray, faces: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the voxels whose centres lie inside a closed mesh in voxel indices, even one that folds."""
    # An irrational nudge keeps every column of voxels off the triangles' edges.
    corners = np.asarray(vertices, dtype=np.float64)[faces] + np.sqrt([2, 3, 5]) * 1e-6
    first = np.ceil(corners[..., :2].min(axis=1)).astype(int)
    reach = int((corners[..., :2].max(axis=1) - first).max()) + 1
    steps = np.indices((reach, reach)).reshape(2, -1).T
    winding = np.zeros((*shape[:2], shape[2] + 1), dtype=np.int8)
    for start in range(0, len(faces), _FACES_AT_ONCE):
        batch = slice(start, start + _FACES_AT_ONCE)
        columns = first[batch, None] + steps
        arms = corners[batch, None, :, :2] - columns[:, :, None]
        ahead, behind = np.roll(arms, -1, axis=2), np.roll(arms, 1, axis=2)
        weights = ahead[..., 0] * behind[..., 1] - ahead[..., 1] * behind[..., 0]
        hit = ((weights > 0).all(axis=2) | (weights < 0).all(axis=2)) & ((columns >= 0) & (columns < shape[:2])).all(2)
        heights = (weights * corners[batch, None, :, 2]).sum(axis=2)[hit] / weights.sum(axis=2)[hit]
        above = np.ceil(heights).clip(0, shape[2]).astype(int)
        np.add.at(winding, (*columns[hit].T, above), np.sign(weights[hit][:, 0]).astype(np.int8))
    return winding.cumsum(axis=2, dtype=np.int8)[..., :-1] != 0


def distance_along(mask: np.ndarray, points: np.ndarray, steps: np.ndarray, limit: float = 10.0) -> np.ndarray:
    """Return the number of ``steps`` (V, 3), either way, from ``points`` (V, 3) to a mask's surface, up to ``limit``.

    Both are in voxel indices. The surface is where the linearly interpolated mask is one half.
    """
    offsets = np.linspace(-limit, limit, int(8 * limit) + 1)
    positions = points[:, None] + offsets[:, None] * steps[:, None]
    level = map_coordinates(mask.astype(np.float32), np.moveaxis(positions, -1, 0), order=1, mode="grid-constant") - 0.5
    before, after = level[:, :-1], level[:, 1:]
    crosses = (before > 0) != (after > 0)
    crossings = offsets[:-1] + np.diff(offsets) * before / np.where(crosses, before - after, 1)
    return np.where(crosses, np.abs(crossings), limit).min(axis=1)

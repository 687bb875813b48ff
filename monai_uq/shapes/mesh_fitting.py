"""Meshes with corresponding vertices from 3D masks, by deforming one template onto each."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.ndimage import gaussian_filter
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from monai_uq.base.errors import InputError
from monai_uq.shapes.contours import largest_part
from monai_uq.shapes.geometry import vertex_normals
from monai_uq.shapes.meshes import icosphere, mesh_edges, mirror_order

# Weight of smoothness against closeness, from the first step to the last.
_STIFFNESS = np.geomspace(300, 0.5, 14)
_TEMPLATE_CASES = 12
_PADDING = 3


def meshes_from_masks(masks: Sequence[np.ndarray], subdivisions: int = 3) -> tuple[np.ndarray, np.ndarray]:
    """Fit meshes with corresponding vertices to 3D masks.

    It returns the vertices (N, V, 3) in voxel indices, and their shared faces (F, 3).

    The masks need cubic voxels and one orientation, and their largest parts must have no holes or handles.
    The template is the mean of a dozen of them and their mirror images in the first axis, so a mirrored
    mask gets the mirrored mesh.

    Args:
        subdivisions: of an icosahedron. 3 gives 642 vertices, and 5 gives 10,242.
    """
    sphere, faces = icosphere(subdivisions)
    surfaces = [_surface_points(mask) for mask in masks]
    chosen = surfaces[:: max(1, len(surfaces) // _TEMPLATE_CASES)]
    template = np.mean([_deform(sphere, faces, points) for points in chosen], axis=0)
    template = (template + template[mirror_order(sphere)] * (-1, 1, 1)) / 2
    return np.stack([_deform(template, faces, points) for points in surfaces]), faces


def _surface_points(mask: np.ndarray) -> np.ndarray:
    if np.ndim(mask) != 3 or not np.any(mask):
        raise InputError(f"A mesh needs a 3D mask that is not empty, but this one has shape {np.shape(mask)}.")
    smooth = gaussian_filter(np.pad(largest_part(np.asarray(mask) != 0), _PADDING).astype(float), 0.5)
    return marching_cubes(smooth, min(0.5, 0.7 * smooth.max()))[0].astype(np.float64) - _PADDING


def _deform(template: np.ndarray, faces: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Match centre and spread, then pull mesh and points together with a displacement that gets ever less smooth."""
    start = (template - template.mean(axis=0)) @ _spread(template, -0.5) @ _spread(points, 0.5) + points.mean(axis=0)
    edges, count = mesh_edges(faces), len(template)
    adjacency = sparse.coo_array((np.ones(edges.size), (edges.ravel(), edges[:, ::-1].ravel())), (count, count))
    laplacian = sparse.csgraph.laplacian(adjacency.tocsr())
    bending = laplacian @ laplacian / 36 + laplacian / 60
    tree, vertices, share = KDTree(points), start, count / len(points)
    for stiffness in _STIFFNESS:
        normals = vertex_normals(torch.from_numpy(vertices)[None], torch.from_numpy(faces))[0].numpy()
        # Each vertex is drawn along its normal to the nearest point, and each point draws its nearest vertex.
        pulls = normals * ((points[tree.query(vertices)[1]] - vertices) * normals).sum(axis=1, keepdims=True)
        owners = KDTree(vertices).query(points)[1]
        np.add.at(pulls, owners, share * (points - vertices[owners]))
        weights = 1 + share * np.bincount(owners, minlength=count)
        system = (sparse.diags_array(weights) + stiffness * bending).tocsc()
        vertices = start + spsolve(system, weights[:, None] * (vertices - start) + pulls)
    return vertices


def _spread(points: np.ndarray, power: float) -> np.ndarray:
    variances, directions = np.linalg.eigh(np.cov(points.T))
    return directions * variances**power @ directions.T

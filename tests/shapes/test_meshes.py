import numpy as np
import pytest
import torch
from known_shapes import ball_mask
from scipy.spatial import ConvexHull, Delaunay

from monai_uq import meshes_from_masks
from monai_uq.metrics.overlap import dice
from monai_uq.shapes.geometry import enclosed_size, vertex_normals
from monai_uq.shapes.meshes import distance_along, fill_mesh, icosphere, mirror_order


@pytest.mark.parametrize("seed", range(4))
def test_filling_and_volume_agree_with_the_convex_hull_even_beyond_the_grid(seed):
    rng, (sphere, faces) = np.random.default_rng(seed), icosphere(2)
    vertices = sphere @ (np.diag(rng.uniform(4, 9, 3)) + rng.normal(0, 1, (3, 3))) + rng.uniform(3, 12, 3)
    inside = Delaunay(vertices).find_simplex(np.moveaxis(np.indices((16, 14, 15)), 0, -1)) >= 0
    np.testing.assert_array_equal(fill_mesh(vertices, faces, inside.shape), inside)
    volume = enclosed_size(torch.tensor(vertices)[None], torch.tensor(faces))
    assert volume.item() == pytest.approx(ConvexHull(vertices).volume)


def test_normals_point_outwards_and_distances_along_them_reach_the_surface():
    sphere, faces = icosphere(2)
    normals = vertex_normals(torch.tensor(sphere)[None], torch.tensor(faces))[0].numpy()
    np.testing.assert_allclose(normals, sphere, atol=0.03)
    for radius in (8, 13):
        distances = distance_along(ball_mask((31, 31, 31), 15.2, 10), 15.2 + radius * sphere, sphere)
        assert distances.mean() == pytest.approx(abs(radius - 10), abs=0.1)


def test_meshes_fit_their_masks_and_correspond_under_shifts_and_mirroring():
    mask = ball_mask((26, 36, 22), (11, 16, 10), (5, 12, 4)) | ball_mask((26, 36, 22), (14, 23, 11), (6, 6, 5))
    masks = [mask, np.roll(mask, 3, axis=1), mask[::-1], ball_mask((26, 36, 22), (12, 17, 11), (7, 13, 5))]
    meshes, faces = meshes_from_masks(masks, subdivisions=2)
    assert min(dice(fill_mesh(mesh, faces, mask.shape), it) for mesh, it in zip(meshes, masks, strict=True)) > 0.95
    assert np.linalg.norm(meshes[1] - meshes[0] - (0, 3, 0), axis=1).mean() < 0.05
    mirrored = meshes[0][mirror_order(icosphere(2)[0])] * (-1, 1, 1) + (25, 0, 0)
    assert np.linalg.norm(meshes[2] - mirrored, axis=1).mean() < 0.2

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from torch.nn import functional

from monai_uq.auditing.planning import Glance, make_plan
from monai_uq.base.grid import Grid
from monai_uq.models.opinion.atlas import Atlas
from monai_uq.models.opinion.network import as_blocks, from_blocks
from monai_uq.models.opinion.working_grid import WorkingGrid


@pytest.mark.parametrize("shape", [(3, 4, 6), (2, 4, 2, 6)])
def test_blocks_are_those_that_pooling_takes_and_come_back(shape):
    values, pool = torch.rand(shape), functional.avg_pool2d if len(shape) == 3 else functional.avg_pool3d
    torch.testing.assert_close(as_blocks(values).mean(dim=1), pool(values, 2).ravel())
    assert torch.equal(from_blocks(as_blocks(values), shape), values)


@pytest.mark.parametrize("seed", range(8))
def test_a_probability_comes_back_to_the_scan_as_by_dense_interpolation(seed):
    rng, affine = np.random.default_rng(seed), np.eye(4)
    affine[:3, :3] = np.diag(rng.uniform(0.6, 2, 3) * rng.choice([-1, 1], 3))[rng.permutation(3)]
    shape = tuple(rng.integers(6, 14, 3).tolist())
    grid = WorkingGrid.of(Grid(shape, affine, affine), rng.uniform(1, 2.5, 2 + seed % 2))
    probability = rng.uniform(0.1, 1, grid.shape).astype(np.float32)
    as_stored = np.flip(probability, grid.flipped).transpose(np.argsort(grid.axes)).copy()
    dense = functional.interpolate(torch.from_numpy(as_stored)[None, None], shape, mode="trilinear")
    voxels, values = grid.on_scan(probability)
    assert (voxels == np.arange(dense.numel())).all()
    np.testing.assert_allclose(values, dense.ravel(), atol=1e-5)


def test_the_atlas_adds_a_normal_log_density_between_its_bounds():
    rng, atlas = np.random.default_rng(0), Atlas(3)
    places, asked = rng.normal(0.3, 0.1, (500, 3)) @ rng.uniform(0, 1, (3, 3)), rng.uniform(0, 1, (2000, 3))
    atlas.fit(2, torch.tensor(places).float())
    normal = multivariate_normal(places.mean(axis=0), np.cov(places.T, ddof=0) + 0.04**2 * np.eye(3))
    added = atlas(torch.tensor(asked).float()).numpy()
    assert not added[:, :2].any()
    assert added[:, 2].max() > 3
    np.testing.assert_allclose(added[:, 2], (5 + normal.logpdf(asked) - normal.logpdf(normal.mean)).clip(-3), atol=0.01)


def test_a_whole_body_with_many_structures_gets_a_grid_that_fits():
    glance = Glance(np.array([0.6, 0.8, 0.8]), np.array([2000, 512, 512]), False, [True], {1: 0.5})
    plan, _ = make_plan([glance], 117)
    assert np.prod(glance.spacing * glance.shape / plan.spacing) < 2 * 10**6

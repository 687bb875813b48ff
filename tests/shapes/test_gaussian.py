import numpy as np
import pytest
import torch
from known_shapes import dense_covariance, random_gaussian
from scipy.stats import multivariate_normal

from monai_uq import SurfaceResult

cases = pytest.mark.parametrize(("dims", "seed"), [(2, 0), (2, 1), (3, 2), (3, 3)])


@cases
def test_density_and_marginals_are_those_of_the_dense_gaussian(dims, seed):
    gaussian = random_gaussian(dims=dims, seed=seed)
    vertices, weights = torch.randn_like(gaussian.mean), torch.randn_like(gaussian.mean)
    directions = torch.nn.functional.normalize(weights, dim=2)
    dense, error = dense_covariance(gaussian, 1), (vertices - gaussian.mean)[1].numpy()
    assert gaussian.log_prob(vertices)[1] == pytest.approx(multivariate_normal(cov=dense).logpdf(error.ravel()))
    flat = weights[1].flatten().numpy()
    assert gaussian.std_of_sum(weights)[1] ** 2 == pytest.approx(flat @ dense @ flat)
    for vertex in range(5):
        own = slice(dims * vertex, dims * (vertex + 1))
        block, direction = dense[own, own], directions[1, vertex].numpy()
        np.testing.assert_allclose(gaussian.vertex_covariance()[1, vertex], block)
        assert gaussian.std_along(directions)[1, vertex] ** 2 == pytest.approx(direction @ block @ direction)
        expected = error[vertex] @ np.linalg.inv(block) @ error[vertex]
        assert gaussian.squared_radii(vertices)[1, vertex] == pytest.approx(expected)


@cases
def test_the_ends_of_an_ellipses_axes_lie_at_its_radius(dims, seed):
    gaussian = random_gaussian(dims=dims, seed=seed)
    half_axes, directions = gaussian.ellipses(2.5)
    assert (half_axes.diff(dim=-1) <= 0).all()
    for axis in range(dims):
        ends = gaussian.mean + half_axes[..., axis, None] * directions[..., axis]
        np.testing.assert_allclose(gaussian.squared_radii(ends), 2.5**2)


@pytest.mark.parametrize("with_noise", [False, True])
def test_samples_have_the_covariance_between_vertices_too(with_noise):
    gaussian, state = random_gaussian(batch=1), torch.get_rng_state()
    samples = gaussian.sample(40_000, seed=0, with_noise=with_noise)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(samples, gaussian.sample(40_000, seed=0, with_noise=with_noise))
    expected = dense_covariance(gaussian) - (0 if with_noise else np.diag(gaussian.noise[0].repeat_interleave(2)))
    np.testing.assert_allclose(np.cov(samples.flatten(1).T), expected, atol=0.08, rtol=0.03)
    np.testing.assert_allclose(samples.mean(dim=0), gaussian.mean, atol=0.05)


@cases
def test_members_combine_by_the_law_of_total_variance(dims, seed):
    members = [random_gaussian(dims=dims, rank=rank, seed=10 * seed + rank) for rank in (1, 2, 4)]
    result = SurfaceResult.from_tensors(SurfaceResult.from_members(members).to_tensors())
    means = np.stack([member.mean[0].flatten() for member in members])
    within, between = np.mean(list(map(dense_covariance, members)), axis=0), np.cov(means.T, bias=True)
    np.testing.assert_allclose(result.total.mean[0].flatten(), means.mean(axis=0))
    for part, expected in ((result.aleatoric, within), (result.epistemic, between), (result.total, within + between)):
        np.testing.assert_allclose(dense_covariance(part), expected, atol=1e-12)


def test_a_change_of_unit_and_a_variance_scale_multiply():
    gaussian = random_gaussian()
    scaled = gaussian.scaled(length=1.8, variance=3)
    np.testing.assert_allclose(scaled.mean, 1.8 * gaussian.mean)
    np.testing.assert_allclose(dense_covariance(scaled), 3 * 1.8**2 * dense_covariance(gaussian))

import numpy as np
import pytest
import torch
from known_shapes import dense_covariance, random_head, random_shape_model
from scipy.stats import multivariate_normal

import monai_uq


@pytest.fixture
def paper_head():
    return random_head(random_shape_model(), noise_variance=0.5, shift_variance=False)


@pytest.mark.parametrize("dims", [2, 3])
def test_the_marginal_likelihood_is_that_of_the_dense_gaussian(dims):
    head = random_head(random_shape_model(dims=dims))
    output, target = head(torch.randn(3, 5)).detach(), torch.randn(3, 7, dims)
    gaussian = head.distribution(output)
    errors = (target - gaussian.mean).flatten(1)
    expected = -np.mean([multivariate_normal(cov=dense_covariance(gaussian, i)).logpdf(errors[i]) for i in range(3)])
    assert monai_uq.MarginalLikelihoodLoss(head)(output, target) == pytest.approx(expected / (7 * dims), rel=1e-4)
    assert monai_uq.VertexErrorLoss(head)(output, target) == pytest.approx(errors.square().sum().item() / 21, rel=1e-5)


def test_the_sampled_bound_approaches_its_closed_form_below_the_likelihood(paper_head):
    output, target = paper_head(torch.randn(3, 5)).detach(), torch.randn(3, 7, 2)
    gaussian = paper_head.distribution(output)
    squared = (target - gaussian.mean).square().sum() + gaussian.factor.square().sum()
    expected = squared / (2 * 0.5) + 21 * np.log(2 * np.pi * 0.5)
    loss = monai_uq.PPCALowerBoundLoss(paper_head, kl_weight=0, num_draws=20_000)(output, target)
    assert loss == pytest.approx(expected.item(), rel=0.01)
    assert loss > -gaussian.log_prob(target).sum()


def test_the_kl_term_is_that_of_the_batchs_mixture_and_not_of_each_case(paper_head):
    output, target = paper_head(2 * torch.randn(3, 5)).detach(), torch.randn(3, 7, 2)
    parts = [
        multivariate_normal(mean, (scale @ scale.T).double(), seed=seed)
        for seed, (mean, scale) in enumerate(zip(*paper_head.latent(output), strict=True))
    ]
    draws = np.concatenate([part.rvs(20_000) for part in parts])
    mixture = np.mean([part.pdf(draws) for part in parts], axis=0)
    expected = np.mean(np.log(mixture) - multivariate_normal(np.zeros(3)).logpdf(draws))
    losses = []
    for weight in (0, 100):
        torch.manual_seed(0)
        losses.append(monai_uq.PPCALowerBoundLoss(paper_head, weight, num_draws=20_000)(output, target))
    assert (losses[1] - losses[0]) / 100 == pytest.approx(expected, rel=0.05)


def test_the_likelihood_learns_a_known_spread():
    model = random_shape_model()
    head, features = monai_uq.PPCASurfaceHead(1, model), torch.zeros(1, 1)
    torch.manual_seed(0)
    shapes = model(torch.randn(400, 5) * torch.tensor([2, 0.5, 1, 3, 0.3])) + 0.2 * torch.randn(400, 7, 2)
    optimizer, loss = torch.optim.Adam(head.parameters(), 0.05), monai_uq.MarginalLikelihoodLoss(head)
    for _ in range(150):
        optimizer.zero_grad()
        loss(head(features).expand(400, -1), shapes).backward()
        optimizer.step()
    gaussian = head.distribution(head(features).detach())
    np.testing.assert_allclose(dense_covariance(gaussian), np.cov(shapes.flatten(1).T), atol=0.15, rtol=0.05)
    assert gaussian.noise.mean() == pytest.approx(0.04, rel=0.15)


def test_patches_without_a_shape_add_no_vertex_loss(paper_head):
    loss = monai_uq.VertexErrorLoss(paper_head)
    output, vertices = paper_head(torch.randn(3, 5)), torch.randn(3, 7, 2)
    vertices[1:] = torch.nan
    target = {"presence": torch.tensor([1, 0, torch.nan]), "vertices": vertices}
    assert monai_uq.SurfaceLoss(loss)({"surface": output}, target) == loss(output[:1], vertices[:1])
    with pytest.raises(monai_uq.InputError, match="true vertices have shape"):
        loss(output, vertices[0])

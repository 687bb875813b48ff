import numpy as np
import pytest
import torch
from known_shapes import dense_covariance, random_head, random_shape_model
from torch import nn

from monai_uq import InputError, SamplingError, ShortAxisInferer, SurfaceInferer


def network(seed=0, rate=0.3):
    head = random_head(random_shape_model(seed=seed), seed)
    return nn.Sequential(nn.Conv2d(1, 5, 4), nn.BatchNorm2d(5), nn.Dropout(rate), head)


def test_dropout_gives_the_variance_of_the_means_and_leaves_everything_as_it_was():
    model, image, outputs = network(), torch.randn(2, 1, 4, 4), []
    model.register_forward_hook(lambda *call: outputs.append(call[2]))
    state = torch.get_rng_state()
    result = SurfaceInferer(6, seed=1).predict(image, model)
    assert torch.equal(state, torch.get_rng_state())
    assert model.training
    assert model[1].num_batches_tracked == 0
    means = np.stack([model[-1].distribution(output).mean[0].flatten() for output in outputs])
    np.testing.assert_allclose(dense_covariance(result.epistemic), np.cov(means.T, bias=True), atol=1e-5)
    assert torch.equal(result.total.factor, SurfaceInferer(6, seed=1).predict(image, model).total.factor)


def test_an_ensembles_members_may_have_different_shape_models():
    members, image = [network(seed, rate=0).eval() for seed in (0, 1)], torch.randn(1, 1, 4, 4)
    result = SurfaceInferer(1).predict(image, members)
    first, second = (member[-1].distribution(member(image)).mean.flatten().detach() for member in members)
    expected = np.outer(first - second, first - second) / 4
    np.testing.assert_allclose(dense_covariance(result.epistemic), expected, atol=1e-5)


def test_networks_that_cannot_do_what_is_asked_are_refused():
    image = torch.randn(1, 1, 4, 4)
    with pytest.raises(SamplingError):
        SurfaceInferer(4).predict(image, network(rate=0))
    with pytest.raises(InputError, match="has 0 surface heads"):
        SurfaceInferer(1).predict(image, nn.Conv2d(1, 1, 1))
    with pytest.raises(InputError, match="cannot find the ventricle"):
        ShortAxisInferer(SurfaceInferer(1))(image[..., None], network())

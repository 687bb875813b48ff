import numpy as np
import pytest
import torch
from known_shapes import circle, dense_covariance, random_head, random_shape_model
from torch.utils._python_dispatch import TorchDispatchMode

import monai_uq
from monai_uq.shapes.geometry import ring_cells


def ellipse_model(num_modes=2):
    shapes = circle(10) * np.random.default_rng(0).uniform(0.7, 1.3, (30, 1, 2))
    return monai_uq.ShapeModel.fit(shapes, num_modes, ring_cells(50))


@pytest.mark.parametrize("dims", [2, 3])
def test_with_the_papers_options_the_head_gives_equations_8_and_9(dims):
    model = random_shape_model(dims=dims)
    head = random_head(model, noise_variance=0.05, shift_variance=False)
    output = head(torch.randn(2, 5)).detach()
    gaussian, (mean, scale) = head.distribution(output), head.latent(output)
    loadings = model.modes.flatten(0, 1).numpy() @ np.diag(np.sqrt(model.variances.numpy()))
    expected = loadings @ mean[1].numpy() + (model.mean + head.shift(output)[1]).flatten().numpy()
    np.testing.assert_allclose(gaussian.mean[1].flatten(), expected, atol=1e-5)
    expected = 0.05 * np.eye(7 * dims) + loadings @ (scale[1] @ scale[1].T).numpy() @ loadings.T
    np.testing.assert_allclose(dense_covariance(gaussian, 1), expected, atol=1e-5)


@pytest.mark.parametrize("shift_variance", [False, True])
def test_only_a_random_shift_lets_the_centre_vary(shift_variance):
    head = random_head(random_shape_model(), shift_variance=shift_variance)
    centres = head.distribution(head(torch.randn(1, 5))).sample(50, seed=0).mean(dim=2)
    assert (centres.std(dim=0).min() > 1e-3) == shift_variance


def test_features_far_out_of_range_give_a_spread_of_the_order_of_the_shape():
    model = ellipse_model()
    head = monai_uq.PPCASurfaceHead(1, model)
    torch.nn.init.ones_(head.linear.weight[4:8])
    torch.nn.init.ones_(head.linear.weight[-2:])
    gaussian = head.distribution(head(torch.tensor([[1e3]]), proposal=torch.zeros(1, 4)))
    assert gaussian.ellipses(radius=1)[0].max() < 2 * model.radius()


def test_ten_thousand_vertices_never_make_a_vertex_by_vertex_matrix():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    head = random_head(random_shape_model(10_000, 3, 8))
    with Largest() as largest:
        output = head(torch.randn(2, 5))
        monai_uq.MarginalLikelihoodLoss(head)(output, torch.randn(2, 10_000, 3)).backward()
        head.distribution(output).ellipses(1)
        head.distribution(output).sample(3)
    assert 30_000 < largest.size <= 2 * 30_000 * (8 + 3)


def test_extreme_features_leave_the_likelihood_finite():
    head = random_head(random_shape_model())
    assert head.distribution(head(30 * torch.randn(16, 5))).log_prob(torch.zeros(16, 7, 2)).isfinite().all()


@pytest.mark.parametrize(("head", "outputs"), [("direct", 100), ("deterministic", 4)])
def test_the_papers_network_has_nine_convolutions_three_poolings_and_one_dense_layer(head, outputs):
    network = monai_uq.NineConvSurfaceNet(1, ellipse_model(), 60, head)
    kinds = [type(module).__name__ for module in network.modules()]
    assert [kinds.count(kind) for kind in ("Conv2d", "MaxPool2d", "Linear")] == [9, 3, 1]
    assert network.head.linear.out_features == outputs
    vertices = network.head.distribution(network(torch.randn(2, 1, 60, 60))).mean
    torch.testing.assert_close(vertices[1], network.head.shape_model.mean)


def test_the_papers_network_names_an_image_of_another_size():
    with pytest.raises(monai_uq.InputError, match="60 pixels"):
        monai_uq.NineConvSurfaceNet(1, ellipse_model(), 60)(torch.randn(1, 1, 63, 63))


def test_the_template_settles_on_a_known_mask_anywhere_in_the_image():
    network = monai_uq.TemplateSurfaceNet(1, ellipse_model(), features=(4, 8))
    network.unet = torch.nn.Conv2d(1, 2, 1, bias=False)
    torch.nn.init.ones_(network.unet.weight)
    x, y = np.indices((90, 70)) - np.array([44.5 + 21, 34.5 - 13])[:, None, None]
    logits = torch.tensor(30 * (1 - np.hypot(x / 12, y / 8))).float()
    vertices = network.head.distribution(network(logits[None, None])).mean[0].detach()
    np.testing.assert_allclose(vertices, circle(1) * (12, 8) + (21, -13), atol=0.15)

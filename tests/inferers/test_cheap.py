"""The shortcuts of sampling give what the plain way gives."""

import numpy as np
import pytest
import torch
from helpers import dropout_net
from monai.inferers import SlidingWindowInferer
from torch import nn

import monai_uq
from monai_uq import InputError, MCDropoutInferer, SamplingError

IMAGE = torch.randn(1, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0))


def test_batches_shrink_when_memory_runs_out():
    network, sizes = dropout_net(), []

    def limit(_, inputs):
        if len(inputs[0]) > 3:
            raise torch.OutOfMemoryError
        sizes.append(len(inputs[0]))

    network.register_forward_pre_hook(limit)
    result = MCDropoutInferer(10, SlidingWindowInferer(4, 8, overlap=0), seed=0).predict(IMAGE, network)
    assert sum(sizes) == 10 * 8
    assert result.epistemic.mean() > 0
    network.register_forward_pre_hook(lambda *_: torch.empty(1 << 60))
    with pytest.raises(RuntimeError):
        MCDropoutInferer(2).predict(IMAGE, network)


def test_a_network_that_needs_its_own_layout_and_batch_gets_them():
    network = nn.Sequential(*dropout_net(), nn.Identity())
    network[-1].forward = lambda features: features.view(1, 3, -1).view(features.shape)
    assert MCDropoutInferer(4).predict(IMAGE, network).epistemic.mean() > 0


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("reduction", ["summary", "trace"])
def test_summary_maps_are_the_sums_of_the_full_ones(classes, reduction):
    network, windows = dropout_net(out_channels=classes), SlidingWindowInferer(6, overlap=0.5)
    full, small = (MCDropoutInferer(5, windows, seed=0, reduction=it) for it in ("diagonal", reduction))
    assert small.predict(IMAGE, network).epistemic.shape[1] == 1
    unpack = monai_uq.UnpackUncertaintyd(reduction=reduction)
    expected, actual = (unpack({"pred": it(IMAGE, network)[0]}) for it in (full, small))
    for key in ("prob", "aleatoric", "epistemic", "disagreement"):
        torch.testing.assert_close(actual[key], expected[key])


class Threshold(nn.Module):
    """The image is the mean logit."""

    def forward(self, image):
        return image + nn.functional.dropout(torch.ones_like(image), 0.5) - 1


def test_adaptive_sampling_spends_its_samples_where_there_is_doubt():
    image = torch.tensor([-9, 0.0, -7, 9, 1]).repeat_interleave(8).expand(1, 1, 8, 40)
    windows = SlidingWindowInferer(8, 2, overlap=0)
    exact, adaptive = (
        MCDropoutInferer(200, windows, "sigmoid", 0, tolerance=it).predict(image, Threshold()) for it in (None, 0.01)
    )
    assert exact.samples_spent is None
    # The first window is sampled, to see that dropout works at all.
    assert adaptive.samples_spent[0, 0, 0, ::8].tolist() == [200, 200, 0, 0, 200]
    for name, map_ in exact.maps().items():
        torch.testing.assert_close(
            *(it.view(8, 5, 8).mean(dim=(0, 2)) for it in (adaptive.maps()[name], map_)), atol=0.005, rtol=0.02
        )


@pytest.mark.parametrize("prepare", [lambda it: it, torch.jit.script], ids=["eager", "scripted"])
def test_a_certain_window_keeps_the_plain_prediction(prepare):
    network = nn.Sequential(nn.Dropout(0.1), nn.Conv2d(64, 1, 1, bias=False)).eval()
    nn.init.constant_(network[1].weight, 1 / 64)
    image = torch.tensor([-0.5, -6, 0.5]).repeat_interleave(32).expand(1, 64, 32, 96)
    inferer = MCDropoutInferer(4, SlidingWindowInferer(32, overlap=0), "sigmoid", 0, tolerance=0.08, entropy=True)
    result = inferer.predict(image, prepare(network))
    torch.testing.assert_close(result.mean[..., 32:64], network(image).sigmoid()[..., 32:64])
    assert [bool(it.any()) for it in result.samples_spent.split(32, dim=3)] == [True, False, True]


def test_a_window_without_samples_gets_an_estimate_of_its_epistemic_variance():
    image = torch.tensor([0.0, -6, -6, -7]).repeat_interleave(16).expand(1, 1, 32, 64)
    windows = SlidingWindowInferer(32, overlap=0)
    exact, adaptive = (
        MCDropoutInferer(10, windows, "sigmoid", 0, entropy=True, tolerance=it).predict(image, Threshold())
        for it in (None, 0.08)
    )
    assert not adaptive.samples_spent[..., 32:].any()
    # The plain pass is surer than the samples' mean, by a factor of cosh(1).
    for name, power in (("epistemic", 2), ("mutual_information", 1)):
        estimate, truth = (getattr(it, name)[..., 32:] for it in (adaptive, exact))
        torch.testing.assert_close(estimate * np.cosh(1) ** power, truth, rtol=0.02, atol=0)
    torch.testing.assert_close(adaptive.total, adaptive.mean * (1 - adaptive.mean))
    batch = MCDropoutInferer(10, windows, "sigmoid", 0, tolerance=0.08).predict(
        -6 * torch.ones(2, 1, 32, 32), Threshold()
    )
    assert not batch.samples_spent[1].any()
    assert batch.epistemic[1].mean() * np.cosh(1) ** 2 == pytest.approx(batch.epistemic[0].mean().item(), rel=0.02)


@pytest.mark.parametrize("size", [7, 8, 21, 26, 27])
@pytest.mark.parametrize("overlap", [0, 0.25, 0.5])
def test_every_doubtful_voxel_is_sampled_by_the_window_that_weighs_most(size, overlap):
    images = (20 * torch.eye(size) - 20)[:, None, None].expand(size, 1, 8, size)
    windows = SlidingWindowInferer(8, 5, overlap, mode="gaussian")
    spent = MCDropoutInferer(10, windows, "sigmoid", 0, tolerance=0.08).predict(images, Threshold()).samples_spent
    assert spent[:, 0, 4].diagonal().min() >= 10 / 3
    assert size < 20 or spent.mean() < 5


def test_blank_windows_share_one_plain_pass():
    image, sizes, network = torch.full((1, 1, 8, 80), -9.0), [], Threshold()
    image[..., 43] = -8
    image[..., 64:72] = -7
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    result = MCDropoutInferer(4, SlidingWindowInferer(8, 3, 0), "sigmoid", 0, tolerance=0.08).predict(image, network)
    assert sum(sizes) == 4 + 3
    torch.testing.assert_close(result.mean[..., 8:], image[..., 8:].sigmoid())


def test_adaptive_sampling_hides_no_fault():
    certain = torch.full((1, 1, 8, 8), -20.0)
    inferer = MCDropoutInferer(20, SlidingWindowInferer(4), "sigmoid", tolerance=0.01)
    with pytest.raises(SamplingError, match="no dropout"):
        inferer(certain, nn.Identity())
    certain[..., -1, -1] = torch.nan
    with pytest.raises(SamplingError, match="NaN"):
        inferer(certain, Threshold())
    with pytest.raises(InputError, match=r"tolerance is 0\.5"):
        MCDropoutInferer(tolerance=0.5)


class DroppedWeights(torch.nn.Module):
    """DropConnect ahead of a dropout layer that hardly matters. Its logit has a variance of 0.25."""

    def __init__(self, in_place):
        super().__init__()
        self.convolution, self.in_place = torch.nn.Conv3d(4, 1, 1, bias=False), in_place
        self.of_weights, self.dropout = torch.nn.Dropout(0.5), torch.nn.Dropout(1e-6)

    def forward(self, image):
        weights = self.of_weights(torch.full_like(self.convolution.weight, 0.25))
        if not self.in_place:
            return self.dropout(torch.nn.functional.conv3d(image, weights))
        self.convolution.weight.data.copy_(weights)
        return self.dropout(self.convolution(image))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("sample_batch_size", [None, 1, 100])
def test_dropped_weights_are_drawn_anew_for_every_sample(in_place, sample_batch_size):
    inferer = MCDropoutInferer(500, activation="sigmoid", seed=0, from_logits=True, sample_batch_size=sample_batch_size)
    epistemic = inferer.predict(torch.ones(1, 4, 2, 2, 2), DroppedWeights(in_place)).epistemic
    samples = torch.tensor([bin(mask).count("1") / 2 for mask in range(16)]).sigmoid()
    assert epistemic.mean().item() == pytest.approx(samples.var(correction=0).item(), rel=0.1)

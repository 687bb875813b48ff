"""The epistemic map that neighbouring voxels help to estimate."""

import numpy as np
import pytest
import torch
from helpers import dropout_net
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from scipy import ndimage
from torch import nn

import monai_uq
from monai_uq import MCDropoutInferer
from monai_uq.uncertainty.smoothing import smooth_epistemic

IMAGE = torch.randn(1, 1, 12, 12, 12, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(2, 3, 11, 7), (1, 1, 13, 6, 1), (2, 4, 9, 2, 6)])
@pytest.mark.parametrize("at_once", [1, 1 << 22])
def test_it_is_the_mix_with_a_voxels_share_of_its_neighbourhood(shape, at_once, monkeypatch):
    monkeypatch.setattr("monai_uq.uncertainty.smoothing._VOXELS_AT_ONCE", at_once)
    rng = np.random.default_rng(0)
    total = rng.random(shape) ** 4 / 4 * (rng.random((shape[0], 1, *shape[2:])) < 0.8)
    before = total * rng.random(shape) ** 0.2
    aleatoric, epistemic = torch.tensor(total - before), torch.tensor(before)
    smooth_epistemic(aleatoric, epistemic, 5)
    box, shape_of_map = np.ones((1, *[5] * (len(shape) - 2))), total.sum(1) ** 1.5
    found, expected = (ndimage.convolve(part, box, mode="constant") for part in (before.sum(1), shape_of_map))
    share = np.minimum(shape_of_map * found / expected, total.sum(1))
    np.testing.assert_allclose(epistemic.sum(1), (8 * share + 4 * before.sum(1)) / 12, atol=1e-12)
    np.testing.assert_allclose(aleatoric + epistemic, total, atol=1e-12)
    assert min(aleatoric.min(), epistemic.min()) >= 0


def test_it_lies_nearer_the_map_of_many_samples_and_changes_nothing_else():
    network = nn.Sequential(dropout_net(out_channels=8), dropout_net(in_channels=8)[:1], nn.Conv3d(8, 2, 1))
    truth = MCDropoutInferer(400, seed=1, from_logits=True, smooth_epistemic=False).predict(IMAGE, network).epistemic
    exact, smooth = (
        MCDropoutInferer(seed=0, from_logits=True, smooth_epistemic=it).predict(IMAGE, network) for it in (False, None)
    )
    assert (smooth.epistemic - truth).norm() < (exact.epistemic - truth).norm()
    assert float(smooth.epistemic.sum() / exact.epistemic.sum()) == pytest.approx(1, abs=0.05)
    torch.testing.assert_close((smooth.mean, smooth.votes, smooth.total), (exact.mean, exact.votes, exact.total))


def test_channels_members_and_the_papers_masks_keep_equation_4():
    of_channels = dropout_net()
    of_channels[3] = nn.Dropout3d(0.3)
    for network, options in [(of_channels, {}), ([dropout_net()] * 2, {}), (dropout_net(), {"stratified": False})]:
        default, exact, smooth = (
            MCDropoutInferer(4, seed=0, smooth_epistemic=it, **options).predict(IMAGE, network).epistemic
            for it in (None, False, True)
        )
        assert torch.equal(default, exact)
        assert not torch.equal(default, smooth)


def test_the_top_classes_get_the_same_map():
    network = dropout_net(out_channels=20)
    network[-1].bias.data[3:] -= 12
    inferer = MCDropoutInferer(4, SlidingWindowInferer(8), seed=0, reduction="summary")
    dense, top = inferer.predict(IMAGE, network), inferer.predict_top_classes(IMAGE, network, 20)
    torch.testing.assert_close(top.maps["epistemic"], dense.epistemic[0], atol=2e-4, rtol=0)


def test_a_model_takes_the_option():
    network = dropout_net()
    for smooth in (False, True):
        result = monai_uq.assess(monai_uq.open_model(network, smooth_epistemic=smooth), MetaTensor(IMAGE[0]))
        expected = MCDropoutInferer(seed=0, reduction="summary", smooth_epistemic=smooth).predict(IMAGE, network)
        np.testing.assert_allclose(result.map("epistemic"), expected.epistemic[0], atol=1e-6)

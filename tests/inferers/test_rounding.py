"""bfloat16 is used where it hides in the noise of the samples, and nowhere else."""

import copy

import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from torch import nn

import monai_uq
from monai_uq import Augmentation, AugmentationInferer, EnsembleInferer, MCDropoutInferer, SamplingError
from monai_uq.upstream.processor import has_bfloat16

pytestmark = pytest.mark.skipif(not has_bfloat16(), reason="the processor has no bfloat16")
IMAGE = torch.randn(1, 1, 16, 48, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _however_small(monkeypatch):
    monkeypatch.setattr("monai_uq.inferers.rounding._LEAST_WORK", 1)


class Watched(nn.Module):
    """Notes the type of each image's features. Its norm takes away any offset of the image, unless that is rounded."""

    def __init__(self, seed=0, dropout=None, last=None):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Sequential(nn.Conv2d(1, 16, 1), nn.InstanceNorm2d(16), nn.ReLU())
        self.rest = nn.Sequential(dropout or nn.Dropout(0.3), nn.Conv2d(16, 2, 3, padding=1), last or nn.Identity())
        self.types = []

    def forward(self, image):
        features = self.first(image)
        self.types += [features.dtype] * len(image)
        return self.rest(features)


def predict(network, image=IMAGE, **options):
    return MCDropoutInferer(10, SlidingWindowInferer(16, overlap=0), **{"seed": 0} | options).predict(image, network)


@pytest.mark.parametrize("stratified", [True, False])
@pytest.mark.parametrize("dropout", [nn.Dropout(0.3), nn.Dropout2d(0.3)])
def test_rounding_costs_less_than_the_standard_error(dropout, stratified):
    network = Watched(dropout=dropout)
    rounded = predict(network, stratified=stratified)
    assert (network.types.count(torch.bfloat16), network.types.count(torch.float32)) == (30, 1)
    exact = predict(network, stratified=stratified, amp=False)
    assert set(network.types[31:]) == {torch.float32}
    assert {map_.dtype for map_ in rounded.tensors().values()} == {torch.float32}
    assert (rounded.mean - exact.mean).norm() < 0.2 * (exact.epistemic / 10).sqrt().norm()
    assert (rounded.epistemic - exact.epistemic).norm() < 0.05 * exact.epistemic.norm()


@pytest.mark.parametrize("stratified", [True, False])
def test_an_image_that_cannot_bear_it_gets_float32_and_leaves_no_trace(stratified):
    network = Watched()
    before = predict(network, stratified=stratified)
    checked, exact = (predict(network, IMAGE + 500, amp=amp, stratified=stratified) for amp in (True, False))
    torch.testing.assert_close(checked.tensors(), exact.tensors(), rtol=0, atol=0)
    torch.testing.assert_close(predict(network, stratified=stratified).tensors(), before.tensors(), rtol=0, atol=0)


class SureWhereDark(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Watched()

    def forward(self, image):
        sure = (image.mean(dim=(1, 2, 3), keepdim=True) < 100) * torch.tensor([6.0, 0]).view(2, 1, 1)
        return self.inner(image) + sure


def test_a_later_window_with_more_doubt_is_checked_too():
    image, network = IMAGE + 500 * (torch.arange(48) >= 32), SureWhereDark()
    checked, exact = (predict(network, image, amp=amp).mean for amp in (True, False))
    assert not torch.equal(checked[..., :32], exact[..., :32])
    assert torch.equal(checked[..., 32:], exact[..., 32:])


@pytest.mark.parametrize("shape", [(1, 1, 200, 200), (1, 1, 700, 5)])
def test_the_number_of_threads_changes_nothing(shape):
    network, image, before, means = Watched(), torch.randn(shape), torch.get_num_threads(), []
    network.first = nn.Sequential(*network.first, nn.Conv2d(16, 20, 1), nn.GroupNorm(2, 20), nn.Conv2d(20, 16, 1))
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            means.append(MCDropoutInferer(2, seed=0).predict(image, network).mean)
    finally:
        torch.set_num_threads(before)
    assert network.types.count(torch.bfloat16) == 4
    torch.testing.assert_close(*means)


def test_many_samples_leave_no_noise_to_hide_in():
    few, many = Watched(dropout=nn.Dropout(0.1)), Watched(dropout=nn.Dropout(0.1))
    for count, network in ((4, few), (400, many)):
        MCDropoutInferer(count, seed=0).predict(IMAGE[..., :16], network)
    assert (few.types.count(torch.float32), many.types.count(torch.float32)) == (1, 401)


def test_other_sources_hooks_and_probabilities_keep_to_float32():
    networks = [Watched(seed) for seed in range(5)]
    EnsembleInferer().predict(IMAGE, networks[:2])
    AugmentationInferer(augmentation=Augmentation([])).predict(IMAGE, networks[2])
    predict(networks[3], augmentation=Augmentation([]))
    networks[4].first.register_forward_hook(lambda *_: None)
    predict(networks[4])
    networks.append(Watched(last=nn.Softmax(1)))
    predict(networks[5], from_logits=False)
    assert [set(network.types) for network in networks] == [{torch.float32}] * 6


class ByNumPy(nn.Module):
    def forward(self, logits):
        return torch.from_numpy(logits.numpy())


def test_a_network_that_fails_in_bfloat16_gets_float32():
    network = Watched(last=ByNumPy())
    torch.testing.assert_close(predict(network).tensors(), predict(network, amp=False).tensors(), rtol=0, atol=0)


def test_rounding_does_not_pass_for_dropout():
    network = Watched()
    network.rest[1].weight.data.zero_()
    with pytest.raises(SamplingError, match="identical"):
        predict(network, from_logits=True)


def test_a_model_turns_it_off_and_keeps_its_calibration():
    network, inferer = Watched(), MCDropoutInferer(seed=0)
    models = [monai_uq.open_model(copy.deepcopy(network), inferer=inferer, amp=amp) for amp in (None, False)]
    assert models[0].calibration_key() == models[1].calibration_key()
    assert models[0].settings() != models[1].settings()
    for model in models:
        monai_uq.assess(model, MetaTensor(IMAGE[0]))
    assert [torch.bfloat16 in model.network.types for model in models] == [True, False]
    assert inferer.amp

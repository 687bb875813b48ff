import pytest
import torch
from helpers import dropout_net
from monai.data import MetaTensor
from monai.inferers import PatchInferer, SliceInferer, SlidingWindowInferer, SlidingWindowSplitter
from torch import nn

from monai_uq import MCDropoutInferer, SamplingError

RATE, LOGIT, NUM_SAMPLES = 0.3, 1.5, 10


def known_variance():
    """Each voxel's logit is 0 in exactly 3 of the 10 stratified samples, and otherwise LOGIT / (1 - RATE)."""
    gap = torch.tensor(LOGIT / (1 - RATE)).sigmoid().item() - 0.5
    return RATE * (1 - RATE) * gap**2


def mean_epistemic(inferer):
    sampler = MCDropoutInferer(NUM_SAMPLES, inferer, "sigmoid", seed=0)
    return sampler.predict(torch.full((1, 1, 20, 20, 20), LOGIT), nn.Dropout(RATE)).epistemic.mean().item()


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
@pytest.mark.parametrize("overlap", [0, 0.25, 0.5])
def test_the_variance_is_the_known_one_at_any_overlap(overlap, mode):
    windows = SlidingWindowInferer(8, sw_batch_size=16, overlap=overlap, mode=mode)
    assert mean_epistemic(windows) == pytest.approx(known_variance(), rel=0.001)


def test_slices_are_sampled_inside_their_windows():
    windows = SliceInferer(roi_size=(8, 8), sw_batch_size=64, overlap=0.5)
    assert mean_epistemic(windows) == pytest.approx(known_variance(), rel=0.001)


def test_patches_are_sampled_inside_with_the_inferers_own_steps_on_each_sample():
    steps = {"preprocessing": lambda patch: patch * 4, "postprocessing": lambda output: {"logits": output / 4}}
    patches = PatchInferer(SlidingWindowSplitter(8, 0.5), batch_size=16, output_keys=["logits"], **steps)
    assert mean_epistemic(patches) == pytest.approx(known_variance(), rel=0.001)
    assert patches.output_keys == ["logits"]


def test_an_unknown_inferer_gets_the_networks_own_outputs_and_attributes():
    network = dropout_net(2)
    network.register_forward_hook(lambda _, __, output: {"first": output, "second": -output})

    def inferer(image, network):
        return {"sum": network(image.to(next(network.parameters()).device))["first"] + 1, "image": image}

    image = torch.randn(1, 1, 5, 5)
    result = MCDropoutInferer(3, inferer, seed=0, output_key="sum").predict(image, network)
    direct = MCDropoutInferer(3, lambda image, network: network(image), seed=0).predict(image, dropout_net(2))
    torch.testing.assert_close(result.epistemic, direct.epistemic)


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
def test_an_own_inferer_that_averages_its_windows_is_refused(mode):
    windows = SlidingWindowInferer(8, sw_batch_size=16, overlap=0.25, mode=mode)
    with pytest.raises(SamplingError, match="epistemic variance too small"):
        mean_epistemic(lambda image, network: windows(image, network))


def test_an_own_inferer_that_only_tiles_gives_the_whole_variance():
    def halves(image, network):
        return torch.cat([network(half) for half in image.chunk(2, dim=2)], dim=2)

    assert mean_epistemic(halves) == pytest.approx(known_variance(), rel=0.001)


def test_overlaps_leave_no_seams():
    windows = SlidingWindowInferer((8, 8), sw_batch_size=64, overlap=0.25)
    sampler = MCDropoutInferer(NUM_SAMPLES, windows, "sigmoid", seed=0)
    columns = sampler.predict(torch.full((1, 1, 1202, 20), LOGIT), nn.Dropout(RATE)).epistemic.mean(dim=(0, 1, 2))
    assert columns.tolist() == pytest.approx([known_variance()] * 20, rel=0.001)


@pytest.mark.parametrize("kind", [torch.as_tensor, MetaTensor])
def test_buffered_windows_give_every_map(kind):
    image = kind(torch.randn(1, 1, 14, 12, generator=torch.Generator().manual_seed(0)))
    usual, buffered = (
        MCDropoutInferer(4, SlidingWindowInferer(8, **options), seed=0, entropy=True).predict(image, dropout_net(2))
        for options in ({}, {"buffer_steps": 1, "buffer_dim": 0})
    )
    assert len(buffered.maps()) == 6
    for name, map_ in usual.maps().items():
        torch.testing.assert_close(buffered.maps()[name], map_)


def test_the_parts_add_up_after_blending_and_a_seed_repeats():
    image = torch.randn(2, 1, 13, 5, generator=torch.Generator().manual_seed(0))
    sampler = MCDropoutInferer(4, SlidingWindowInferer(8, overlap=0.5, mode="gaussian"), seed=0)
    result = sampler.predict(image, dropout_net(2))
    assert result.mean.shape == (2, 3, 13, 5)
    assert result.aleatoric.min() >= 0
    torch.testing.assert_close(result.total, result.mean * (1 - result.mean))
    assert torch.equal(sampler.predict(image, dropout_net(2)).epistemic, result.epistemic)


def test_half_precision_input_keeps_small_variances():
    sampler = MCDropoutInferer(10, SlidingWindowInferer(4), "sigmoid", seed=0, from_logits=True)
    result = sampler.predict(torch.full((1, 1, 6, 6), 1e-4, dtype=torch.float16), nn.Dropout(0.5))
    assert 0 < result.epistemic.mean() < 1e-8

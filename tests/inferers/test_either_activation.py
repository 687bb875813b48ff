"""An inferer that is wrapped with no activation stated serves the user's softmax and sigmoid alike."""

import pytest
import torch
from helpers import dropout_net, noise, refusal, save
from monai.inferers import SlidingWindowInferer
from monai.transforms import Activationsd, AsDiscreted, Compose, Lambdad, LoadImaged

from monai_uq import Augmentation, AugmentationInferer, EnsembleInferer, MCDropoutInferer, SaveUncertaintyd


def nested_regions(num_channels, steepness=10.0):
    """Channel k is on where the image exceeds k + 0.5."""
    network = torch.nn.Sequential(
        torch.nn.Conv3d(1, 32, 1), torch.nn.Dropout(0.1), torch.nn.Conv3d(32, num_channels, 1)
    )
    with torch.no_grad():
        network[0].weight.fill_(1)
        network[0].bias.zero_()
        network[2].weight.fill_(steepness / 32)
        network[2].bias.copy_(-steepness * (torch.arange(num_channels) + 0.5))
    return network.eval()


def nested_image():
    image = torch.zeros(1, 1, 12, 12, 12)
    for depth in (1, 3, 5):
        image[..., depth:-depth, depth:-depth, depth:-depth] += 1
    return image


@pytest.mark.parametrize("steepness", [2, 10, 200])
@pytest.mark.parametrize("windows", [None, SlidingWindowInferer(8, sw_batch_size=4)])
def test_a_sigmoid_model_keeps_its_label(windows, steepness):
    network, image = nested_regions(3, steepness), nested_image()
    logits = MCDropoutInferer(10, windows, seed=0)(image, network)
    assert (logits.sigmoid() > 0.5).sum((0, 2, 3, 4)).tolist() == [1000, 216, 8]


@pytest.mark.parametrize("num_channels", [2, 3, 6])
def test_the_softmax_is_the_mean_and_the_sigmoid_has_the_label_of_its_mean(num_channels, monkeypatch):
    monkeypatch.setattr("monai_uq.inferers.sampling._VALUES_AT_ONCE", 1000)
    generator = torch.Generator().manual_seed(num_channels)
    samples = 6 * torch.randn(2, num_channels, 40, 50, generator=generator)
    samples = samples + torch.randn(5, *samples.shape, generator=generator)
    logits = EnsembleInferer()(torch.zeros(2, 1, 40, 50), [lambda _, own=own: own for own in samples]).as_tensor()
    torch.testing.assert_close(logits.softmax(dim=1), samples.softmax(dim=2).mean(dim=0), atol=1e-5, rtol=0)
    mean = samples.sigmoid().mean(dim=0)
    differs = (logits > 0) != (mean > 0.5)
    # No shift suits a voxel whose softmax ranks a channel that is off level with one that is on, or above it.
    ranks = samples.softmax(dim=2).mean(dim=0).log()
    gap = ranks.where(mean > 0.5, torch.inf).amin(dim=1) - ranks.where(mean <= 0.5, -torch.inf).amax(dim=1)
    assert not differs.any(dim=1)[gap > 0.01].any()
    assert differs.float().mean() < 0.005
    assert ((mean[differs] - 0.5).abs() < 0.25).all()


@pytest.mark.parametrize(
    "inferer",
    [AugmentationInferer(4, seed=0, augmentation=Augmentation([0])), MCDropoutInferer(4, seed=0, tolerance=0.08)],
)
def test_every_sampler_serves_a_sigmoid(inferer):
    network, image = nested_regions(2), nested_image().clamp(max=2)
    assert ((inferer(image, network) > 0) == (network(image) > 0)).float().mean() > 0.99


@pytest.mark.parametrize("sigmoid", [Activationsd("pred", sigmoid=True), Lambdad("pred", torch.sigmoid)])
def test_a_softmaxs_maps_are_never_saved_for_a_sigmoids_label(sigmoid, tmp_path):
    preprocessing = LoadImaged("image", ensure_channel_first=True)
    item = preprocessing({"image": save(tmp_path / "a.nii", noise(8, 8, 8) / 100)})
    network = dropout_net()
    torch.nn.init.constant_(network[-1].bias, -2)
    item["pred"] = MCDropoutInferer(3)(item["image"][None], network)[0]
    saver = SaveUncertaintyd(preprocessing, tmp_path / "maps", Compose([sigmoid, AsDiscreted("pred", threshold=0.5)]))
    assert 'activation="sigmoid"' in refusal(saver, item)

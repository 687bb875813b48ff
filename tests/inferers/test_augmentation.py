import numpy as np
import pytest
import torch
from helpers import dropout_net
from monai.data import MetaTensor
from monai.inferers import SliceInferer, SlidingWindowInferer
from torch import nn

from monai_uq import Augmentation, AugmentationInferer, InputError, MCDropoutInferer, SamplingError

ONES = torch.ones(1, 1, 8, 8, 8)
# The second axis runs from right to left.
ALS = torch.tensor([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def halves(axis):
    """A network that labels the lower half of an axis 1 and the upper 2, as one does that knows left from right."""

    def network(image):
        upper = (torch.arange(8) >= 4).view(8, *[1] * (2 - axis)).expand_as(image)
        return torch.cat([0 * image, 9 * ~upper + image, 9 * upper + image], dim=1)

    return network


def labels(result):
    return result.mean.argmax(dim=1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("affine", "left_right"), [(torch.eye(4), 0), (ALS, 1)])
def test_every_axis_but_left_right_is_flipped_by_default(affine, left_right):
    image, seen = MetaTensor(torch.arange(1.0, 513).view(1, 1, 8, 8, 8) / 512, affine=affine), set()

    def network(window):
        seen.add(tuple(axis for axis in range(3) if window.diff(dim=2 + axis).mean() < 0))
        return halves(left_right)(window)

    result = AugmentationInferer(augmentation=Augmentation(noise=0), seed=0, sample_batch_size=1).predict(
        image, network
    )
    others = tuple(axis for axis in range(3) if axis != left_right)
    assert seen == {(), others[:1], others[1:], others}
    assert torch.equal(labels(result), halves(left_right)(ONES).argmax(dim=1))


def test_each_case_of_a_batch_has_its_own_orientation():
    image, seen = MetaTensor(torch.arange(1.0, 1025).view(2, 1, 8, 8, 8)), []
    image.is_batch, image.affine = True, torch.stack([torch.eye(4), ALS])
    image.meta["space"], image.applied_operations = ["RAS"] * 2, [[], []]

    def network(window):
        seen.append([axis for axis in range(3) if window.diff(dim=2 + axis).mean() < 0])
        return torch.cat([window, -window], dim=1) / 1000

    AugmentationInferer(2, augmentation=Augmentation(noise=0), sample_batch_size=1)(image, network)
    assert seen == [[], [1], [], [0]]


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_large_background_does_not_hide_an_unknown_flip(activation):
    def corner(image):
        logits = torch.full_like(image, -9.0)
        logits[:, :, :, :1] = 9
        return torch.cat([-logits, logits], dim=1) + image / 100

    with pytest.warns(UserWarning, match=r"Flipping axis 1 \(Dice 0.00\) changes the labels, which"):
        AugmentationInferer(2, activation=activation, augmentation=Augmentation([1]))(ONES, corner)


def test_an_unknown_flip_is_told_once_with_its_case():
    inferer = AugmentationInferer(4, augmentation=Augmentation([0, 1]), seed=0)
    scans = [MetaTensor(ONES + torch.rand(ONES.shape), meta={"filename_or_obj": [name]}) for name in ("a.nii", "b.nii")]
    with pytest.warns(UserWarning, match=r"^Flipping axis 1 \(Dice 0.00\) changes the labels of a.nii") as warned:
        [inferer(scan, halves(1)) for scan in scans]
    assert len(warned) == 1


@pytest.mark.filterwarnings("error")
def test_a_flip_is_not_blamed_for_what_noise_does():
    def network(image):
        """Finds a smooth, bright region whichever way it lies, and nothing of it under noise."""
        is_smooth = (image - image.amax((2, 3), keepdim=True)).abs() < 1e-6
        return torch.where(is_smooth, 9.0, -9.0)

    image = torch.ones(1, 1, 32, 32)
    image[..., :12, :20] = 2
    result = AugmentationInferer(4, activation="sigmoid", augmentation=Augmentation([0, 1])).predict(image, network)
    assert result.mean[..., :12, :20].mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.filterwarnings("error")
def test_a_flip_that_has_worked_is_not_blamed_for_a_later_hard_case():
    def network(image):
        """Finds what is bright. Where nothing is, it guesses the first half."""
        return 20 * (image - 2) + 40 * (image.amax() < 2) * (torch.arange(32) < 16)

    inferer = AugmentationInferer(2, activation="sigmoid", augmentation=Augmentation([1]), sample_batch_size=1)
    hard = 1 + torch.rand(1, 1, 32, 32) / 10
    inferer(hard + 2 * (torch.arange(32) < 10), network)
    assert inferer.predict(hard, network).epistemic.mean().item() == pytest.approx(0.25, abs=0.01)


def test_a_default_flip_that_the_network_does_not_know_is_left_out():
    image = MetaTensor(ONES + torch.rand(ONES.shape))
    with pytest.warns(UserWarning, match=r"Flipping axis 1 \(Dice 0.00\)"):
        result = AugmentationInferer(seed=0).predict(image, halves(1))
    assert torch.equal(labels(result), halves(1)(ONES).argmax(dim=1))
    assert result.epistemic.max() < 1e-3


def test_without_an_orientation_nothing_is_flipped():
    with pytest.warns(UserWarning, match="left and right are unknown"):
        result = AugmentationInferer(seed=0).predict(ONES + torch.rand(ONES.shape), halves(2))
    assert result.epistemic.max() < 1e-3


@pytest.mark.filterwarnings("ignore:Flipping axis")
@pytest.mark.parametrize(("swap_labels", "variance"), [((), 0.25), ([[1, 2]], 0)])
def test_a_chosen_left_right_flip_can_exchange_labels(swap_labels, variance):
    inferer = AugmentationInferer(4, augmentation=Augmentation([0, 1], swap_labels), seed=0)
    result = inferer.predict(MetaTensor(ONES + torch.rand(ONES.shape), affine=ALS), halves(1))
    assert result.epistemic[:, 1:].mean().item() == pytest.approx(variance, abs=1e-3)


def test_flip_axes_count_in_the_volume_when_the_network_sees_slices():
    image, network = torch.randn(1, 1, 3, 6, 5), dropout_net(2)
    inferer = AugmentationInferer(2, SliceInferer(0, (6, 5)), augmentation=Augmentation([2], intensity=0, noise=0))
    slices = image[0].transpose(0, 1)
    expected = (network(slices).softmax(dim=1) + network(slices.flip(3)).flip(3).softmax(dim=1)) / 2
    torch.testing.assert_close(inferer.predict(image, network).mean[0], expected.transpose(0, 1))


def test_intensity_changes_are_mild_shared_by_windows_and_spare_exact_zeros():
    image, windows = torch.tensor([0.0, 900, 1000, 1100]).repeat(1, 1, 4, 2), []

    def network(window):
        windows.extend(window.split(1))
        return torch.cat([window, -window], dim=1) / 1000

    inferer = AugmentationInferer(9, SlidingWindowInferer(4, overlap=0), augmentation=Augmentation([], noise=0))
    inferer(image, network)
    first, second = torch.stack(windows).split(9)
    assert torch.equal(first, second)
    assert torch.equal(first[0], image[..., :4])
    assert (first[..., 0] == 0).all()
    assert 0 < (first - first[0]).abs().max() < 0.2 * np.std(image.numpy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flip_axes": [3]}, r"network sees the spatial axes \[0, 1, 2\]"),
        ({"swap_labels": [[1, 2]]}, "Name that axis among flip_axes"),
        ({"flip_axes": [0], "swap_labels": [1, 2]}, "must be pairs"),
        ({"flip_axes": [1], "swap_labels": [[1, 2]]}, "left-right axis is 0"),
        ({"flip_axes": [0], "swap_labels": [[1, 3]]}, "there are 3 channels"),
        ({"flip_axes": [], "intensity": 0, "noise": 0}, "Every view gives the identical output"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        AugmentationInferer(augmentation=Augmentation(**options))(MetaTensor(ONES), halves(0))


def test_a_second_input_is_not_left_unflipped():
    with pytest.raises(InputError, match="would not be flipped"):
        AugmentationInferer(augmentation=Augmentation([0]))(ONES, torch.add, ONES)


def test_other_sources_do_not_hide_that_dropout_is_missing():
    with pytest.raises(SamplingError, match="have rate 0"):
        MCDropoutInferer(2, augmentation=Augmentation([0]))(ONES, [dropout_net(), dropout_net(rate=0)])
    with pytest.raises(InputError, match="cannot be nested"):
        AugmentationInferer(inferer=MCDropoutInferer())(ONES, nn.Identity())


def test_a_guessed_flip_that_enlarges_a_large_structure_is_left_out():
    def network(image):
        """Finds what is bright, and a fifth more of it in the upper half."""
        upper = torch.arange(image.shape[-1]) >= image.shape[-1] // 2
        return 50 * (image - torch.where(upper, 0.4, 0.5))

    image = torch.zeros(1, 1, 64, 64, 24)
    image[..., :12] = torch.linspace(0, 1, 64).view(64, 1, 1)
    inferer = AugmentationInferer(4, activation="sigmoid", augmentation=Augmentation(intensity=0, noise=0.01))
    with pytest.warns(UserWarning, match="axis 2"):
        mean = inferer.predict(MetaTensor(image), network).mean
    assert mean.sum().item() == pytest.approx(32 * 64 * 12, rel=0.02)

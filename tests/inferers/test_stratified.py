"""Stratified masks, against dropout's own distribution and against moments that are known exactly."""

import pytest
import torch
from monai.inferers import SlidingWindowInferer
from scipy import stats
from torch import nn

from monai_uq import Augmentation, MCDropoutInferer
from monai_uq.inferers.masks import StratifiedMasks


def masks_of(layer, image, num_samples, **options):
    """(T, ...) whether each sample keeps each value."""
    outputs, network = [], nn.Sequential(layer)
    network.register_forward_hook(lambda _, __, output: outputs.extend(output.split(len(image))))
    MCDropoutInferer(num_samples, None, "sigmoid", 0, from_logits=True, **options).predict(image, network)
    return torch.stack(outputs) != 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_each_mask_has_dropouts_distribution(layout):
    values, masks = (1 + torch.rand(2, 5, 33, 44, 45)).to(memory_format=layout), StratifiedMasks(10, 0)
    masks.begin_pass(range(3, 4), 2)
    first, next_layer = (masks.drop(values, 0.3) for _ in range(2))
    kept = first != 0
    torch.testing.assert_close(first[kept], values[kept] / 0.7, rtol=1e-4, atol=0)
    assert kept.float().mean().item() == pytest.approx(0.7, abs=0.003)
    others = [next_layer != 0, *(kept.roll(1, axis) for axis in range(5)), kept.flatten().roll(1021).view(kept.shape)]
    for other in others:
        assert (kept & other).float().mean().item() == pytest.approx(0.49, abs=0.003)


@pytest.mark.parametrize(("rate", "num_samples"), [(0.1, 10), (0.5, 4), (0.15, 10), (0.1, 3)])
@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout2d])
def test_each_unit_is_dropped_its_fair_share_of_times(kind, rate, num_samples):
    kept = masks_of(kind(rate), torch.ones(50, 100, 2, 2), num_samples)
    drops = (~kept).sum(dim=0).float()
    # A rate is met to 16 bits, so one unit in thousands has a drop more or less.
    assert ((drops - rate * num_samples).abs() < 1).float().mean() > 0.999
    assert kept.flatten(1).float().mean(dim=1).tolist() == pytest.approx([1 - rate] * num_samples, abs=0.025)
    assert (kind is nn.Dropout2d) == torch.equal(kept[..., 0, 0], kept[..., 1, 1])


def test_the_number_of_dropped_channels_in_a_sample_is_binomial():
    counts = (~masks_of(nn.Dropout2d(0.2), torch.ones(4000, 6, 1, 1), 10)[4]).sum(dim=1).flatten()
    expected = stats.binom.pmf(range(7), 6, 0.2)
    assert (torch.bincount(counts, minlength=7) / 4000).tolist() == pytest.approx(expected, abs=0.02)


def test_the_masks_do_not_depend_on_how_samples_share_passes():
    image = torch.ones(3, 2, 20, 20)
    alone, together = (masks_of(nn.Dropout(0.3), image, 7, sample_batch_size=size) for size in (1, 4))
    assert torch.equal(alone, together)


def test_tokens_that_come_first_are_not_taken_for_samples():
    class TokensFirst(nn.Dropout):
        def forward(self, image):
            return super().forward(image.transpose(0, 1)).transpose(0, 1)

    kept = masks_of(TokensFirst(0.5), torch.ones(1, 2, 5000), 2, sample_batch_size=2)[0, 0]
    assert (kept[0] & kept[1]).float().mean().item() == pytest.approx(0.25, abs=0.03)


class Linear(nn.Module):
    """The image is the mean logit, and 40 dropped units give it a standard deviation of 1."""

    def __init__(self, rate):
        super().__init__()
        self.dropout = nn.Dropout(rate)
        weights = torch.randn(40, 1, 1, generator=torch.Generator().manual_seed(0))
        self.weights = weights / weights.norm() * ((1 - rate) / rate) ** 0.5

    def forward(self, image):
        return image + ((self.dropout(torch.ones_like(image).repeat(1, 40, 1, 1)) - 1) * self.weights).sum(1, True)


@pytest.mark.parametrize(("rate", "num_samples"), [(0.1, 10), (0.5, 10), (0.25, 6), (0.1, 3)])
def test_the_moments_across_a_boundary_have_the_derived_bias(rate, num_samples):
    network, ramp = Linear(rate), torch.linspace(-5, 5, 41).expand(1, 1, 1500, 41)
    torch.manual_seed(0)
    plain = torch.cat([network(ramp).sigmoid() for _ in range(4)], dim=2)[0, 0]
    mean, variance, share = plain.mean(dim=0), plain.var(dim=0), (plain > 0.5).float().mean(dim=0)
    result = MCDropoutInferer(num_samples, None, "sigmoid", 0).predict(ramp, network)
    torch.testing.assert_close(result.mean[0, 0].mean(dim=0), mean, atol=0.015, rtol=0)
    # Equation 4 divides by T, so it lacks the variance of the samples' mean, whatever the design.
    error_of_mean = result.mean[0, 0].var(dim=0).sum()
    assert float(result.epistemic[0, 0].mean(dim=0).sum() + error_of_mean) == pytest.approx(
        variance.sum().item(), rel=0.02
    )
    assert error_of_mean < variance.sum() / num_samples * (0.2 if num_samples == 10 else 0.85)
    assert result.disagreement[0, 0].mean(dim=0).sum().item() == pytest.approx(
        2 * (share * (1 - share)).sum().item(), rel=0.025
    )


def test_independent_masks_have_the_papers_bias():
    windows, image = SlidingWindowInferer(50), torch.ones(1, 1, 100, 100)
    result = MCDropoutInferer(4, windows, "sigmoid", 0, stratified=False).predict(image, nn.Dropout(0.5))
    variance = 0.25 * (torch.tensor(2.0).sigmoid().item() - 0.5) ** 2
    assert result.epistemic.mean().item() == pytest.approx(variance * 3 / 4, rel=0.02)


def test_the_views_contrasts_fill_their_range_evenly():
    views = Augmentation([], intensity=0.1).views(torch.randn(1, 1, 4, 4), [], [0, 1], 9)
    gains = torch.tensor([view.intensity[0].item() for view in views[1:]])
    assert sorted(((gains - 0.9) / 0.2 * 8).floor().tolist()) == list(range(8))

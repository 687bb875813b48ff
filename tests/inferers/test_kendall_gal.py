import pytest
import torch
from helpers import dropout_net
from monai.inferers import SlidingWindowInferer
from scipy.special import expit
from scipy.stats import norm
from torch import nn

from monai_uq import InputError, KendallGalInferer
from monai_uq.uncertainty.logit_noise import expected_probability


def test_the_variances_are_those_of_equation_3():
    network, outputs = dropout_net(2, out_channels=6), []
    network.register_forward_hook(lambda _, __, output: outputs.extend(output.clone().split(2)))
    result = KendallGalInferer(6).predict(torch.randn(2, 1, 5, 4), network)
    mean, log_std = torch.stack(outputs).chunk(2, dim=2)
    torch.testing.assert_close(result.aleatoric, (2 * log_std).exp().mean(dim=0))
    torch.testing.assert_close(result.epistemic, mean.square().mean(dim=0) - mean.mean(dim=0).square())
    assert result.variance_of == "logit"


class Faint(nn.Module):
    """Return the input, with just enough dropout for samples to differ."""

    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.5)

    def forward(self, output):
        return output + 1e-4 * self.dropout(output)


@pytest.mark.parametrize(("mean", "std"), [(2.0, 0.1), (-1.0, 2.0), (4.0, 5.0)])
def test_the_mean_probability_matches_quadrature(mean, std):
    expected = norm(mean, std).expect(expit)
    log_std = torch.tensor(std).log().item()
    one = torch.tensor([mean, log_std]).view(1, 2, 1, 1).expand(1, 2, 4, 4)
    result = KendallGalInferer(2, SlidingWindowInferer(3), "sigmoid").predict(one, Faint())
    assert result.mean.mean().item() == pytest.approx(expected, abs=0.005)
    two = torch.tensor([0, mean, log_std - 0.3466, log_std - 0.3466]).view(1, 4, 1).expand(1, 4, 16)
    assert KendallGalInferer(2).predict(two, Faint()).mean[:, 1].mean().item() == pytest.approx(expected, abs=0.03)


def test_a_network_without_the_head_is_refused():
    with pytest.raises(InputError, match="KendallGalHead"):
        KendallGalInferer(2).predict(torch.zeros(1, 1, 4, 4), dropout_net(2))


def test_the_mean_probability_is_the_same_in_every_channel():
    means = 2.5 * torch.eye(14)[None]
    probabilities = expected_probability(means, torch.full_like(means, 1.5), "softmax")[0]
    assert probabilities.diagonal().tolist() == pytest.approx([0.334] * 14, abs=1e-3)


@pytest.mark.parametrize(("num_classes", "most_std"), [(2, 0), (3, 1), (5, 3), (9, 10), (3, 1e4)])
def test_the_mean_probability_matches_a_simulation_and_follows_a_permutation(num_classes, most_std):
    torch.manual_seed(0)
    mean, std = 3 * torch.randn(1, num_classes, 8), most_std * torch.rand(1, num_classes, 8) ** 2
    noisy, order = mean + std * torch.randn(100_000, num_classes, 8), torch.randperm(num_classes)
    for activation, simulated in {"softmax": noisy.softmax(dim=1), "sigmoid": noisy.sigmoid()}.items():
        ours = expected_probability(mean, std, activation)
        # A sigmoid's 32 quantiles are within 1 / 64 of the steepest curve.
        torch.testing.assert_close(
            ours[0], simulated.mean(dim=0), atol=0.01 if activation == "softmax" else 0.02, rtol=0
        )
        torch.testing.assert_close(expected_probability(mean[:, order], std[:, order], activation), ours[:, order])

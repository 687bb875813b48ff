import pytest
import torch
from helpers import dropout_net
from monai.inferers import SlidingWindowInferer
from scipy.special import expit
from scipy.stats import norm
from torch import nn

from monai_uq import InputError, KendallGalInferer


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

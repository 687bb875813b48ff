import pytest
import torch
from helpers import dropout_net
from monai.networks import nets
from torch import nn

from monai_uq import MCDropoutInferer, SamplingError, find_dropout

IMAGE = torch.randn(1, 1, 32, 32, generator=torch.Generator().manual_seed(0))
DYNUNET = (2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [4, 4, 8, 8])


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: nets.UNet(2, 1, 2, (4, 8), (2,), num_res_units=1, dropout=0.2), id="UNet"),
        pytest.param(lambda: nets.BasicUNet(2, 1, 2, (4,) * 6, dropout=0.2), id="BasicUNet"),
        pytest.param(lambda: nets.AttentionUnet(2, 1, 2, (4, 8), (2,), dropout=0.2), id="AttentionUnet"),
        pytest.param(lambda: nets.DynUNet(*DYNUNET, dropout=0.2, deep_supervision=True).train(), id="DynUNet"),
        pytest.param(lambda: nets.SegResNet(2, 8, 1, 2, dropout_prob=0.5), id="SegResNet"),
        pytest.param(lambda: nets.SegResNetVAE((32, 32), spatial_dims=2, dropout_prob=0.5), id="SegResNetVAE"),
        pytest.param(lambda: nets.VNet(2, 1, 2, dropout_dim=2), id="VNet"),
        pytest.param(lambda: nets.UNETR(1, 2, 32, 4, 8, 8, 2, dropout_rate=0.2, spatial_dims=2), id="UNETR"),
        pytest.param(lambda: torch.jit.script(dropout_net(2, out_channels=2)), id="scripted"),
    ],
)
def test_networks_are_sampled_whatever_they_call_their_dropout(build):
    result = MCDropoutInferer(3, seed=0).predict(IMAGE, build())
    assert result.epistemic.shape == (1, 2, 32, 32)
    assert result.epistemic.max() > 0


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.never_called = nn.Conv2d(1, 2, 1), nn.Dropout(0.5)

    def forward(self, image):
        return self.conv(image)


class Functional(nn.Conv2d):
    def forward(self, image):
        return super().forward(nn.functional.dropout(image, 0.5, self.training))


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: nets.UNet(2, 1, 2, (4, 8), (2,)), "have rate 0.*train it at that rate"),
        (lambda: nets.DynUNet(*DYNUNET), "DynUNet has no dropout layers"),
        (Unused, "identical, although never_called was switched on"),
        (lambda: Functional(1, 2, 1), "replace them with torch.nn.Dropout modules"),
        (lambda: torch.jit.trace(dropout_net(2), IMAGE), "traced or frozen"),
        (lambda: torch.jit.freeze(torch.jit.script(dropout_net(2))), "traced or frozen"),
        (lambda: lambda image: image, "Pass the torch.nn.Module itself"),
    ],
)
def test_networks_whose_samples_cannot_differ_are_refused_with_advice(build, advice):
    with pytest.raises(SamplingError, match=advice):
        MCDropoutInferer(3)(IMAGE, build())


def test_the_sampled_layers_and_rates_can_be_listed():
    assert find_dropout(nn.Sequential(nn.Dropout(0), nn.ReLU(), nn.Dropout3d(0.25))) == {"2": 0.25}
    assert set(find_dropout(nets.VNet(2, dropout_dim=2)).values()) == {0.5}

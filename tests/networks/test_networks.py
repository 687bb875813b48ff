import pytest
import torch
from torch import nn

from monai_uq import DropoutUNet, KendallGalHead, MultiscaleUNet, find_dropout


@pytest.mark.parametrize(
    ("options", "count"), [({}, 292_705), ({"variance_head": True}, 292_418), ({"in_channels": 7}, 292_705 + 3 * 864)]
)
def test_the_multiscale_network_has_the_papers_size(options, count):
    assert sum(weight.numel() for weight in MultiscaleUNet(**options).parameters()) == count


def test_the_multiscale_network_has_the_papers_layers():
    torch.manual_seed(0)
    network = MultiscaleUNet()
    kinds = [type(module) for module in network.modules()]
    blocks = [index for index in range(len(kinds)) if kinds[index : index + 3] == [nn.Conv3d, nn.ELU, nn.BatchNorm3d]]
    assert len(blocks) == 19
    assert list(find_dropout(network).values()) == [0.5] * 10
    for conv in (module for module in network.modules() if isinstance(module, nn.Conv3d)):
        assert conv.weight.std().item() == pytest.approx((2 / conv.weight[0].numel()) ** 0.5, rel=0.15)


@pytest.mark.parametrize("shape", [(16, 16, 16), (9, 14, 23), (1, 5, 2)])
@pytest.mark.parametrize("network", [MultiscaleUNet(2, 3), DropoutUNet(3, 2, 3, (4, 8, 8))], ids=type)
def test_any_window_size_works(network, shape):
    assert network.eval()(torch.zeros(1, 2, *shape)).shape == (1, 3, *shape)


def test_the_baselines_deviation_never_outruns_its_mean():
    head = KendallGalHead(1, 1, 1)
    nn.init.ones_(head.conv.weight)
    nn.init.zeros_(head.conv.bias)
    mean, log_std = head(torch.tensor([[[-3.0, 0, 2, 500]]]))[0]
    assert mean.tolist() == [-3, 0, 2, 500]
    assert log_std.exp().tolist() == pytest.approx([0.049787, 1, 3, 501], rel=1e-4)


def test_the_context_branch_is_aligned_so_that_a_window_sees_what_the_volume_sees():
    torch.manual_seed(0)
    network, image = MultiscaleUNet(1).eval(), torch.randn(1, 1, 96, 8, 8)
    whole, window = network(image), network(image[:, :, 16:])
    torch.testing.assert_close(window[:, :, 32:], whole[:, :, 48:], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("mirror", [False, True])
def test_only_a_mirroring_network_sees_the_other_hemisphere(mirror):
    torch.manual_seed(0)
    network = MultiscaleUNet(1, spatial_dims=2, width=4, mirror=mirror).eval()
    image = torch.randn(1, 1, 161, 9)
    changed = image.clone()
    changed[:, :, -8:] += 3
    assert network(image).shape == image.shape
    assert torch.allclose(network(image)[:, :, :8], network(changed)[:, :, :8], atol=1e-6) != mirror

import pytest
import torch
from torch import nn

from monai_uq import Bfloat16Inferer


@pytest.mark.parametrize(
    ("shape", "stride", "expected"),
    [
        ((2, 8, 8), 1, torch.float32),
        ((2, 2, 2), 1, torch.float32),
        ((1, 8, 8), 2, torch.float32),
        ((8, 1), 2, torch.float32),
        ((3, 3, 3), 1, torch.bfloat16),
        ((8, 8), 2, torch.bfloat16),
    ],
)
def test_the_gradients_are_those_of_float32_however_small_the_map(shape, stride, expected):
    torch.manual_seed(0)
    kind, layout = (nn.Conv2d, torch.channels_last) if len(shape) == 2 else (nn.Conv3d, torch.channels_last_3d)
    network = nn.Sequential(kind(1, 32, 1), kind(32, 32, 3, stride, padding=1)).to(memory_format=layout)
    image, types = torch.randn(4, 1, *shape), []
    network[1].register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    plain, fast = (
        torch.autograd.grad(output.square().sum(), network[1].weight)[0]
        for output in (network(image), Bfloat16Inferer()(image, network))
    )
    assert types == [torch.float32, expected]
    assert (fast - plain).norm() < 0.02 * plain.norm()

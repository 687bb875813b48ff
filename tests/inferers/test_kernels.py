"""The fast kernels, and what samples share, give what torch gives."""

import random

import pytest
import torch
from monai.inferers import SlidingWindowInferer
from monai.networks.nets import DynUNet, SegResNet, UNet
from torch import nn
from torch.nn import functional

from monai_uq import MCDropoutInferer
from monai_uq.inferers.kernels import FastKernels
from monai_uq.inferers.rounding import precision
from monai_uq.upstream.onednn import packed_convolution
from monai_uq.upstream.processor import has_bfloat16

NETWORKS = {
    "UNet": lambda: UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1),
    "UNet 2D": lambda: UNet(2, 1, 2, (4, 8), (2,), norm="batch"),
    "SegResNet": lambda: SegResNet(blocks_down=(1, 1), blocks_up=(1,)),
    "DynUNet": lambda: DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2] * 2, [4, 8, 16]),
}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", NETWORKS)
def test_fast_kernels_are_as_exact_as_torchs_own(name):
    network = NETWORKS[name]().eval()
    image = 5 + torch.randn(2, 1, *[16] * (2 if "2D" in name else 3))
    with FastKernels():
        fast = network(image)
    torch.testing.assert_close(fast.double(), network.double()(image.double()), atol=1e-4, rtol=1e-4)


def random_layer(rng):
    """A convolution or a norm with any arguments, and an input for it."""
    dims, inputs, outputs = rng.choice([2, 3]), rng.choice([1, 2, 6, 16]), rng.choice([1, 2, 3, 8, 18])
    kind, bias = rng.choice(["plain", "plain", "transposed", "doubling", "norm"]), rng.random() < 0.7
    kernel, stride, padding = ([rng.choice(choices) for _ in range(dims)] for choices in ((1, 2, 3), (1, 1, 2), (0, 1)))
    dilation, groups = rng.choice([1, 1, 1, 2]), rng.choice([1, 1, 2]) if inputs % 2 == outputs % 2 == 0 else 1
    plain, transposed = getattr(nn, f"Conv{dims}d"), getattr(nn, f"ConvTranspose{dims}d")
    sides = [rng.randint(5, 8) for _ in range(dims)]
    if kind == "plain":
        layer = plain(inputs, outputs, kernel, stride, padding, dilation, groups, bias)
    elif kind == "transposed":
        extra = [rng.randrange(step) for step in stride]
        layer = transposed(inputs, outputs, kernel, stride, padding, extra, groups, bias, dilation)
    elif kind == "doubling":
        reach, sides = rng.choice([0, 1]), [rng.randint(1, 4) for _ in range(dims)]
        layer = transposed(inputs, outputs, 2 + reach, 2, reach, reach, bias=bias)
    else:
        norms = [getattr(nn, f"{name}Norm{dims}d")(inputs, affine=bias) for name in ("Batch", "Instance")]
        layer = rng.choice([*norms, nn.GroupNorm(min(inputs, 2), inputs, affine=bias)])
        for values in (*layer.parameters(), *(part for part in layer.buffers() if part.is_floating_point())):
            values.uniform_(0.5, 2)
    return layer.eval(), 1 + torch.randn(rng.choice([1, 3]), inputs, *sides)


@pytest.mark.parametrize("bfloat16", [False, True] if has_bfloat16() else [False])
def test_any_layer_gives_torchs_result(bfloat16):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(200):
        layer, image = random_layer(rng)
        image = image.bfloat16() if bfloat16 else image
        with precision(bfloat16), FastKernels():
            fast = layer(image)
        assert fast.dtype == image.dtype
        # bfloat16 has 8 bits, and rounds the weights and the result.
        tolerance = 2**-6 if bfloat16 else 1e-5
        exact = layer.double()(image.double())
        torch.testing.assert_close(fast.double(), exact, atol=tolerance, rtol=tolerance, msg=str(layer))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: setattr(layer.weight, "data", 2 * layer.weight),
        lambda layer: layer.weight.detach().numpy().fill(1),
        lambda layer: layer.load_state_dict(nn.Conv2d(2, 3, 3).state_dict()),
    ],
)
@pytest.mark.parametrize("inference_mode", [False, True])
def test_changed_weights_are_used(change, inference_mode):
    with torch.inference_mode(inference_mode), torch.no_grad():
        layer, image = nn.Conv2d(2, 3, 3), torch.randn(1, 2, 6, 6)
        with FastKernels():
            layer(image)
            change(layer)
            fast = layer(image)
        torch.testing.assert_close(fast, layer(image))


class WithSkip(nn.Module):
    """Two layers before its dropout, and one that also takes their output. It changes its tensors in place."""

    def __init__(self, fault, skip_first):
        super().__init__()
        self.stem, self.fault, self.skip_first = (
            nn.ModuleList(nn.Conv3d(2, 2, 3, padding=1) for _ in "ab"),
            fault,
            skip_first,
        )
        self.deep, self.last = nn.Conv3d(2, 3, 3, padding=1), nn.Conv3d(5, 2, 3, padding=1)

    def forward(self, image):
        skip = self.stem[0](image).mul_(2)
        # No dropout switch sees this noise.
        skip = self.stem[1](skip + torch.randn(skip.shape) if self.fault == "noise" else skip).add_(1).relu_()
        deep = self.deep(functional.dropout(skip, 0.3))
        if self.fault == "changed skip":
            skip += deep[:, :2]
        joined = torch.cat([skip, deep] if self.skip_first else [deep, skip], dim=1)
        return self.last(joined.relu_() if self.fault == "changed join" else joined)


@pytest.mark.parametrize(("batch_size", "skip_first"), [(1, False), (4, True)])
@pytest.mark.parametrize(
    ("fault", "once", "every_pass"), [(None, 3, 2), ("noise", 3, 3), ("changed skip", 3, 2), ("changed join", 2, 2)]
)
def test_shared_layers_run_once_and_change_nothing(fault, once, every_pass, batch_size, skip_first, monkeypatch):
    network, image = WithSkip(fault, skip_first), torch.randn(1, 2, 16, 8, 8)
    inferer = MCDropoutInferer(12, SlidingWindowInferer(8, overlap=0), seed=0, sample_batch_size=batch_size)
    calls = []

    def counted(*arguments):
        convolve = packed_convolution(*arguments)
        return lambda *tensors: calls.append(1) or convolve(*tensors)

    monkeypatch.setattr("monai_uq.inferers.convolutions.packed_convolution", counted)
    shared = inferer.predict(image, network)
    most = 2 * (once + every_pass * 12 // batch_size)
    # Samples that come one by one are first seen to differ in the second pass.
    assert len(calls) == most - 2 * (fault == "noise" and batch_size == 1)
    monkeypatch.setattr("monai_uq.inferers.passes.SharedLayers", lambda _: None)
    torch.testing.assert_close(shared.maps(), inferer.predict(image, network).maps())

"""These tests run on a GPU or, without one, under a script that holds CPU tensors to CUDA's rules."""

import os
import runpy
import warnings
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

# The script remembers which tensors lie on its GPU, and libraries cache some from one test to the next.
_load_once = cache(runpy.run_path)


@pytest.fixture
def cuda():
    """A function that gives the number of times that a call has waited for the GPU."""
    if torch.cuda.is_available():
        yield _count_real_waits
        return
    if not os.environ.get("MONAI_UQ_PRETEND_CUDA"):
        pytest.skip("needs a CUDA device, or a script in MONAI_UQ_PRETEND_CUDA that pretends one")
    script = _load_once(os.environ["MONAI_UQ_PRETEND_CUDA"])

    def count_waits(function):
        script["syncs"].clear()
        function()
        return script["syncs"].total()

    with script["pretend_cuda"](), _QuickHalfConvolutions():
        yield count_waits


@pytest.fixture
def layers_seen(cuda):
    """The device and dtype of each convolution's output, as a set that grows while networks run."""
    seen = set()

    def note(layer, inputs, output):
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
            seen.add((output.device.type, output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield seen


class _QuickHalfConvolutions(TorchDispatchMode):
    """A CPU is very slow in half precision. Like a GPU, this sums in float32 and rounds the result."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_convolution = function.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.convolution_backward)
        if not (is_convolution and args[0].dtype == torch.float16):
            return function(*args, **kwargs or {})
        output = function(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
        return tree_map_only(torch.Tensor, torch.Tensor.half, output)


def _count_real_waits(function):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            function()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)

"""bfloat16 on the CPU, around a fault of torch's convolutions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = (torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d)
# Torch 2.13 gives the weights of a bfloat16 convolution wrong gradients if a side of its input is shorter.
_SHORTEST_SIDE = 3


class _NarrowInFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _CONVOLUTIONS and args and min(args[0].shape[2:]) < _SHORTEST_SIDE:
            with torch.autocast("cpu", enabled=False):
                return func(args[0].float(), *args[1:], **kwargs or {})
        return func(*args, **kwargs or {})


@contextmanager
def cpu_bfloat16() -> Iterator[None]:
    """Within the block, the CPU computes in bfloat16, but convolves in float32 where a side is under 3 voxels."""
    with torch.autocast("cpu", torch.bfloat16), _NarrowInFloat32():
        yield

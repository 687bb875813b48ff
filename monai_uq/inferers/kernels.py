"""Faster CPU kernels for the same arithmetic, chosen call by call so that the network itself is never changed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MIN_CHEAP_MASK, _MASK_BLOCK = 1 << 15, 1 << 18


class FastKernels(TorchFunctionMode):
    """While entered, this thread's float32 convolutions on the CPU run in oneDNN with the channels last.

    Left alone, torch unfolds the image for a batch of one, which is several times slower.
    """

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        faster = _FASTER.get(function)
        if faster and args and _is_plain_cpu_image(args[0]) and (output := faster(*args, **kwargs or {})) is not None:
            return output
        return function(*args, **kwargs or {})


def suits_cheap_dropout(values: Any) -> bool:
    return type(values) is torch.Tensor and values.is_cpu and values.numel() >= _MIN_CHEAP_MASK


def cheap_dropout(values: torch.Tensor, rate: float, bits: np.random.BitGenerator) -> torch.Tensor:
    """Element-wise dropout of a CPU tensor from 16 random bits a value, which meet ``rate`` to within 1e-5."""
    values = values if values.is_contiguous(memory_format=_format_of(values)) else values.contiguous()
    output, dropped = torch.empty_like(values), min(round(rate * 65536), 65535)
    sources, targets = (it.as_strided((it.numel(),), (1,)).split(_MASK_BLOCK) for it in (values, output))
    # Block by block, the mask stays in the cache.
    for source, target in zip(sources, targets, strict=True):
        kept = bits.random_raw(-(-len(source) // 4)).view(np.uint16)[: len(source)] >= dropped
        target.copy_(torch.from_numpy(kept.view(np.uint8)))
        torch.addcmul(source.new_zeros(()), source, target, value=1 / (1 - dropped / 65536), out=target)
    return output


def _format_of(values: torch.Tensor) -> torch.memory_format:
    return _CHANNELS_LAST.get(values.dim(), torch.contiguous_format)


def _is_plain_cpu_image(image: Any) -> bool:
    usual = type(image) is torch.Tensor and image.is_cpu and image.dtype == torch.float32 and image.dim() in (4, 5)
    return usual and torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    # Unlike contiguous(), this also restrides a single channel, from which the output takes its layout.
    return tensor.to(memory_format=_format_of(tensor))


def _convolve(image: torch.Tensor, weight: torch.Tensor, *rest: Any, **named: Any) -> torch.Tensor | None:
    """Of a call as torch's modules make it; None for any other."""
    if named or len(rest) != 5 or image.dim() != weight.dim() or not all(type(it) is tuple for it in rest[1:4]):
        return None
    bias, stride, padding, dilation, groups = rest
    return torch.mkldnn_convolution(_channels_last(image), weight, bias, padding, stride, dilation, groups)


def _instance_norm(
    image: torch.Tensor, running_mean: Any = None, running_var: Any = None, *rest: Any, **named: Any
) -> torch.Tensor | None:
    if rest or running_mean is not None or not named.get("use_input_stats"):
        return None
    return _group_norm(image, image.shape[1], named["weight"], named["bias"], named["eps"])


def _group_norm(image: torch.Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """With the channels last, torch's own kernel loses up to three digits, and its instance norm copies twice."""
    channels, space = image.shape[1], tuple(range(2, image.dim()))

    def group_mean(values: torch.Tensor) -> torch.Tensor:
        means = values.mean(space).view(len(image), num_groups, -1).mean(dim=2)
        return means.repeat_interleave(channels // num_groups, dim=1).view(len(image), channels, *[1] * len(space))

    mean = group_mean(image)
    output = image - mean
    scale = (group_mean(output.square_()) + eps).rsqrt()
    scale = scale if weight is None else scale * weight.view(scale.shape[1:])
    shift = -mean * scale if bias is None else bias.view(scale.shape[1:]) - mean * scale
    return torch.addcmul(shift, image, scale, out=output)


_FASTER: dict[Callable, Callable] = {
    torch.conv2d: _convolve,
    torch.conv3d: _convolve,
    functional.instance_norm: _instance_norm,
    functional.group_norm: _group_norm,
}

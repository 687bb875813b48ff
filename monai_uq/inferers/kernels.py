"""Faster CPU kernels for the same arithmetic, chosen call by call so that the network itself is never changed."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from monai_uq.upstream.torch_internals import fused_transposed_convolution

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Values of one layer that are worth a copy. More are the logits of many classes.
_MAX_SHARED = 1 << 25


class FastKernels(TorchFunctionMode):
    """While entered, this thread's float32 convolutions on the CPU run in oneDNN with the channels last.

    Left alone, torch unfolds the image for a batch of one, which is several times slower.

    Args:
        shared: kept from pass to pass, to compute the convolutions before the first dropout once.
    """

    def __init__(self, shared: "SharedLayers | None" = None) -> None:
        super().__init__()
        self.faster = _FASTER
        if shared:
            shared.restart()
            self.faster = _FASTER | dict.fromkeys((torch.conv2d, torch.conv3d), shared.convolve)

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        faster = self.faster.get(function)
        if faster and args and _is_plain_cpu_image(args[0]) and (output := faster(*args, **kwargs or {})) is not None:
            return output
        return function(*args, **kwargs or {})


class SharedLayers:
    """The leading convolutions of the passes over one window.

    One is reused only if its weights and every input value are the same. Each pass that repeats them all tries
    one more, until one differs, so that no more is held than the samples really share.
    """

    def __init__(self) -> None:
        self._known: list[tuple[torch.Tensor, tuple, torch.Tensor]] = []
        self._position = 0
        self._depth: float = math.inf

    def restart(self) -> None:
        self._position = 0

    def forget(self) -> None:
        self._known.clear()

    def convolve(self, image: torch.Tensor, *rest: Any, **named: Any) -> torch.Tensor | None:
        position, self._position = self._position, self._position + 1
        if named or position >= self._depth or position > len(self._known):
            return _convolve(image, *rest, **named)
        if position == len(self._known):
            output = _convolve(image, *rest)
            if output is not None and output.numel() <= _MAX_SHARED:
                # Copies, since the network may change any of them in place, as dropped weights do.
                self._known.append((image.clone(), tuple(map(_copy_of, rest)), output.clone()))
            self._position += self._depth == math.inf
            return output
        before, arguments, known = self._known[position]
        if len(rest) == len(arguments) and all(map(_is_same, rest, arguments)) and torch.equal(image, before):
            return known.clone()
        if image.shape == before.shape:
            self._depth = position
        del self._known[position:]
        self._position += 1
        return _convolve(image, *rest)


def _copy_of(argument: Any) -> Any:
    return argument.clone() if torch.is_tensor(argument) else argument


def _is_same(first: Any, second: Any) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        return torch.equal(first, second)
    return not (torch.is_tensor(first) or torch.is_tensor(second)) and first == second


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
    if named or len(rest) != 5 or image.dim() != weight.dim() or not all(type(part) is tuple for part in rest[1:4]):
        return None
    bias, stride, padding, dilation, groups = rest
    return torch.mkldnn_convolution(_channels_last(image), weight, bias, padding, stride, dilation, groups)


def _convolve_transposed(image: torch.Tensor, weight: torch.Tensor, *rest: Any, **named: Any) -> torch.Tensor | None:
    if named or len(rest) != 6 or image.dim() != weight.dim() or rest[4] != 1 or type(rest[1]) is not tuple:
        return None
    bias, stride, padding, extra, _, dilation = rest
    # Of torch's operators, only this one always takes oneDNN's kernel.
    convolve = fused_transposed_convolution()
    return convolve(_channels_last(image), weight, bias, padding, extra, stride, dilation, 1, "none", [], "")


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
    torch.conv_transpose2d: _convolve_transposed,
    torch.conv_transpose3d: _convolve_transposed,
    functional.instance_norm: _instance_norm,
    functional.group_norm: _group_norm,
}

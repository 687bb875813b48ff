"""Faster CPU kernels for the same arithmetic, chosen call by call so that the network itself is never changed."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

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

    def __torch_function__(
        self, function: Callable, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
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
        self._known: list[tuple[torch.Tensor, tuple[object, ...], torch.Tensor]] = []
        self._position = 0
        self._depth: float = math.inf

    def restart(self) -> None:
        self._position = 0

    def forget(self) -> None:
        self._known.clear()

    def convolve(self, image: torch.Tensor, *rest: object, **named: object) -> torch.Tensor | None:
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


def _copy_of(argument: object) -> object:
    return argument.clone() if torch.is_tensor(argument) else argument


def _is_same(first: object, second: object) -> bool:
    if torch.is_tensor(first) and torch.is_tensor(second):
        return torch.equal(first, second)
    return not (torch.is_tensor(first) or torch.is_tensor(second)) and first == second


def channels_last_format(values: torch.Tensor) -> torch.memory_format:
    """Return the layout that puts the channels of a batch of 2D or 3D images last, or else the plain one."""
    return _CHANNELS_LAST.get(values.dim(), torch.contiguous_format)


def _is_plain_cpu_image(image: object) -> bool:
    usual = type(image) is torch.Tensor and image.is_cpu and image.dtype == torch.float32 and image.dim() in (4, 5)
    return usual and torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    # Unlike contiguous(), this also restrides a single channel, from which the output takes its layout.
    return tensor.to(memory_format=channels_last_format(tensor))


def _convolve(image: torch.Tensor, *rest: object, **named: object) -> torch.Tensor | None:
    """Return the result of a call as torch's modules make it, and None for any other."""
    match rest:
        case torch.Tensor() as weight, bias, tuple(stride), tuple(padding), tuple(dilation), Integral() as groups:
            if not named and image.dim() == weight.dim() and isinstance(bias, torch.Tensor | None):
                image = _channels_last(image)
                return torch.mkldnn_convolution(image, weight, bias, padding, stride, dilation, int(groups))
    return None


def _convolve_transposed(image: torch.Tensor, *rest: object, **named: object) -> torch.Tensor | None:
    match rest:
        case torch.Tensor() as weight, bias, tuple(stride), padding, extra, 1, dilation:
            if not named and image.dim() == weight.dim():
                # Of torch's operators, only this one always takes oneDNN's kernel.
                convolve, image = fused_transposed_convolution(), _channels_last(image)
                return convolve(image, weight, bias, padding, extra, stride, dilation, 1, "none", [], "")
    return None


def _instance_norm(
    image: torch.Tensor, *, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float, **named: object
) -> torch.Tensor | None:
    if named["running_mean"] is not None or not named["use_input_stats"]:
        return None
    return _group_norm(image, image.shape[1], weight, bias, eps)


def _group_norm(
    image: torch.Tensor, num_groups: int, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    """Return the group norm of a batch.

    With the channels last, torch's own kernel loses up to three digits, and its instance norm copies twice.
    """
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

"""Faster CPU kernels for the same arithmetic, chosen call by call so that the network itself is never changed."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from typing_extensions import Self

from monai_uq.inferers import norms
from monai_uq.inferers.convolutions import Geometry, PreparedKernels
from monai_uq.inferers.layout import channels_last
from monai_uq.inferers.sharing import SharedLayers
from monai_uq.upstream.processor import has_bfloat16
from monai_uq.upstream.torch_internals import without_function_modes

_CONVOLUTIONS = {torch.conv2d, torch.conv3d}
_TRANSPOSED_CONVOLUTIONS = {torch.conv_transpose2d, torch.conv_transpose3d}
# Through these, a network can change its weights without torch's counting it.
_UNCOUNTED_ACCESS = {torch.Tensor.data.__get__, torch.Tensor.data.__set__, torch.Tensor.detach}  # type: ignore[attr-defined]


class FastKernels(TorchFunctionMode):
    """While entered, this thread's convolutions and norms on the CPU run with the channels last, without gradients.

    They compute in float32, or in bfloat16 under the CPU's autocast. Enter one object for all passes over an image,
    since it keeps a rearranged copy of the weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kernels = PreparedKernels()
        self._shared: SharedLayers | None = None

    def sharing(self, shared: SharedLayers | None) -> Self:
        """Return these kernels, which from now on compute the layers in ``shared`` only once."""
        self._shared = shared
        return self

    def __torch_function__(
        self, function: Callable, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        with without_function_modes():
            output = self._faster(function, args, kwargs or {})
        if output is None:
            output = function(*args, **kwargs or {})
        if self._shared:
            self._shared.note_call(function, args, output)
        return output

    def _faster(self, function: Callable, args: Sequence[object], kwargs: Mapping[str, object]) -> torch.Tensor | None:
        """Return the result of a call, or None if it is left to torch."""
        images = args[0] if args else None
        if not isinstance(images, torch.Tensor):
            return None
        if function in _UNCOUNTED_ACCESS:
            self._kernels.forget(images)
        elif function in _OTHER_LAYERS and _is_plain_cpu_batch(images):
            return _OTHER_LAYERS[function](*args, **kwargs)
        elif not kwargs and (geometry := _geometry_of(function, args[3:])) and _is_plain_cpu_batch(images):
            return self._convolve(images, args[1], args[2], geometry)
        return None

    def _convolve(self, images: torch.Tensor, weight: object, bias: object, geometry: Geometry) -> torch.Tensor | None:
        if not (isinstance(weight, torch.Tensor) and isinstance(bias, torch.Tensor | None)):
            return None
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else images.dtype
        is_usual = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.dtype == torch.float32
        is_supported = dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16())
        if not (is_usual and is_supported and images.dim() == weight.dim() == 2 + len(geometry.stride)):
            return None
        output = self._shared.convolve(self._kernels, images, weight, bias, geometry, dtype) if self._shared else None
        if output is not None:
            return output
        images = channels_last(images, dtype)
        return self._kernels.kernel(weight, geometry, images)(images, bias)


def _geometry_of(function: Callable, arguments: Sequence[object]) -> Geometry | None:
    """Return the geometry of a convolution that is called as torch's modules do, and None for any other call."""
    match arguments:
        case tuple(stride), tuple(padding), tuple(dilation), Integral() as groups if function in _CONVOLUTIONS:
            return Geometry(stride, padding, dilation, int(groups)) if len(padding) == len(dilation) > 1 else None
        case tuple(stride), tuple(padding), (list(extra) | tuple(extra)), 1, tuple(dilation) if (
            function in _TRANSPOSED_CONVOLUTIONS
        ):
            is_whole = len(stride) == len(padding) == len(extra) == len(dilation)
            return Geometry(stride, padding, dilation, 1, tuple(extra)) if is_whole else None
    return None


def _is_plain_cpu_batch(images: torch.Tensor) -> bool:
    is_plain = type(images) is torch.Tensor and images.is_cpu and images.dtype in (torch.float32, torch.bfloat16)
    is_batch = images.dim() in (4, 5) and images.numel() > 0
    return is_plain and is_batch and not torch.is_grad_enabled() and torch.backends.mkldnn.is_available()


def _interpolate(images: torch.Tensor, *, mode: str, **named: object) -> torch.Tensor | None:
    """Return a trilinear interpolation of bfloat16 by way of float32, for which torch's kernel is twice as fast."""
    if images.dtype != torch.bfloat16 or mode != "trilinear":
        return None
    return functional.interpolate(images.float(), mode=mode, **named).bfloat16()  # type: ignore[arg-type]


_OTHER_LAYERS: dict[Callable, Callable[..., torch.Tensor | None]] = {
    functional.batch_norm: norms.batch_norm,
    functional.instance_norm: norms.instance_norm,
    functional.group_norm: norms.group_norm,
    functional.interpolate: _interpolate,
}

"""Convolutions on the CPU in oneDNN, with weights that are rearranged once for all passes.

Left alone, torch unfolds the image for a batch of one, which is several times slower, and rearranges the weights in
every call. A layer with few output channels is computed for several voxels at once, to fill the processor's vectors.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from monai_uq.inferers.layout import channels_last
from monai_uq.upstream.onednn import packed_convolution, packed_transposed_convolution
from monai_uq.upstream.torch_internals import version_of

# Takes images (B, C, *spatial) with the channels last, and a bias or None.
Kernel = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]
# A vector of AVX-512 holds the sums of 16 output channels. So few leave half of it idle.
_THIN = 8


@dataclass(frozen=True)
class Geometry:
    """The arguments of a convolution beside its tensors. Only a transposed one has an ``output_padding``."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...] | None = None


class PreparedKernels:
    """The kernel of each weight tensor that has been used. It is prepared anew if the weights change."""

    def __init__(self) -> None:
        self._by_weight = WeakTensorKeyDictionary()

    def kernel(
        self, weight: torch.Tensor, geometry: Geometry, images: torch.Tensor, channels: range | None = None
    ) -> Kernel:
        """Return the kernel for images of this shape and type, which hold only these ``channels`` if any are named."""
        stamp = version_of(weight), weight.data_ptr()
        known_stamp, kernels = self._by_weight.get(weight, (None, {}))
        if known_stamp != stamp or stamp[0] is None:
            kernels = {}
            self._by_weight[weight] = stamp, kernels
        key = geometry, images.dtype, images.shape[-1], channels
        if key not in kernels:
            part = weight if channels is None else weight[:, channels.start : channels.stop]
            prepare = _prepare if geometry.output_padding is None else _prepare_transposed
            kernels[key] = prepare(part.detach().to(images.dtype), geometry, images.shape)
        return kernels[key]

    def forget(self, weight: torch.Tensor) -> None:
        self._by_weight.pop(weight, None)


def _prepare(weight: torch.Tensor, geometry: Geometry, shape: torch.Size) -> Kernel:
    stride, padding, dilation, groups = geometry.stride, geometry.padding, geometry.dilation, geometry.groups
    output_width = shape[-1] + 2 * padding[-1] - weight.shape[-1] + 1
    is_thin = len(weight) <= _THIN and weight.shape[-1] > 1 and _has_wide_vectors()
    if not (is_thin and stride[-1] == dilation[-1] == groups == 1 and output_width % 2 == 0):
        return packed_convolution(weight, stride, padding, dilation, groups, shape)
    # Two neighbours in a row count as one voxel with twice the channels, which is the same memory.
    of_pairs = torch.cat([functional.pad(weight, (0, 1)), functional.pad(weight, (1, 0))])
    convolve = packed_convolution(of_pairs, (*stride[:-1], 2), padding, dilation, 1, shape)

    def in_pairs(images: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        pairs = convolve(images, None if bias is None else torch.cat([bias, bias])).movedim(1, -1)
        return pairs.reshape(*pairs.shape[:-2], output_width, -1).movedim(-1, 1)

    return in_pairs


def _prepare_transposed(weight: torch.Tensor, geometry: Geometry, shape: torch.Size) -> Kernel:
    assert geometry.output_padding is not None
    axes = set(zip(weight.shape[2:], geometry.stride, geometry.padding, geometry.output_padding, strict=True))
    # U-Nets double an axis with a kernel of 2 or of 3.
    doubles = axes == {(2, 2, 0, 0)} or (axes == {(3, 2, 1, 1)} and weight.shape[1] < _THIN)
    if doubles and set(geometry.dilation) == {1}:
        return _prepare_doubling(weight, shape)
    return packed_transposed_convolution(
        weight, geometry.stride, geometry.padding, geometry.output_padding, geometry.dilation, shape
    )


def _prepare_doubling(weight: torch.Tensor, shape: torch.Size) -> Kernel:
    """Return a transposed convolution as a plain one, whose channels are the 4 or 8 voxels that each voxel becomes."""
    num_axes, num_outputs, reach = weight.dim() - 2, weight.shape[1], weight.shape[2] - 2
    if reach:
        # Along an axis, an even voxel takes the weights (middle, none) of two neighbours, and an odd one (last, first).
        weight = functional.pad(weight, (1, 0) * num_axes)
    taps = weight.reshape(*weight.shape[:2], *[1 + reach, 2] * num_axes)
    neighbours, parities = range(2, taps.dim(), 2), range(3, taps.dim(), 2)
    plain = taps.flip(tuple(neighbours)).permute(*parities, 1, 0, *neighbours).flatten(0, num_axes)
    ones = (1,) * num_axes
    convolve = packed_convolution(plain, ones, (reach,) * num_axes, ones, 1, shape)
    # From (B, *spatial, *parities, C) to each axis with its parity. The last parity stays with the channels.
    interleaved = [0, *(index for axis in range(1, num_axes) for index in (axis, axis + num_axes)), num_axes, -1]

    def doubling(images: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        blocks = convolve(images, None if bias is None else bias.repeat(2**num_axes))
        blocks = channels_last(blocks).movedim(1, -1)[(slice(None), *[slice(reach, None)] * num_axes)]
        blocks = blocks.unflatten(-1, (*[2] * (num_axes - 1), -1))
        # The fewer and wider the numbers, the faster the copy.
        word = {4: torch.int32, 8: torch.int64}[math.gcd(blocks.shape[-1] * blocks.element_size(), 8)]
        doubled = blocks.view(word).permute(interleaved).clone(memory_format=torch.contiguous_format)
        sides = (2 * side for side in images.shape[2:])
        return doubled.view(-1).view(images.dtype).view(len(images), *sides, num_outputs).movedim(-1, 1)

    return doubling


@cache
def _has_wide_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"

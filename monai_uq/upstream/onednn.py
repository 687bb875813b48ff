"""oneDNN's convolutions with weights in its own layout, which torch offers under private names alone.

Each function takes the ``shape`` of the images for which the layout is chosen. What it returns takes images of the
weights' type with the channels last, and a bias or None.
"""

from collections.abc import Callable, Sequence

import torch

_NO_ACTIVATION: tuple[str, list[float], str] = ("none", [], "")


def packed_convolution(
    weight: torch.Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    shape: Sequence[int],
) -> Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]:
    """Return a convolution with a copy of these weights."""
    geometry, operators = (padding, stride, dilation, groups), torch.ops.mkldnn
    packed = operators._reorder_convolution_weight(weight.contiguous(), *geometry, shape)
    return lambda images, bias: operators._convolution_pointwise.default(
        images, packed, bias, *geometry, *_NO_ACTIVATION
    )


def packed_transposed_convolution(
    weight: torch.Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    dilation: Sequence[int],
    shape: Sequence[int],
) -> Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]:
    """Return a transposed convolution of one group, with a copy of these weights."""
    geometry, operators = (padding, output_padding, stride, dilation, 1), torch.ops.mkldnn
    packed = operators._reorder_convolution_transpose_weight(weight.contiguous(), *geometry, shape)
    return lambda images, bias: operators._convolution_transpose_pointwise(
        images, packed, bias, *geometry, *_NO_ACTIVATION
    )

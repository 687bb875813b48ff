"""Normalisation of channels-last images on the CPU, in float32 arithmetic whatever their type.

With the channels last, torch's own group norm loses up to three digits, its instance norm copies twice, and all its
norms are slow for few channels. These take the arguments of ``torch.nn.functional``'s, and return None for a call
that they leave to torch.
"""

import torch
from torch.nn import functional

from monai_uq.inferers.layout import channels_last, rows_of

# The channels that fill one of the processor's vectors.
_VECTOR = 16


def batch_norm(
    images: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    *,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    eps: float,
    **_: object,
) -> torch.Tensor | None:
    if training or running_mean is None or running_var is None or images.shape[1] >= _VECTOR:
        return None
    images = channels_last(images)
    output = torch.empty_like(images)
    rows, target = (rows_of(part).flatten(0, 1) for part in (images, output))
    _normalise(rows, running_mean, running_var, weight, bias, eps, target)
    return output


def instance_norm(
    images: torch.Tensor, *, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float, **named: object
) -> torch.Tensor | None:
    if named["running_mean"] is not None or not named["use_input_stats"]:
        return None
    return group_norm(images, images.shape[1], weight, bias, eps)


def group_norm(
    images: torch.Tensor, num_groups: int, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor | None:
    images, num_channels = channels_last(images), images.shape[1]
    if images.dtype == torch.bfloat16 and num_channels >= _VECTOR:
        # The digits that torch's kernel loses are lost already.
        return functional.group_norm(images, num_groups, weight, bias, eps)
    output = torch.empty_like(images)
    # Running statistics in float32 make torch return those of the rows in float32 too.
    unused = torch.zeros(2, images.shape[-1] * num_channels)
    by_group = (-1, num_groups, num_channels // num_groups)
    for rows, target in zip(rows_of(images), rows_of(output), strict=True):
        means, variances = (part.view(by_group) for part in torch.batch_norm_update_stats(rows, *unused, momentum=0))
        mean = means.mean(dim=(0, 2), keepdim=True)
        variance = variances.add_((means - mean).square_()).mean(dim=(0, 2), keepdim=True)
        mean, variance = (part.expand(1, *by_group[1:]).flatten() for part in (mean, variance))
        _normalise(rows, mean, variance, weight, bias, eps, target)
    return output


def _normalise(
    rows: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    target: torch.Tensor,
) -> None:
    """Write the normalised ``rows`` (rows, W * C) to ``target`` in one sweep. The statistics and weights are (C,)."""
    weight = torch.ones_like(mean) if weight is None else weight
    bias = torch.zeros_like(mean) if bias is None else bias
    along_row = torch.stack([weight, bias, mean, variance]).repeat(1, rows.shape[1] // len(mean))
    weight, bias, mean, variance = along_row
    unused = torch.empty(0), torch.empty(0)
    torch.native_batch_norm(rows, weight, bias, mean, variance, False, 0, eps, out=(target, *unused))

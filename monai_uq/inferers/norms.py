"""Normalisation of channels-last images on the CPU, in float32 arithmetic whatever their type.

With the channels last, torch's own group norm loses up to three digits, its instance norm copies twice, and all its
norms are slow for few channels. These take the arguments of ``torch.nn.functional``'s, and return None for a call
that they leave to torch.
"""

import numpy as np
import torch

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
    along_row = _along_row(images, weight, bias)
    along_row[2], along_row[3] = running_mean.numpy(), running_var.numpy()
    _normalise(rows, along_row, eps, target)
    return output


def instance_norm(
    images: torch.Tensor, *, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float, **named: object
) -> torch.Tensor | None:
    if named["running_mean"] is not None or not named["use_input_stats"]:
        return None
    return group_norm(images, images.shape[1], weight, bias, eps)


def group_norm(
    images: torch.Tensor, num_groups: int, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    from monai_uq.inferers.group_moments import fill_group_moments

    images = channels_last(images)
    output, along_row = torch.empty_like(images), _along_row(images, weight, bias)
    means, variances = along_row[2:].reshape(2, images.shape[-1], num_groups, -1)
    whole_numbers, shift = (torch.uint16, 16) if images.dtype == torch.bfloat16 else (torch.uint32, 0)
    rows, targets = rows_of(images), rows_of(output)
    for index, bits in enumerate(rows.view(whole_numbers).numpy()):
        fill_group_moments(bits, shift, means, variances)
        _normalise(rows[index], along_row, eps, targets[index])
    return output


def _along_row(images: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None) -> np.ndarray:
    """Return the weight and the bias, with room for the mean and the variance, for each value of a row: (4, W, C)."""
    along_row = np.empty((4, images.shape[-1], images.shape[1]), np.float32)
    along_row[0] = 1 if weight is None else weight.numpy(force=True)
    along_row[1] = 0 if bias is None else bias.numpy(force=True)
    return along_row


def _normalise(rows: torch.Tensor, along_row: np.ndarray, eps: float, target: torch.Tensor) -> None:
    """Write the normalised ``rows`` (rows, W * C) to ``target`` in one sweep."""
    weight, bias, mean, variance = map(torch.from_numpy, along_row.reshape(4, -1))
    unused = torch.empty(0), torch.empty(0)
    torch.native_batch_norm(rows, weight, bias, mean, variance, False, 0, eps, out=(target, *unused))

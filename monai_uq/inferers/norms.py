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
    images = channels_last(images)
    output, along_row = torch.empty_like(images), _along_row(images, weight, bias)
    # Running statistics in float32 make torch return those of the columns in float32 too.
    unused = torch.zeros(2, along_row[0].size).unbind()
    by_group = along_row.reshape(4, images.shape[-1], num_groups, -1)
    for rows, target in zip(rows_of(images), rows_of(output), strict=True):
        of_columns = torch.batch_norm_update_stats(rows, *unused, momentum=0)
        means, variances = (part.numpy().reshape(by_group.shape[1:]) for part in of_columns)
        by_group[2] = mean = _mean_of_groups(means)
        by_group[3] = _mean_of_groups(variances + (means - mean) ** 2)
        _normalise(rows, along_row, eps, target)
    return output


def _mean_of_groups(values: np.ndarray) -> np.ndarray:
    """Return the means (groups, 1) of values (W, groups, channels of a group). On so few, NumPy is the quicker."""
    return values.sum(axis=0).sum(axis=1, keepdims=True) / values[:, 0].size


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

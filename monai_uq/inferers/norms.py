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
# So many values stay in the cache between the two sums.
_CPU_BLOCK = 1 << 19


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
    by_group = along_row.reshape(4, images.shape[-1], num_groups, -1)
    for rows, target in zip(rows_of(images), rows_of(output), strict=True):
        by_group[2], by_group[3] = _moments_of_groups(rows, by_group.shape[1:])
        _normalise(rows, along_row, eps, target)
    return output


def _moments_of_groups(rows: torch.Tensor, row_shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance (groups, 1) of rows that each hold (W, groups, channels of a group).

    They are the same to the bit for any number of threads. Otherwise a few later roundings to bfloat16 would differ,
    and then all. Torch sums a column in one order if the columns fill whole vectors, so they are padded.
    """
    width = rows.shape[1]
    blocks = rows.split(max(_CPU_BLOCK // width, 1))
    scratch = torch.empty(len(blocks[0]), width + -width % (4 * _VECTOR))
    scratch[:, width:] = 0
    of_blocks = []
    for block in blocks:
        values = scratch[: len(block)]
        values[:, :width] = block
        centre = values.mean(dim=0)
        of_blocks.append([centre.numpy(), values.sub_(centre).square_().mean(dim=0).numpy()])
    means, variances = np.array(of_blocks)[..., :width].swapaxes(0, 1)
    weights = np.array([[len(block) / len(rows)] for block in blocks])

    def of_groups(of_columns: np.ndarray) -> np.ndarray:
        return (weights * of_columns).sum(axis=0).reshape(row_shape).mean(axis=(0, 2))[:, None]

    mean = of_groups(means)
    return mean, of_groups(variances + (means - np.broadcast_to(mean, row_shape).ravel()) ** 2)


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

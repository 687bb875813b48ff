"""How well probabilities (K, *spatial) fit the truth. One channel is the foreground's probability."""

import math

import numpy as np
import torch

from monai_uq.base.errors import InputError
from monai_uq.metrics.error_detection import near_foreground
from monai_uq.uncertainty.activation import Activation

_FLOOR = 1e-7
_NUM_BINS = 20


def counted_voxels(
    y_pred: torch.Tensor, y: torch.Tensor, activation: Activation, margin: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Probabilities and 0/1 truth, each (K, N), of the voxels within ``margin`` of any foreground, or of all.

    ``y`` is class indices (1, *spatial), or one 0/1 mask a channel.
    """
    y_pred, y = (tensor.as_subclass(torch.Tensor).cpu() for tensor in (y_pred, y))
    if y.shape[1:] != y_pred.shape[1:] or len(y) not in (1, len(y_pred)):
        raise InputError(f"y_pred has shape {tuple(y_pred.shape)} and y {tuple(y.shape)}. Put both on one grid.")
    if y_pred.numel() and (y_pred.min() < 0 or y_pred.max() > 1 + 1e-3):
        raise InputError("y_pred must hold probabilities, not logits. Apply the activation first.")
    if y.numel() and (y.min() < 0 or y.max() > (len(y_pred) - 1 if len(y) < len(y_pred) else 1)):
        raise InputError(f"y holds values up to {y.max():g}, which are no indices of {len(y_pred)} channel(s).")
    exclusive = activation == "softmax" and len(y_pred) > 1
    if margin is None:
        y_pred, y = y_pred.flatten(1), y.flatten(1)
    else:
        predicted = y_pred[0] < y_pred.amax(dim=0) if exclusive else y_pred.amax(dim=0) > 0.5
        true = y[int(exclusive and len(y) > 1) :].amax(dim=0) > 0
        near = torch.from_numpy(near_foreground((predicted | true).numpy(), margin))
        y_pred, y = y_pred[:, near], y[:, near]
    return y_pred.double(), (y == torch.arange(len(y_pred))[:, None] if len(y) < len(y_pred) else y).double()


def brier_score(y_pred: torch.Tensor, y: torch.Tensor, activation: Activation) -> float:
    """Of :func:`counted_voxels`: the squared error, summed over softmax classes or averaged over sigmoid channels."""
    return float((y_pred - y).square().mean()) * (len(y_pred) if activation == "softmax" else 1)


def negative_log_likelihood(y_pred: torch.Tensor, y: torch.Tensor, activation: Activation) -> float:
    """Of :func:`counted_voxels`, in nats a voxel. No probability counts as less than 1e-7."""
    exclusive = activation == "softmax" and len(y_pred) > 1
    of_truth = (y_pred * y).sum(dim=0) if exclusive else y_pred.where(y > 0, 1 - y_pred)
    return float(-of_truth.clamp(min=_FLOOR).log().mean())


def reliability_bins(y_pred: torch.Tensor, y: torch.Tensor, activation: Activation) -> np.ndarray:
    """Of :func:`counted_voxels`: (S, 3, 20), for each structure the sums of probability, truth and voxels by bin."""
    first = int(activation == "softmax" and len(y_pred) > 1)
    # As in MONAI, a bin holds its upper edge, and the edges are spread a little so that rounding does not decide.
    upper_edges = torch.linspace(0, 1 + torch.finfo(torch.float32).eps, _NUM_BINS + 1)[1:]
    bins = []
    for probability, truth in zip(y_pred[first:], y[first:], strict=True):
        index = torch.bucketize(probability.float().contiguous(), upper_edges).clamp(max=_NUM_BINS - 1).numpy()
        bins.append([np.bincount(index, weights, _NUM_BINS) for weights in (probability.numpy(), truth.numpy(), None)])
    return np.array(bins, dtype=float)


def expected_calibration_error(bins: np.ndarray) -> float:
    """Of :func:`reliability_bins`: the mean of the structures' own errors, so that opposite ones do not cancel."""
    probability, truth, count = bins.transpose(1, 0, 2)
    return float(np.mean(np.abs(probability - truth).sum(axis=1) / count.sum(axis=1))) if count.any() else math.nan

"""Smooth Gaussian fields with a variance of exactly 1 at every voxel."""

from collections.abc import Sequence

import numpy as np

# In lengths. Knots beyond this add under a ten-thousandth to a voxel's variance.
_REACH = 3


class SmoothField:
    """White noise under a Gaussian filter. Voxels that lie d apart correlate by exp(-d² / (4 length²)).

    The noise lies on knots one length apart, so a longer field costs less, where a filter would cost more.

    Args:
        spacing: of the voxels along each axis.
        length: the filter's standard deviation, in the unit of the spacing.
    """

    def __init__(self, shape: Sequence[int], spacing: Sequence[float], length: float) -> None:
        self._weights = [_weights(size, length / step) for size, step in zip(shape, spacing, strict=False)]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        field = rng.standard_normal([weights.shape[1] for weights in self._weights], dtype=np.float32)
        for weights in self._weights:
            # This takes the first axis and puts the result last, so the axes end in their order.
            field = np.tensordot(field, weights, (0, 1))
        return field


def _weights(size: int, length: float) -> np.ndarray:
    """(voxels, knots) along one axis, for a length in voxels. Each row has the norm 1."""
    if size == 1 or length < 0.25:
        return np.eye(size, dtype=np.float32)
    knots = np.arange(-_REACH, (size - 1) / length + _REACH + 1)
    weights = np.exp(-((np.arange(size)[:, None] / length - knots) ** 2) / 2)
    return (weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype(np.float32)

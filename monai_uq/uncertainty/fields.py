"""Smooth Gaussian fields with a variance of exactly 1 at every voxel."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import ndtri

# In lengths. Knots beyond this add under a ten-thousandth to a voxel's variance.
_REACH = 3
NUM_STRATA = 16


class SmoothField:
    """White noise under a Gaussian filter. Voxels that lie d apart correlate by exp(-d² / (4 length²)).

    The noise lies on knots one length apart, so a longer field costs less, where a filter would cost more.

    Args:
        spacing: the size of the voxels along each axis.
        length: the filter's standard deviation, in the unit of the spacing.
    """

    def __init__(self, shape: Sequence[int], spacing: Sequence[float], length: float) -> None:
        self._weights = [_weights(size, length / step) for size, step in zip(shape, spacing, strict=False)]

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return self._filtered(self._noise(rng))

    def stratified_draws(self, importance: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield endless fields, of which each is distributed as :meth:`draw`'s, but which differ more evenly.

        Their sum over the voxels, weighted by ``importance``, is a normal number. Each ``NUM_STRATA`` fields in a row
        take that from as many equally likely ranges, in shuffled order.
        """
        direction = importance.astype(np.float32)
        for weights in self._weights:
            direction = np.tensordot(direction, weights, (0, 0))
        direction /= np.linalg.norm(direction) or 1
        while True:
            for share in (rng.permutation(NUM_STRATA) + rng.random(NUM_STRATA)) / NUM_STRATA:
                noise = self._noise(rng)
                yield self._filtered(noise + np.float32(ndtri(share) - np.vdot(noise, direction)) * direction)

    def _noise(self, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal([weights.shape[1] for weights in self._weights], dtype=np.float32)

    def _filtered(self, field: np.ndarray) -> np.ndarray:
        for weights in self._weights:
            # This takes the first axis and puts the result last, so the axes end in their order.
            field = np.tensordot(field, weights, (0, 1))
        return field


def _weights(size: int, length: float) -> np.ndarray:
    """Return the filter (voxels, knots) along one axis, for a length in voxels. Each row has the norm 1."""
    if size == 1 or length < 0.25:
        return np.eye(size, dtype=np.float32)
    knots = np.arange(-_REACH, (size - 1) / length + _REACH + 1)
    weights = np.exp(-((np.arange(size)[:, None] / length - knots) ** 2) / 2)
    return (weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype(np.float32)

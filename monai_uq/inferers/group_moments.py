"""The compiled loop that takes the statistics of a group norm."""

import numpy as np

from monai_uq.uncertainty.compiled import compiled


@compiled
def fill_group_moments(bits: np.ndarray, shift: int, means: np.ndarray, variances: np.ndarray) -> None:
    """Write the mean and the variance of each group, in one sweep and in double precision.

    Torch's own sums depend on the number of threads. In bfloat16 their last bit would change a few later roundings,
    and then all.

    Args:
        bits: (rows, W * C), one channels-last image as whole numbers.
        shift: the places to the left that make them the bits of float32. It is 16 for bfloat16.
        means, variances: (W, groups, channels of a group).
    """
    sums, squares = np.zeros(bits.shape[1]), np.zeros(bits.shape[1])
    for row in range(len(bits)):
        for column in range(bits.shape[1]):
            value = np.float64(np.uint32(np.uint32(bits[row, column]) << np.uint32(shift & 31)).view(np.float32))
            sums[column] += value
            squares[column] += value * value
    count = bits.size // means.shape[1]
    for group in range(means.shape[1]):
        mean = sums.reshape(means.shape)[:, group].sum() / count
        means[:, group] = mean
        variances[:, group] = max(squares.reshape(means.shape)[:, group].sum() / count - mean * mean, 0.0)

"""The compiled loop that blends a window's likeliest classes into those of the windows before it."""

import numpy as np
from numpy import float32

from monai_uq.uncertainty.compiled import compiled


@compiled
def blend_window(
    planes: np.ndarray,
    weight: np.ndarray,
    classes: np.ndarray,
    mean: np.ndarray,
    others: np.ndarray,
    corner: tuple[int, int],
    held: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    num_classes: int,
) -> None:
    """Update the weighted means that are ``held``, and keep each voxel's likeliest classes in falling order.

    A class that a window does not list counts as 0 in it.

    Args:
        planes: (X,), where each of the window's planes is held.
        weight: (X, Y, Z).
        classes: (X, Y, Z, 8), in falling order of their ``mean``.
        others: (X, Y, Z, M, 8), further values of those classes, as whole numbers.
        corner: where the window begins within a plane.
        held: the same four arrays, of the windows so far.
    """
    held_weight, held_classes, held_mean, held_others = held
    count = classes.shape[-1]
    # The candidates are the window's classes, and behind them the earlier ones that are not among those.
    place_of_class, earlier_rank = np.full(num_classes, -1, np.int32), np.empty(2 * count, np.int32)
    means, leading_means, leaders = np.empty(2 * count, float32), np.empty(count, float32), np.empty(count, np.int32)
    earlier_classes, earlier_others = held_classes[0, 0, 0].copy(), held_others[0, 0, 0].copy()
    for x, y, z in np.ndindex(weight.shape):
        i, j, k = planes[x], corner[0] + y, corner[1] + z
        is_first = held_weight[i, j, k] == 0
        held_weight[i, j, k] += weight[x, y, z]
        if is_first:
            for rank in range(count):
                held_classes[i, j, k, rank], held_mean[i, j, k, rank] = classes[x, y, z, rank], mean[x, y, z, rank]
            for other in range(others.shape[3]):
                for rank in range(count):
                    held_others[i, j, k, other, rank] = others[x, y, z, other, rank]
            continue
        share = weight[x, y, z] / held_weight[i, j, k]
        earlier_share = float32(1) - share
        for rank in range(count):
            place_of_class[classes[x, y, z, rank]] = rank
            means[rank], means[count + rank], leading_means[rank] = share * mean[x, y, z, rank], -1, -1
            earlier_rank[rank], leaders[rank] = -1, rank
        for rank in range(count):
            earlier_classes[rank] = held_classes[i, j, k, rank]
            place = place_of_class[earlier_classes[rank]]
            place = place if place >= 0 else count + rank
            means[place] = max(means[place], float32(0)) + earlier_share * held_mean[i, j, k, rank]
            earlier_rank[place] = rank
        for place in range(2 * count):
            _insert_by_rank(leading_means, leaders, means[place], place)
        for rank in range(count):
            place_of_class[classes[x, y, z, rank]] = -1
            place = leaders[rank]
            held_classes[i, j, k, rank] = classes[x, y, z, place] if place < count else earlier_classes[place - count]
            held_mean[i, j, k, rank] = leading_means[rank]
        for other in range(others.shape[3]):
            for rank in range(count):
                earlier_others[other, rank] = held_others[i, j, k, other, rank]
            for rank in range(count):
                place = leaders[rank]
                new = others[x, y, z, other, place] if place < count else 0
                earlier = earlier_others[other, earlier_rank[place]] if earlier_rank[place] >= 0 else 0
                held_others[i, j, k, other, rank] = earlier + share * (float32(new) - earlier) + 0.5


@compiled
def _insert_by_rank(values: np.ndarray, entries: np.ndarray, value: float, entry: int) -> None:
    """Put an entry among those with the largest ``values``, which are in falling order. In a tie the first leads."""
    place = len(values) - 1
    if value > values[place]:
        while place and value > values[place - 1]:
            values[place], entries[place] = values[place - 1], entries[place - 1]
            place -= 1
        values[place], entries[place] = value, entry

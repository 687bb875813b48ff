"""The compiled loop that takes one class of several members into each voxel's likeliest classes."""

import numpy as np
from numpy import float32

from monai_uq.uncertainty.compiled import compiled

# A member's largest probability is held in 16 bits. Classes that are nearer than one step count as tied.
_STEPS = 2**16 - 1


@compiled
def add_class(
    index: int,
    probabilities: np.ndarray,
    members: tuple[np.ndarray, np.ndarray, np.ndarray],
    classes: np.ndarray,
    means: np.ndarray,
    epistemic: np.ndarray,
    start: int,
) -> None:
    """Add the M members' ``probabilities`` (M, n) of one class, at n of the N voxels from ``start``.

    Args:
        members: (M, N) each: the sum of each member's classes so far, its largest probability, and the class of that.
        classes: (4, N), the likeliest so far, in falling order of their ``means``.
        epistemic: (N,), the variance between the members, summed over the classes so far.
    """
    (num_members, count), stop = probabilities.shape, start + probabilities.shape[1]
    # Of tied classes the lowest wins, as in an argmax. The background comes last.
    wins_ties = index == 0
    mean, variance = np.zeros(count, float32), epistemic[start:stop]
    for member in range(num_members):
        own, sums = probabilities[member], members[0][member, start:stop]
        largest, labels = members[1][member, start:stop], members[2][member, start:stop]
        for voxel in range(count):
            mean[voxel] += own[voxel]
            sums[voxel] += own[voxel]
            steps = np.uint16(own[voxel] * float32(_STEPS) + float32(0.5))
            if steps > largest[voxel] or (wins_ties and steps == largest[voxel]):
                largest[voxel], labels[voxel] = steps, index
    mean /= float32(num_members)
    for member in range(num_members if num_members > 1 else 0):
        own = probabilities[member]
        for voxel in range(count):
            variance[voxel] += (own[voxel] - mean[voxel]) ** 2 / float32(num_members)
    # The class sinks through the ranks. Wherever it takes one, the class that had it sinks on in its place.
    sinking, has_risen = np.full(count, index, classes.dtype), np.full(count, wins_ties)
    for rank in range(len(means)):
        held_means, held_classes = means[rank, start:stop], classes[rank, start:stop]
        for voxel in range(count):
            held_mean, held_class, new_mean, new_class = (
                held_means[voxel],
                held_classes[voxel],
                mean[voxel],
                sinking[voxel],
            )
            rises = (new_mean > held_mean) | (has_risen[voxel] & (new_mean == held_mean))
            held_means[voxel], mean[voxel] = max(new_mean, held_mean), min(new_mean, held_mean)
            held_classes[voxel], sinking[voxel] = new_class if rises else held_class, held_class if rises else new_class
            has_risen[voxel] |= rises

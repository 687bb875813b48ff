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
    mean, variance, share = np.zeros(count, float32), epistemic[start:stop], float32(1 / num_members)
    steps, indices = np.empty(count, np.uint16), np.empty(count, classes.dtype)
    for member in range(num_members):
        own, sums = probabilities[member], members[0][member][start:stop]
        for voxel in range(count):
            mean[voxel] += own[voxel] * share
            sums[voxel] += own[voxel]
            steps[voxel], indices[voxel] = np.int32(own[voxel] * float32(_STEPS) + float32(0.5)), index
        _keep_larger(members[1][member][start:stop], members[2][member][start:stop], steps, indices)
    for member in range(num_members if num_members > 1 else 0):
        own = probabilities[member]
        for voxel in range(count):
            variance[voxel] += (own[voxel] - mean[voxel]) * (own[voxel] - mean[voxel]) * share
    # The class sinks through the ranks. Wherever it takes one, the class that had it sinks on in its place.
    indices[:] = index
    for rank in range(len(means)):
        _keep_larger(means[rank][start:stop], classes[rank][start:stop], mean, indices)


@compiled
def _keep_larger(held: np.ndarray, held_classes: np.ndarray, new: np.ndarray, new_classes: np.ndarray) -> None:
    """Swap held and new values (n,), with their classes, where the new are larger. In a tie the lower class wins."""
    for voxel in range(len(held)):
        first, first_class, second, second_class = held[voxel], held_classes[voxel], new[voxel], new_classes[voxel]
        swaps = (second > first) | ((second == first) & (second_class < first_class))
        held[voxel], new[voxel] = (second, first) if swaps else (first, second)
        held_classes[voxel] = second_class if swaps else first_class
        new_classes[voxel] = first_class if swaps else second_class

"""The compiled loop that interpolates between voxels which each keep classes of their own."""

import numpy as np
from numpy import float32, int32, int64

from monai_uq.uncertainty.compiled import compiled
from monai_uq.uncertainty.top_classes import NUM_KEPT

# In voxels. Positions come back from MONAI with rounding errors.
_ON_A_VOXEL = 1e-3
_CLASS_BITS = 2**16 - 1


@compiled
def interpolate_classes(
    positions: np.ndarray,
    coverage: np.ndarray,
    moved_classes: np.ndarray,
    moved_codes: np.ndarray,
    mixed_values: np.ndarray,
    is_mixed: np.ndarray,
    classes: np.ndarray,
    codes: np.ndarray,
    value_of_code: np.ndarray,
    sure: float,
    num_classes: int,
) -> None:
    """Find the classes with the largest values at n ``positions`` (n, 3), between the voxels of a grid.

    Args:
        coverage: (n,), the share of each position that the grid covers. The rest adds to the background's value.
        moved_classes: (n, 4), is filled in.
        moved_codes: (n, V), gets the nearest voxel's codes where those stand for the interpolation.
        mixed_values: (n, 4), gets the classes' values at the other positions, which ``is_mixed`` (n,) marks.
        classes: (X, Y, Z, 4), that each voxel keeps.
        codes: (X, Y, Z, V), of their values, as indices into ``value_of_code``. The least stands for all other classes.
        sure: between voxels whose first class is the same and has more than this value, the nearest stands for all.
    """
    shape = classes.shape[:3]
    classes, codes = classes.reshape(-1, NUM_KEPT), codes.reshape(-1, codes.shape[3])
    corners, weights = np.empty(8, np.uint64), np.empty(8, float32)
    # Of each class that a corner keeps, how far its value exceeds that of the classes which none keeps.
    excess, is_candidate = np.zeros(num_classes, float32), np.zeros(num_classes, np.uint8)
    candidates, leaders = np.empty(8 * NUM_KEPT + 2, np.uint16), np.empty(NUM_KEPT, int64)
    for voxel in range(len(positions)):
        num_corners, corners[0], weights[0], nearest = 1, 0, coverage[voxel], 0
        for axis in range(3):
            position = positions[voxel, axis]
            position = min(position, float32(shape[axis] - 1)) if position > 0 else float32(0)
            below = int(position + float32(_ON_A_VOXEL))
            share = position - float32(below)
            nearest = nearest * shape[axis] + below + (share > 0.5)
            for corner in range(num_corners):
                corners[corner] = int64(corners[corner]) * shape[axis] + below
            if share > _ON_A_VOXEL:
                for corner in range(num_corners):
                    corners[num_corners + corner] = int64(corners[corner]) + 1
                    weights[num_corners + corner] = weights[corner] * share
                    weights[corner] *= float32(1) - share
                num_corners *= 2

        is_plain = coverage[voxel] > 1 - _ON_A_VOXEL
        for corner in range(num_corners if num_corners > 1 else 0):
            is_plain &= classes[corners[corner], 0] == classes[nearest, 0]
            is_plain &= value_of_code[codes[corners[corner], 0]] > sure
        is_mixed[voxel] = not is_plain
        if is_plain:
            for rank in range(NUM_KEPT):
                moved_classes[voxel, rank] = classes[nearest, rank]
            for rank in range(codes.shape[1]):
                moved_codes[voxel, rank] = codes[nearest, rank]
            continue

        # What follows has no branch, since the processor would guess wrong at every other class.
        of_others, num_candidates = float32(0), 1
        candidates[0], is_candidate[0], excess[0] = 0, 1, max(float32(1) - coverage[voxel], float32(0))
        for corner in range(num_corners):
            source, weight = corners[corner], weights[corner]
            least = value_of_code[codes[source, -1]]
            for rank in range(NUM_KEPT):
                least = min(least, value_of_code[codes[source, rank]])
            of_others += weight * least
            for rank in range(NUM_KEPT):
                kept = classes[source, rank]
                candidates[num_candidates] = kept
                num_candidates += 1 - is_candidate[kept]
                is_candidate[kept] = 1
                excess[kept] += weight * (value_of_code[codes[source, rank]] - least)
        for rank in range(NUM_KEPT):
            leaders[rank] = 0
        for candidate in range(num_candidates):
            kept = candidates[candidate]
            # Positive floats rank as their bits do. Behind those stands the class, so that the lowest wins a tie.
            key = int64(float32(excess[kept]).view(int32)) << 16 | _CLASS_BITS - kept
            is_candidate[kept], excess[kept] = 0, 0
            for rank in range(NUM_KEPT):
                leaders[rank], key = max(key, leaders[rank]), min(key, leaders[rank])
        for rank in range(NUM_KEPT):
            moved_classes[voxel, rank] = ~leaders[rank] & _CLASS_BITS
            mixed_values[voxel, rank] = of_others + int32(leaders[rank] >> 16).view(float32)

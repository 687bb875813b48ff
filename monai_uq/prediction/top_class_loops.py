"""The compiled loop that interpolates between voxels which each keep classes of their own."""

import numpy as np
from numpy import float32

from monai_uq.uncertainty.compiled import compiled, insert_by_rank

# In voxels. Positions come back from MONAI with rounding errors.
_ON_A_VOXEL = 1e-3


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
        codes: (X, Y, Z, V), of their values, as indices into ``value_of_code``. The last stands for all other classes.
        sure: between voxels whose first class is the same and has more than this value, the nearest stands for all.
    """
    shape, count = classes.shape[:3], classes.shape[3]
    classes, codes = classes.reshape(-1, count), codes.reshape(-1, codes.shape[3])
    corners, weights = np.empty(8, np.int64), np.empty(8, float32)
    # Of each class that a corner keeps, how far its value exceeds that of the classes which none keeps.
    excess, last_seen = np.empty(num_classes, float32), np.full(num_classes, -1, np.int64)
    candidates = np.empty(8 * count + 1, np.int32)
    leading_values, leaders = np.empty(count, float32), np.empty(count, np.int32)
    for voxel in range(len(positions)):
        num_corners, corners[0], weights[0], nearest = 1, 0, coverage[voxel], 0
        for axis in range(3):
            position = min(max(positions[voxel, axis], float32(0)), float32(shape[axis] - 1))
            below = int(position + float32(_ON_A_VOXEL))
            share = position - float32(below)
            nearest = nearest * shape[axis] + below + (share > 0.5)
            for corner in range(num_corners):
                corners[corner] = corners[corner] * shape[axis] + below
            if share > _ON_A_VOXEL:
                for corner in range(num_corners):
                    corners[num_corners + corner] = corners[corner] + 1
                    weights[num_corners + corner] = weights[corner] * share
                    weights[corner] *= float32(1) - share
                num_corners *= 2

        is_plain = coverage[voxel] > 1 - _ON_A_VOXEL
        for corner in range(num_corners if num_corners > 1 else 0):
            is_plain &= classes[corners[corner], 0] == classes[nearest, 0]
            is_plain &= value_of_code[codes[corners[corner], 0]] > sure
        is_mixed[voxel] = not is_plain
        if is_plain:
            for rank in range(count):
                moved_classes[voxel, rank] = classes[nearest, rank]
            for rank in range(codes.shape[1]):
                moved_codes[voxel, rank] = codes[nearest, rank]
            continue

        of_others, num_candidates = float32(0), 1
        candidates[0], last_seen[0], excess[0] = 0, voxel, float32(1) - coverage[voxel]
        for corner in range(num_corners):
            source, weight = corners[corner], weights[corner]
            least = value_of_code[codes[source, -1]]
            of_others += weight * least
            for rank in range(count):
                kept = classes[source, rank]
                if last_seen[kept] != voxel:
                    candidates[num_candidates], last_seen[kept], excess[kept] = kept, voxel, 0
                    num_candidates += 1
                excess[kept] += weight * (value_of_code[codes[source, rank]] - least)
        for rank in range(count):
            leading_values[rank], leaders[rank] = -np.inf, rank
        for candidate in range(num_candidates):
            insert_by_rank(leading_values, leaders, excess[candidates[candidate]], candidates[candidate])
        for rank in range(count):
            moved_classes[voxel, rank], mixed_values[voxel, rank] = leaders[rank], of_others + leading_values[rank]

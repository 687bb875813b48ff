"""How far two outlines lie apart. The figures equal those of MONAI's metrics."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from monai_uq.base.voxel_runs import VoxelRuns, outermost
from monai_uq.metrics.nearest_voxels import neighbourhood

# A header stores 1 mm as anything from 0.99999 to 1.00001, and a step of one such voxel is within a tolerance of 1 mm.
_HEADER_ROUNDING = 1e-4
_QUANTILE = np.float32(0.95)


def outline_scores(
    predicted: np.ndarray,
    true: np.ndarray,
    shape: Sequence[int],
    spacing: Sequence[float] | np.ndarray,
    tolerance: float,
) -> tuple[float, float]:
    """The HD95 and the surface Dice of two structures, given as flat indices into a grid of ``shape``.

    ``spacing``, ``tolerance`` and the HD95 share one unit. Both count the voxels of each boundary, whatever their area.
    Two empty structures agree fully. If only one is empty, the surface Dice is 0 and the HD95 is the grid's diagonal,
    which is worse than that of any outline, so that a miss cannot improve a mean.
    """
    # In a single slice every voxel would count as surface.
    axes = [axis for axis, size in enumerate(shape) if size > 1] or [0]
    if not len(predicted) or not len(true):
        diagonal = math.hypot(*(shape[axis] * float(spacing[axis]) for axis in axes))
        return (diagonal, 0.0) if len(predicted) or len(true) else (0.0, 1.0)
    ball, reach = neighbourhood(tuple(float(spacing[axis]) for axis in axes)), tolerance * (1 + _HEADER_ROUNDING)
    runs = [VoxelRuns.of(voxels, [shape[axis] for axis in axes]) for voxels in (predicted, true)]
    corners, sizes = np.transpose([own.bounds(ball.margin) for own in runs], (1, 0, 2))
    corner = corners.min(axis=0)
    boundaries = [outermost(own.in_box(corner, (corners + sizes).max(axis=0) - corner)) for own in runs]
    quantiles, num_within, total = [], 0, 0
    for own, other in (boundaries, boundaries[::-1]):
        voxels = np.flatnonzero(own)
        # All is rounded to float32 where MONAI and torch.quantile round it.
        rank = _QUANTILE * np.float32(len(voxels) - 1)
        below, above = math.floor(rank), math.ceil(rank)
        # No distance beyond both the quantile and the tolerance needs to be known.
        distances = np.sort(ball.distances_to(other, voxels, len(voxels) - 1 - above, reach).astype(np.float32))
        low, high = torch.from_numpy(distances[[below, above]])
        quantiles.append(torch.lerp(low, high, float(rank - below)).item())
        num_within += int(np.count_nonzero(distances <= np.float32(reach)))
        total += len(voxels)
    return max(quantiles), float(np.float32(num_within) / np.float32(total))

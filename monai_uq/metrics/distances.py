"""How far two outlines lie apart, by MONAI's metrics."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from monai.metrics import compute_hausdorff_distance, compute_surface_dice

# A header stores 1 mm as anything from 0.99999 to 1.00001, and a step of one such voxel is within a tolerance of 1 mm.
_HEADER_ROUNDING = 1e-4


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
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if not len(predicted) or not len(true):
        diagonal = math.hypot(*(shape[axis] * float(spacing[axis]) for axis in axes))
        return (diagonal, 0.0) if len(predicted) or len(true) else (0.0, 1.0)
    places = [np.array(np.unravel_index(voxels, shape))[axes] for voxels in (predicted, true)]
    corner = np.minimum(*(indices.min(axis=1, keepdims=True) for indices in places)) - 1
    size = np.maximum(*(indices.max(axis=1) for indices in places)) - corner[:, 0] + 2
    masks = torch.zeros(2, 1, 1, *size, dtype=torch.bool)
    for mask, indices in zip(masks, places, strict=True):
        mask[0, 0][tuple(torch.from_numpy(indices - corner))] = True
    steps = [float(spacing[axis]) for axis in axes]
    reach = tolerance * (1 + _HEADER_ROUNDING)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        distance = compute_hausdorff_distance(masks[0], masks[1], include_background=True, percentile=95, spacing=steps)
        overlap = compute_surface_dice(masks[0], masks[1], [reach], include_background=True, spacing=steps)
    return distance.item(), overlap.item()

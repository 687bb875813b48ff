"""How far two outlines lie apart, by MONAI's metrics."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_hausdorff_distance, compute_surface_dice


def outline_scores_on(
    predicted: np.ndarray, true: np.ndarray, shape: Sequence[int], spacing: Any, is_in_mm: bool, tolerance: float
) -> dict[str, float]:
    """:func:`outline_scores` under their columns' names. Without a known voxel size, distances are in pixels."""
    distance, overlap = outline_scores(predicted, true, shape, spacing if is_in_mm else (1, 1, 1), tolerance)
    return {"hd95_mm" if is_in_mm else "hd95_pixels": distance, "surface_dice": overlap}


def outline_scores(
    predicted: np.ndarray, true: np.ndarray, shape: Sequence[int], spacing: Sequence[float], tolerance: float
) -> tuple[float, float]:
    """The HD95 and the surface Dice of two structures, given as flat indices into a grid of ``shape``.

    ``spacing``, ``tolerance`` and the HD95 share one unit. Two empty structures agree fully. If only one is empty,
    there is no distance, and the surface Dice is 0.
    """
    if not len(predicted) or not len(true):
        return (math.nan, 0.0) if len(predicted) or len(true) else (0.0, 1.0)
    # In a single slice every voxel would count as surface.
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    places = [np.array(np.unravel_index(voxels, shape))[axes] for voxels in (predicted, true)]
    corner = np.minimum(*(indices.min(axis=1, keepdims=True) for indices in places)) - 1
    size = np.maximum(*(indices.max(axis=1) for indices in places)) - corner[:, 0] + 2
    masks = torch.zeros(2, 1, 1, *size, dtype=torch.bool)
    for mask, indices in zip(masks, places, strict=True):
        mask[0, 0][tuple(torch.from_numpy(indices - corner))] = True
    steps = [float(spacing[axis]) for axis in axes]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        distance = compute_hausdorff_distance(masks[0], masks[1], include_background=True, percentile=95, spacing=steps)
        overlap = compute_surface_dice(masks[0], masks[1], [tolerance], include_background=True, spacing=steps)
    return distance.item(), overlap.item()

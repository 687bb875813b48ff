"""How well an uncertainty map points at the wrong voxels."""

import numpy as np
from scipy.ndimage import distance_transform_edt, find_objects
from scipy.stats import rankdata


def near_foreground(foreground: np.ndarray, margin: float) -> np.ndarray:
    """Return a mask of the voxels at a Euclidean distance of at most ``margin`` voxels from ``foreground``."""
    near = np.zeros(foreground.shape, dtype=bool)
    for bounds in find_objects(foreground.astype(np.uint8)):
        box = tuple(slice(max(0, axis.start - int(margin)), axis.stop + int(margin)) for axis in bounds)
        near[box] = distance_transform_edt(~foreground[box]) <= margin
    return near


def compute_error_auroc(uncertainty: np.ndarray, y_pred: np.ndarray, y: np.ndarray, margin: float = 2) -> float:
    """Return the AUROC with which the uncertainty finds wrong voxels.

    That is the chance that a wrong voxel is more uncertain than a right one, or NaN if either kind is absent.

    Only voxels within ``margin`` voxels of the predicted or true foreground count: the far background is
    certain and right, and would bring any map close to 1.

    Args:
        uncertainty: one value a voxel, (*spatial).
        y_pred: predicted labels, (*spatial), with 0 for background.
        y: true labels, in the same form.
    """
    counted = near_foreground((y_pred != 0) | (y != 0), margin)
    wrong = (y_pred != y)[counted]
    num_wrong, num_right = int(wrong.sum()), int((~wrong).sum())
    if not num_wrong or not num_right:
        return float("nan")
    ranks = rankdata(uncertainty[counted].astype(np.float64))
    return float((ranks[wrong].mean() - (num_wrong + 1) / 2) / num_right)

"""The score of the QU-BraTS challenge: Dice on the voxels that a map calls certain, less what it discards."""

import math

import numpy as np

_STEPS = 40


def filtered_dice(uncertainty: np.ndarray, y_pred: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The score, and the areas under the curves of Dice, filtered true positives and filtered true negatives.

    Voxels above a threshold are left out, at 41 thresholds from 0 to 1. Where no foreground is left, Dice is 1.

    Args:
        uncertainty: from 0 to 1 for each voxel that counts, such as those in the brain.
        y_pred: their predicted mask.
        y: their true mask.
    """
    if not (y_pred.any() or y.any()):
        return np.full(4, math.nan)
    step = np.ceil(uncertainty.astype(np.float64) * _STEPS).clip(0, _STEPS).astype(np.intp)
    positive, negative, wrong = (
        np.bincount(step[kind], minlength=_STEPS + 1).cumsum() for kind in (y_pred & y, ~(y_pred | y), y_pred != y)
    )
    dice = np.where(positive + wrong > 0, 2 * positive / (2 * positive + wrong).clip(min=1), 1)
    curves = np.array([dice, *((kept[-1] - kept) / max(kept[-1], 1) for kept in (positive, negative))])
    areas = (curves[:, 1:] + curves[:, :-1]).mean(axis=1) / 2
    return np.array([(areas[0] + 2 - areas[1] - areas[2]) / 3, *areas])

"""The score of the QU-BraTS challenge: Dice on the voxels that a map calls certain, less what it discards."""

import numpy as np

_STEPS = 40


def filtered_dice(uncertainty: np.ndarray, y_pred: np.ndarray, y: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Return the score, and the areas under the curves of Dice, filtered true positives and filtered true negatives.

    Voxels above a threshold are left out, at 41 thresholds from 0 to 1. Where no foreground is left, Dice is 1.

    Args:
        uncertainty: from 0 to 1 for each voxel.
        y_pred: the predicted mask.
        y: the true mask.
        region: where true positives and negatives are counted, such as the brain. Dice counts every voxel.
    """
    # Rounded, so that a value which lies on a threshold stays there in float32.
    step = np.ceil((uncertainty.astype(np.float64) * _STEPS).round(5)).clip(0, _STEPS).astype(np.intp)

    def kept(voxels: np.ndarray) -> np.ndarray:
        return np.bincount(step[voxels], minlength=_STEPS + 1).cumsum()

    overlap, wrong = kept(y_pred & y), kept(y_pred != y)
    dice = np.where(overlap + wrong > 0, 2 * overlap / (2 * overlap + wrong).clip(min=1), 1)
    right = kept(y_pred & y & region), kept(~(y_pred | y) & region)
    curves = np.array([dice, *((counts[-1] - counts) / max(counts[-1], 1) for counts in right)])
    areas = (curves[:, 1:] + curves[:, :-1]).mean(axis=1) / 2
    return np.array([(areas[0] + 2 - areas[1] - areas[2]) / 3, *areas])

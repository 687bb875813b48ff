"""Overlap of predicted and true labels."""

import math
from collections.abc import Iterable

import numpy as np


def mean_of_defined(values: Iterable[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return float(np.mean(defined)) if defined else math.nan


def dice(y_pred: np.ndarray, y: np.ndarray) -> float:
    """Return the Dice of two masks: 0 for a false alarm in an empty case, and 1 if both are empty."""
    size = int(y_pred.sum() + y.sum())
    return 2 * int((y_pred & y).sum()) / size if size else 1.0


def dice_of_indices(predicted: np.ndarray, true: np.ndarray) -> float:
    """Return the Dice of two sets of flat indices, which is 1 if both are empty."""
    size, both = len(predicted) + len(true), np.concatenate([predicted, true])
    # This kind of sort merges two sets that are in order already.
    both.sort(kind="stable")
    return 2 * int(np.count_nonzero(both[1:] == both[:-1])) / size if size else 1.0

"""The conformal bound on the error of a size's change between two scans of one patient."""

from collections.abc import Hashable, Sequence
from itertools import combinations

import numpy as np

from monai_uq.uncertainty.conformal import Guarantee, patient_weights

# The record of a run holds the factor of label K under "change_K".
PREFIX = "change_"


def on_average(level: float) -> Guarantee:
    """Labelled pairs are scarce, so their intervals reach the level over all calibrations, and not for most of them."""
    return Guarantee(level, 0.5)


def scale_of_change(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return what a factor multiplies: the mean of the two predicted sizes."""
    return (before + after) / 2


def pairs_within(series: Sequence[Hashable], visits: Sequence[Hashable]) -> np.ndarray:
    """Return the indices (P, 2) of all two scans that follow the same thing in one patient, at different visits."""
    scans_of: dict[Hashable, list[int]] = {}
    for index, one in enumerate(series):
        scans_of.setdefault(one, []).append(index)
    # Two scans at one visit show different things, such as two nodules, and it is not known which is which.
    clear = [own for own in scans_of.values() if len({visits[index] for index in own}) == len(own)]
    return np.array([pair for own in clear for pair in combinations(own, 2)], dtype=int).reshape(-1, 2)


def change_factor(sizes: np.ndarray, true_changes: np.ndarray, patients: np.ndarray, guarantee: Guarantee) -> float:
    """Return the conformal bound on a change's error over :func:`scale_of_change`, or NaN with too few patients.

    Args:
        sizes: (P, 2) predicted in each pair. A pair counts only if both are above 0.
        true_changes: (P,) from the first to the second. They are 0 for rescans, and NaN where unknown.
        patients: (P,) whose each pair is.
    """
    counted = (sizes > 0).all(axis=1) & np.isfinite(true_changes)
    if len(set(patients[counted])) < guarantee.patients_needed:
        return np.nan
    before, after = sizes[counted].T
    errors = np.abs(after - before - true_changes[counted]) / scale_of_change(before, after)
    order, count = np.argsort(errors), len(set(patients[counted]))
    held = np.cumsum(patient_weights(patients[counted].tolist())[order])
    # With 18 patients, the next error up would hold 95% in place of 90%. A bound between two errors still reaches the
    # level wherever larger errors are rarer.
    return float(np.interp(count - guarantee.allowed_misses(count), held, errors[order]))

"""Scores of a figure beside the other figures that it follows in a cohort."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import stats

from monai_uq.calibration.usual_range import MIN_BRIGHTNESS_SCALE, UsualRange

# More outliers on one side than this share are a group of their own, such as scans without contrast.
_MAX_OUTLIERS = 0.25
_CASES_A_TERM, _MIN_FOR_TAILS = 8, 40
# A regression is fitted to the cases within so many standard deviations, and then to the share that it serves best.
_MAX_FITTED_SCORE, _FITTED_SHARE = 3.2, 0.85


def foretold(figures: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Return what a regression on other figures (cases,) expects of these, or NaN if the cases are too few for one."""
    table = np.column_stack([figures, *others])
    design = np.column_stack([np.ones(len(figures)), *others])
    is_usual = (np.abs(UsualRange.of(table, MIN_BRIGHTNESS_SCALE).scores(table)) < _MAX_FITTED_SCORE).all(axis=1)
    if is_usual.sum() < _CASES_A_TERM * design.shape[1]:
        return np.full(len(figures), np.nan)
    is_fitted = is_usual
    for _ in range(4):
        expected = design @ np.linalg.lstsq(design[is_fitted], figures[is_fitted], rcond=None)[0]
        errors = np.abs(figures - expected)
        is_fitted = is_usual & (errors <= np.quantile(errors[is_usual], _FITTED_SHARE))
    return expected


def scores_beside(figures: np.ndarray, references: Sequence[np.ndarray], min_scale: float) -> np.ndarray:
    """Return the scores of logarithms (cases,) less those of the reference that they follow best and a case has."""
    differences = figures[:, None] - np.transpose(references)
    usual = UsualRange.of(differences, min_scale)
    # A reference that few cases have may fit them by chance.
    scores = usual.scores(differences)[:, np.argsort(usual.scale * (1 + 3 / usual.count.clip(min=1)))]
    return scores[np.arange(len(scores)), np.isfinite(scores).argmax(axis=1)]


def with_normal_tails(scores: np.ndarray) -> np.ndarray:
    """Shrink scores of which many are large. A regression may serve most hearts well, and the thickened ones badly."""
    known = np.abs(scores[np.isfinite(scores)])
    return scores / max(1, np.quantile(known, 0.9) / stats.norm.ppf(0.95) if len(known) >= _MIN_FOR_TAILS else 1)


def few_outliers(is_outlying: np.ndarray, scores: np.ndarray) -> Iterator[int]:
    """Yield the outlying cases of each side of the scores (cases,) on which they are few."""
    for side in (scores > 0, scores < 0):
        cases = np.flatnonzero(is_outlying & side)
        if len(cases) <= max(2, _MAX_OUTLIERS * np.isfinite(scores).sum()):
            yield from cases.tolist()

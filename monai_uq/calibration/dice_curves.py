"""Curves from what a model says of one structure to the Dice that it really reaches.

The curve is a line in the soft Dice, or in another raw score if that ranks the cases clearly better. Cross-validation
over the patients picks its slope: nearly 0, exactly 1, or that with the least absolute error. The line flattens at the
Dice that the best-looking cases reach. Below a knee, which at least 95% of the real scans exceed in soft Dice, it falls
as steeply as the degraded copies show. For an absent structure, the curve is the share that is rightly absent, by the
summed probability.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.optimize import isotonic_regression

from monai_uq.prediction.evidence import SOFT_DICE

# How a curve follows its score: hardly, one to one, or as steeply as fits best.
Slope = Literal["constant", "shifted", "fitted"]

# Even a constant rises this much, so that it keeps the order of its score.
_LEAST_SLOPE = 0.01
# Of the Dice's deviation over the score's. A line is no steeper than its points lie.
_SLOPES = np.linspace(0, 1.5, 31)
_FALLS = np.linspace(0, 8, 41)
# The knee lies at this quantile of the real soft Dice, or so many of their deviations lower.
_KNEE_QUANTILE, _KNEE_STEPS = 0.05, np.array([0, 0.5, 1, 2])
# One real scan says as much of real failures as so many degraded copies.
_REAL_WEIGHT = 5
_FEWEST_BEST = 10
_EXAMPLES_A_BIN, _MAX_BINS = 30, 5


@dataclass(frozen=True)
class DiceCurve:
    """Straight pieces through the points (``scores``, ``dices``), and a steeper fall for unusually doubtful results.

    Attributes:
        score: the name of what it takes.
        knee, fall: below a soft Dice of ``knee``, it loses ``fall`` times the difference on top.
    """

    scores: list[float]
    dices: list[float]
    score: str = SOFT_DICE
    knee: float = 0.0
    fall: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < len(self.scores) == len(self.dices):
            raise ValueError("a curve needs a Dice for each of its scores")

    def at(self, scores: np.ndarray | float, soft_dices: np.ndarray | float = 1.0) -> np.ndarray:
        on_curve = np.interp(scores, self.scores, self.dices)
        return np.clip(on_curve - self.fall * np.maximum(self.knee - soft_dices, 0), 0, 1)


def fit_curve(real: np.ndarray, degraded: np.ndarray, score: str, kind: Slope) -> DiceCurve:
    """Return the curve with the least absolute error, from rows (3, N) of the score, the soft Dice and the Dice.

    Real scans set the line. Degraded copies only say how it goes on where real scans are too rare to tell.
    """
    scores, _, dices = real
    slopes = np.array([1.0 if kind == "shifted" else _LEAST_SLOPE])
    if kind == "fitted":
        slopes = np.maximum(_SLOPES * dices.std() / max(scores.std(), 1e-6), _LEAST_SLOPE)
    offsets = np.median(dices - slopes[:, None] * scores, axis=1)
    best = np.abs((offsets[:, None] + slopes[:, None] * scores).clip(0, 1) - dices).mean(axis=1).argmin()
    offset, slope = float(offsets[best]), float(slopes[best])
    # No result is expected to be better than the best-looking ones usually are.
    ceiling = np.quantile(dices[np.argsort(scores)[-max(len(scores) // 10, _FEWEST_BEST) :]], 0.75)
    bend = float(np.clip((ceiling - offset) / slope, np.median(scores), 1))
    on_line = [offset, offset + slope * bend, offset + slope * bend + _LEAST_SLOPE * (1 - bend)]
    # Without a copy that shows otherwise, the soft Dice is taken at its word beyond the real scans.
    falls = _FALLS if degraded.size else _FALLS[1 - slope <= _FALLS]
    return _with_fall(DiceCurve([0.0, bend, 1.0], on_line, score), real, degraded, falls)


def _with_fall(line: DiceCurve, real: np.ndarray, degraded: np.ndarray, falls: np.ndarray) -> DiceCurve:
    """Return the line with the knee and the fall that fit the most doubtful real scans and the degraded copies best."""
    knees = np.quantile(real[1], _KNEE_QUANTILE) - real[1].std() * _KNEE_STEPS
    both = np.concatenate([real, degraded], axis=1)
    weights = np.where(np.arange(both.shape[1]) < real.shape[1], _REAL_WEIGHT, 1)
    is_below = both[1] < knees[0]
    scores, soft_dices, dices = both[:, is_below]
    lost = falls[:, None] * np.maximum(knees[:, None, None] - soft_dices, 0)
    errors = np.abs((line.at(scores) - lost).clip(min=0) - dices) @ weights[is_below]
    knee, fall = np.unravel_index(errors.argmin(), errors.shape)
    return replace(line, knee=float(knees[knee]), fall=float(falls[fall]))


def fit_absence(soft_sizes: np.ndarray, dices: np.ndarray) -> DiceCurve:
    """Return the mean Dice of an empty prediction, which never rises with the summed probability that was left."""
    num_bins = min(max(len(dices) // _EXAMPLES_A_BIN, 1), _MAX_BINS)
    bins = np.searchsorted(np.quantile(soft_sizes, np.arange(1, num_bins) / num_bins), soft_sizes)
    members = [bins == own for own in np.unique(bins)]
    counts = np.sum(members, axis=1)
    # Half an example of each kind, so that a few right ones are no certainty.
    means = (np.dot(members, dices) + 0.5) / (counts + 1)
    falling = isotonic_regression(means, weights=counts, increasing=False).x
    return DiceCurve([float(np.median(soft_sizes[own])) for own in members], falling.tolist(), "soft_size")

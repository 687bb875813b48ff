"""Curves from what a model says of one structure to the Dice that it really reaches."""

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
_FALLS = np.linspace(0, 8, 81)
_KNEE_QUANTILE = 0.05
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
    scores, soft_dices, dices = real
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
    line = DiceCurve([0.0, bend, 1.0], on_line, score, float(np.quantile(soft_dices, _KNEE_QUANTILE)))
    both = np.concatenate([real, degraded], axis=1)
    scores, soft_dices, dices = both[:, both[1] < line.knee]
    # Without a copy that shows otherwise, the soft Dice is taken at its word there.
    falls = _FALLS if degraded.size else _FALLS[1 - slope <= _FALLS]
    errors = (line.at(scores) - falls[:, None] * (line.knee - soft_dices)).clip(min=0) - dices
    return replace(line, fall=float(falls[np.abs(errors).sum(axis=1).argmin()]))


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

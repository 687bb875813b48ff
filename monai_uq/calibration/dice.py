"""The Dice to expect of a structure, and a conformal lower bound on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, logit

from monai_uq.calibration.fit import Example
from monai_uq.prediction.evidence import Evidence
from monai_uq.uncertainty.conformal import Guarantee

# The names of the curve that all structures share, and of the bound on a case's mean.
_ANY, CASE = "any", "case"
# A structure with fewer examples takes the shared curve.
_MIN_EXAMPLES = 20
# No model is taken to be surer than this, in Dice.
_LEAST_DOUBT = 0.01
# Errors beyond this much Dice count linearly, so that a few wild copies do not bend the curve.
_ROBUST_BEYOND = 0.05


@dataclass(frozen=True)
class DiceEstimator:
    """Maps the Dice that a model expects of itself, its soft Dice, to the Dice that it really reaches.

    Nothing else enters. An unusual size or shape goes with errors in degraded copies, but at another site it is
    usually right. A bound uses no fitted curve, so the same patients can serve for both.

    Attributes:
        curves: by label value, the ceiling, offset and slope of a logistic curve over the logit of the soft Dice.
        known_values: the structures that were both found and labelled. Of any other, no Dice is expected.
        error_factors: by label value, how many times the Dice that the model expects to lose it may really lose.
    """

    curves: dict[str, list[float]]
    known_values: list[int]
    error_factors: dict[str, float]

    @classmethod
    def fit(
        cls, examples: Sequence[Example], patients: Sequence[int], copies: Sequence[Example], guarantee: Guarantee
    ) -> "DiceEstimator":
        """Fit the curves to the real cases and the degraded ``copies``, and the bounds to the real cases alone."""
        pairs: dict[str, list[tuple[float, float]]] = {}
        for case in (*examples, *copies):
            for value in sorted(case.evidence.soft_dices.keys() & case.dices.keys()):
                for name in (_ANY, str(value)):
                    pairs.setdefault(name, []).append((case.evidence.soft_dices[value], case.dices[value]))
        curves = {
            name: _fit_curve(*np.transpose(own))
            for name, own in pairs.items()
            if name == _ANY or len(own) >= _MIN_EXAMPLES
        }
        known_values = sorted(int(name) for name in pairs if name != _ANY)
        return cls(curves, known_values, guarantee.bounds(list(map(relative_losses, examples)), patients))

    def expected(self, evidence: Evidence) -> dict[int, float]:
        """Return the expected Dice of each structure that was found. It is NaN for one that is not known."""
        expected = dict.fromkeys(evidence.soft_dices, math.nan)
        for value in expected.keys() & self.known_values:
            curve = np.array(self.curves.get(str(value), self.curves[_ANY]))
            expected[value] = float(_on_curve(curve, np.array(evidence.soft_dices[value])))
        return expected

    def lower_bound(self, soft_dice: float, value: int | None = None) -> float:
        """Return the bound of a structure, or of the case. It is NaN where too few calibration patients had one."""
        factor = self.error_factors.get(CASE if value is None else str(value), math.nan)
        return float(np.maximum(1 - factor * _doubt(soft_dice), 0))


def relative_losses(case: Example) -> dict[str, float]:
    """Return the Dice that was lost, over that which the model expected to lose. A failed case gets no bound."""
    if case.evidence.has_failed or not case.evidence.soft_dices:
        return {}
    labelled = [value for value in case.evidence.soft_dices if value in case.dices]
    losses = {str(value): (1 - case.dices[value]) / _doubt(case.evidence.soft_dices[value]) for value in labelled}
    return losses | {CASE: (1 - case.dice) / _doubt(case.evidence.soft_dice)}


def _on_curve(curve: np.ndarray, soft_dices: np.ndarray) -> np.ndarray:
    ceiling, offset, slope = curve
    return ceiling * expit(offset + slope * logit(soft_dices.clip(0.01, 0.995)))


def _fit_curve(soft_dices: np.ndarray, dices: np.ndarray) -> list[float]:
    """Fit a curve that never falls, so that the expected Dice keeps the order of the soft Dice."""
    # To take the soft Dice at its word. A faint pull towards that settles what the examples leave open.
    identity = np.array([1.0, 0, 1])

    def residuals(curve: np.ndarray) -> np.ndarray:
        return np.concatenate([_on_curve(curve, soft_dices) - dices, 0.02 * (curve - identity)])

    bounds = [0, -np.inf, 0.01], [1, np.inf, np.inf]
    fitted = least_squares(residuals, [0.98, 0, 1], bounds=bounds, loss="soft_l1", f_scale=_ROBUST_BEYOND)
    return fitted.x.round(5).tolist()


def _doubt(soft_dice: float) -> float:
    return 1 - soft_dice + _LEAST_DOUBT

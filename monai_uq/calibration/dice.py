"""The Dice to expect of a structure, and a conformal lower bound on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.special import expit, logit

from monai_uq.calibration.examples import Example
from monai_uq.calibration.familiarity import Familiarity
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.traits import SHAPE, Traits
from monai_uq.uncertainty.conformal import Guarantee

# The names of the curve that all structures share, and of the bound on a case's mean.
_ANY, _CASE = "any", "case"
# A structure with fewer examples takes the shared curve.
_MIN_EXAMPLES = 20
# No model is taken to be surer than this, in Dice.
_LEAST_DOUBT = 0.01
# Errors beyond this much Dice count linearly, so that a few wild copies do not bend the curve.
_ROBUST_BEYOND = 0.05


@dataclass(frozen=True)
class DiceEstimator:
    """The curves are fitted to real cases and degraded copies. The bounds come from the real patients alone.

    A bound uses nothing but the soft Dice, which no fit has touched, so the same patients can serve both.

    Attributes:
        curves: by label value, the ceiling, the offset and a weight for each of :func:`symptoms`.
        known_values: the structures that were both found and labelled. Of any other, no Dice is expected.
        error_factors: by label value, how many times the Dice that the model expects to lose it may really lose.
        has_seen_failures: whether there were degraded copies. Otherwise the curves say nothing of a strange scan.
    """

    curves: dict[str, list[float]]
    known_values: list[int]
    error_factors: dict[str, float]
    has_seen_failures: bool

    @classmethod
    def fit(
        cls,
        examples: Sequence[Example],
        patients: Sequence[int],
        copies: Sequence[Example],
        guarantee: Guarantee,
        familiarity: Familiarity | None,
    ) -> "DiceEstimator":
        rows: dict[str, list[list[float]]] = {}
        for case in (*examples, *copies):
            for value in sorted(case.evidence.soft_dices.keys() & case.dices.keys()):
                row = [*symptoms(case.evidence, case.traits, value, familiarity), case.dices[value]]
                for name in (_ANY, str(value)):
                    rows.setdefault(name, []).append(row)
        curves = {
            name: _fit_curve(np.array(table))
            for name, table in rows.items()
            if name == _ANY or len(table) >= _MIN_EXAMPLES
        }
        known_values = sorted(int(name) for name in rows if name != _ANY)
        return cls(
            curves, known_values, guarantee.bounds(list(map(_relative_errors, examples)), patients), bool(copies)
        )

    def expected(self, evidence: Evidence, traits: Traits, familiarity: Familiarity | None) -> dict[int, float]:
        """Of each structure that was found. NaN for one that is not known."""
        expected = dict.fromkeys(evidence.soft_dices, math.nan)
        for value in expected.keys() & self.known_values:
            curve = np.array(self.curves.get(str(value), self.curves[_ANY]))
            expected[value] = float(_on_curve(curve, np.array(symptoms(evidence, traits, value, familiarity))))
        return expected

    def lower_bound(self, soft_dice: float, value: int | None = None) -> float:
        """Of a structure, or of the case. NaN for a structure that too few calibration patients had."""
        factor = self.error_factors.get(_CASE if value is None else str(value), math.nan)
        return float(np.maximum(1 - factor * _doubt(soft_dice), 0))


def symptoms(evidence: Evidence, traits: Traits, value: int, familiarity: Familiarity | None) -> list[float]:
    """What lowers a structure's Dice: the model's own doubt, an unusual size, and an unusual shape or place."""
    doubt = -float(logit(np.clip(evidence.soft_dices[value], 0.01, 0.995)))
    group = f"{SHAPE}_{value}"
    if familiarity is None or group not in familiarity.groups or group not in traits:
        return [doubt, 0.0, 0.0]
    usual = familiarity.groups[group]
    log_size_ratio = traits[group][0] - usual.centre[0]
    return [doubt, math.log(math.cosh(2 * log_size_ratio)), math.log(max(usual.distance(traits[group]), 1))]


def _on_curve(curve: np.ndarray, symptoms: np.ndarray) -> Any:
    return curve[0] * expit(curve[1] - symptoms @ curve[2:])


def _fit_curve(table: np.ndarray) -> list[float]:
    """To rows of symptoms and a true Dice. No symptom may raise the Dice."""
    # To take the soft Dice at its word. A faint pull towards that settles what the examples leave open.
    start = np.array([1.0, 0, 1, 0, 0])

    def residuals(curve: np.ndarray) -> np.ndarray:
        return np.concatenate([_on_curve(curve, table[:, :-1]) - table[:, -1], 0.02 * (curve - start)])

    bounds = [0, -np.inf, 0, 0, 0], [1, np.inf, np.inf, np.inf, np.inf]
    inside = start + np.array([-0.02, 0, 0, 0.1, 0.1])
    return least_squares(residuals, inside, bounds=bounds, loss="soft_l1", f_scale=_ROBUST_BEYOND).x.round(5).tolist()


def _doubt(soft_dice: float) -> float:
    return 1 - soft_dice + _LEAST_DOUBT


def _relative_errors(case: Example) -> dict[str, float]:
    """The Dice that was lost, over that which the model expected to lose. A failed case gets no bound."""
    if case.evidence.failure:
        return {}
    labelled = [value for value in case.evidence.soft_dices if value in case.dices]
    errors = {str(value): (1 - case.dices[value]) / _doubt(case.evidence.soft_dices[value]) for value in labelled}
    return errors | {_CASE: (1 - case.dice) / _doubt(case.evidence.soft_dice)}

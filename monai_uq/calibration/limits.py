"""The guarantees about the Dice: its lower bound, and the highest threshold at which a result is accepted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from monai_uq.calibration.acceptance import NEVER, PATIENTS_NEEDED, Acceptance
from monai_uq.calibration.dice import Dices
from monai_uq.calibration.fit import CASE, Bounds, Example
from monai_uq.prediction.evidence import Evidence
from monai_uq.uncertainty.conformal import Guarantee

# No result is taken to be surer than this, in Dice.
_LEAST_LOSS = 0.01
# An empty prediction has Dice 1 or 0, so its expected Dice is its chance of being right.
_SURELY_ABSENT = 0.9


@dataclass(frozen=True)
class Judged:
    """A calibration's case with its expected Dice: ``held_out`` from a fit without its patient, ``fitted`` from all."""

    example: Example
    patient: int
    held_out: Dices
    fitted: Dices

    @cached_property
    def relative_losses(self) -> dict[str, float]:
        """The Dice that was lost over that which was expected to be, by kind. A failed case gets no bound."""
        evidence, dices = self.example.evidence, self.example.true_dices
        return {
            _kind(name, evidence): (1 - dices[name]) / _loss(expected)
            for name, expected in self.held_out.items()
            if name in dices and _is_promised(name, evidence)
        }

    def score(self, name: str) -> float:
        """Return how good the case or a structure has looked. The higher figure is the more cautious one."""
        is_judged = name in self.example.true_dices and _is_promised(name, self.example.evidence)
        return max(self.held_out.get(name, NEVER), self.fitted.get(name, NEVER)) if is_judged else NEVER


@dataclass(frozen=True)
class DiceLimits:
    """Both guarantees, for the ``CASE`` and for each structure by its label value.

    Attributes:
        loss_factors: how many times the Dice that it is expected to lose a result may really lose. An empty one has a
            factor of its own.
        acceptances: empty if there were too few patients for a decision.
        by_soft_dice: whether both take the soft Dice in place of the expected one, as in format 1. That format
            decides for whole cases only, and asks their bound to reach the threshold.
    """

    loss_factors: Bounds = field(default_factory=dict)
    acceptances: dict[str, Acceptance] = field(default_factory=dict)
    by_soft_dice: bool = False

    @classmethod
    def fit(cls, cases: Sequence[Judged], guarantee: Guarantee) -> "DiceLimits":
        patients = [case.patient for case in cases]
        acceptances = {}
        for name in dict.fromkeys(name for case in cases for name in case.fitted):
            labelled = [case for case in cases if name in case.example.true_dices]
            owners = [case.patient for case in labelled]
            if len(set(owners)) >= PATIENTS_NEEDED:
                dices = [case.example.true_dices[name] for case in labelled]
                acceptances[name] = Acceptance.fit([case.score(name) for case in labelled], dices, owners)
        return cls(guarantee.bounds([case.relative_losses for case in cases], patients), acceptances)

    def bound(self, name: str, expected: Dices, evidence: Evidence) -> float:
        """Return the lower bound of the Dice of the case or of a structure, or NaN."""
        factor = self.loss_factors.get(_kind(name, evidence), math.nan)
        bound = 1 - factor * _loss(self._figure(name, expected, evidence))
        # To lower a lower bound keeps it valid. NumPy keeps a NaN.
        return float(np.clip(bound, 0, expected.get(name, math.nan)))

    def accepted_up_to(self, name: str, expected: Dices, evidence: Evidence) -> float:
        """Return the highest threshold at which the case, whatever its structures need, or a structure is accepted.

        Risk control alone would accept a plain failure where failures are rare, and mostly failures where few results
        are good. So its expected Dice must reach the threshold too, and so must most of those that look as good. An
        empty prediction must very probably be right.
        """
        if self.by_soft_dice and name != CASE:
            return float(np.minimum(self.accepted_up_to(CASE, expected, evidence), expected.get(name, 1.0)))
        if name not in self.acceptances or name not in expected:
            return math.nan
        acceptance, figure = self.acceptances[name], self._figure(name, expected, evidence)
        if self.by_soft_dice:
            likely = self.bound(name, expected, evidence)
        elif is_found(name, evidence):
            likely = min(figure, acceptance.usually_reached(figure))
        else:
            likely = float(figure >= _SURELY_ABSENT)
        return float(np.minimum(acceptance.highest_min_dice(figure), likely))

    def _figure(self, name: str, expected: Dices, evidence: Evidence) -> float:
        if not self.by_soft_dice:
            return expected.get(name, math.nan)
        return evidence.soft_dice if name == CASE else evidence.soft_dices.get(int(name), math.nan)


def _is_promised(name: str, evidence: Evidence) -> bool:
    return not evidence.has_failed and (name == CASE or int(name) not in evidence.missed)


def _kind(name: str, evidence: Evidence) -> str:
    """Return the name under which a result is bounded. Empty ones are right or wrong as a whole, and so go apart."""
    return name if is_found(name, evidence) else f"{name} empty"


def is_found(name: str, evidence: Evidence) -> bool:
    """Whether the prediction holds this structure or, for the ``CASE``, any."""
    return bool(evidence.found) if name == CASE else int(name) in evidence.found


def _loss(dice: float) -> float:
    return 1 - dice + _LEAST_LOSS

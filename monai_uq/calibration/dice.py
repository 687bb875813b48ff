"""The Dice to expect of a case and of each of its structures."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np
from scipy.stats import rankdata

from monai_uq.calibration.dice_curves import DiceCurve, Slope, fit_absence, fit_curve
from monai_uq.calibration.fit import CASE, Example, folds_of
from monai_uq.prediction.evidence import SOFT_DICE, Evidence

# By name, the Dice of the ``CASE`` and of each structure. One that cannot be told is left out.
Dices = dict[str, float]

# The name of the curve that all structures share, which one with too few examples of its own takes.
_ANY = "any"
_MIN_EXAMPLES, _MIN_ABSENCES = 16, 5
# Another score must rank the cases this much better than the soft Dice, over the root of their number, to replace it.
_CLEARLY_BETTER = 0.4


@dataclass(frozen=True)
class Rivals:
    """The two simplest estimates of a case's Dice: a ``constant``, and its soft Dice plus a ``shift``.

    Attributes:
        errors: the mean absolute error of the "expected" Dice, the "constant" and the "shifted" soft Dice, each on
            patients that it was not fitted to.
    """

    constant: float
    shift: float
    errors: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(cls, examples: Sequence[Example]) -> "Rivals":
        dices = np.array([case.dice for case in examples])
        return cls(float(np.median(dices)), float(np.median(dices - list(map(_own_estimate, examples)))))

    def errors_on(self, case: Example) -> dict[str, float]:
        shifted = min(max(_own_estimate(case) + self.shift, 0), 1)
        return {"constant": abs(self.constant - case.dice), "shifted": abs(shifted - case.dice)}


@dataclass(frozen=True)
class DiceEstimator:
    """Maps the model's own doubt to the Dice that it really reaches.

    Nothing else enters. An unusual size or shape goes with errors in degraded copies, but at another site it is
    usually right.

    Attributes:
        curves: by label value, for a structure that is found.
        known_values: the structures that were both found and labelled. Of any other that is found, nothing is expected.
        absences: by label value, for a structure that is not found, and as ``CASE`` for a scan without any finding.
    """

    curves: dict[str, DiceCurve]
    known_values: list[int]
    absences: dict[str, DiceCurve] = field(default_factory=dict)

    @classmethod
    def fit(cls, examples: Sequence[Example], copies: Sequence[Example], slope: Slope) -> "DiceEstimator":
        """Fit curves with this kind of slope to real cases, and their fall to degraded ``copies``."""
        score = SOFT_DICE if slope == "shifted" else _best_ranking_score(examples)
        real, degraded = _found_rows(examples, score), _found_rows(copies, score)
        curves = {
            name: fit_curve(rows, degraded.get(name, np.zeros((3, 0))), score, slope)
            for name, rows in real.items()
            if name == _ANY or rows.shape[1] >= _MIN_EXAMPLES
        }
        absences = {
            name: fit_absence(*np.transpose(rows))
            for name, rows in _absent_rows(examples).items()
            if len(rows) >= _MIN_ABSENCES
        }
        return cls(curves, sorted(int(name) for name in real if name != _ANY), absences)

    def expected(self, evidence: Evidence) -> Dices:
        """Return what can be expected. A missed structure has Dice 0, and a rightly absent one would have 1."""
        found, absent = dict[int, float](), dict.fromkeys(evidence.missed, 0.0)
        for value, soft_dice in evidence.soft_dices.items():
            curve = self.curves.get(str(value), self.curves.get(_ANY)) if value in self.known_values else None
            found[value] = (
                float(curve.at(evidence.scores(curve.score).get(value, math.nan), soft_dice)) if curve else math.nan
            )
        for value, soft_size in evidence.soft_sizes.items():
            if value not in absent and (curve := self.absences.get(str(value), self.absences.get(_ANY))):
                absent[value] = float(curve.at(soft_size))
        if found or evidence.missed:
            # An absent structure counts, with Dice 0, as often as it is really there.
            of_case = sum(found.values()) / (len(found) + sum(1 - dice for dice in absent.values()))
        else:
            curve = self.absences.get(CASE) if evidence.soft_sizes else None
            of_case = float(curve.at(sum(evidence.soft_sizes.values()))) if curve else math.nan
        dices = {CASE: of_case} | {str(value): dice for value, dice in (found | absent).items()}
        return {name: dice for name, dice in dices.items() if not math.isnan(dice)}


def choose_estimator(
    examples: Sequence[Example], patients: Sequence[int], copies: Sequence[Example]
) -> tuple[DiceEstimator, list[Dices], Rivals]:
    """Choose the kind of slope by cross-validation over the patients.

    Returns:
        The estimator that all cases give, what a fit without its patient expects of each case, and the rivals.
    """
    folds = folds_of(patients, list(map(_own_estimate, examples)))
    held_out: dict[Slope, dict[int, Dices]] = {slope: {} for slope in get_args(Slope)}
    of_rivals: dict[int, dict[str, float]] = {}
    for fold in np.unique(folds):
        own, others = (
            np.flatnonzero(folds == fold).tolist(),
            [examples[row] for row in np.flatnonzero(folds != fold).tolist()],
        )
        for slope, expected in held_out.items():
            estimator = DiceEstimator.fit(others, copies, slope)
            expected |= {row: estimator.expected(examples[row].evidence) for row in own}
        rivals = Rivals.fit(others)
        of_rivals |= {row: rivals.errors_on(examples[row]) for row in own}
    rows = [row for row in of_rivals if all(CASE in expected[row] for expected in held_out.values())]
    errors = {slope: _mean(abs(own[row][CASE] - examples[row].dice) for row in rows) for slope, own in held_out.items()}
    slope = min(errors, key=errors.__getitem__)
    compared = {name: _mean(of_rivals[row][name] for row in rows) for name in ("constant", "shifted")}
    rivals = replace(Rivals.fit(examples), errors={"expected": errors[slope], **compared} if rows else {})
    return DiceEstimator.fit(examples, copies, slope), [held_out[slope][row] for row in range(len(examples))], rivals


def _own_estimate(case: Example) -> float:
    """Return the case's soft Dice. A model that finds nothing believes that nothing is there."""
    return 1.0 if math.isnan(case.evidence.soft_dice) else case.evidence.soft_dice


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values) or 0))


def _best_ranking_score(examples: Sequence[Example]) -> str:
    """Return the name of the raw score whose mean over a case's structures ranks the cases best."""
    cases = [case for case in examples if case.evidence.soft_dices]
    true_ranks, ratings = rankdata([case.dice for case in cases]), {SOFT_DICE: 0.0}
    for name in (SOFT_DICE, *cases[0].evidence.confidences) if cases else ():
        if all(len(case.evidence.scores(name)) == len(case.evidence.found) for case in cases):
            ranks = rankdata([case.evidence.case_mean(case.evidence.scores(name)) for case in cases])
            correlation = np.corrcoef(ranks, true_ranks)[0, 1] if ranks.std() and true_ranks.std() else 0.0
            ratings[name] = correlation + (name == SOFT_DICE) * _CLEARLY_BETTER / math.sqrt(len(cases))
    return max(ratings, key=ratings.__getitem__)


def _found_rows(examples: Sequence[Example], score: str) -> Mapping[str, np.ndarray]:
    """Return by name the rows (3, N) of the score, the soft Dice and the true Dice of structures that were found."""
    rows = defaultdict(list)
    for case in examples:
        for value, own in case.evidence.scores(score).items():
            for name in (_ANY, str(value)) if value in case.dices else ():
                rows[name].append((own, case.evidence.soft_dices[value], case.dices[value]))
    return {name: np.transpose(own) for name, own in rows.items()}


def _absent_rows(examples: Sequence[Example]) -> Mapping[str, list[tuple[float, float]]]:
    """Return by name the summed probability and the true Dice of what was not found, and need not be there."""
    rows = defaultdict(list)
    for case in (case for case in examples if not case.evidence.has_failed):
        evidence, dices = case.evidence, case.true_dices
        for value, soft_size in evidence.soft_sizes.items():
            for name in (_ANY, str(value)) if str(value) in dices and value not in evidence.missed else ():
                rows[name].append((soft_size, dices[str(value)]))
        if evidence.soft_sizes and not evidence.found:
            rows[CASE].append((sum(evidence.soft_sizes.values()), case.dice))
    return rows

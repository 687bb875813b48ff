"""Which cases may go unreviewed, by conformal risk control (Angelopoulos et al., arXiv:2208.02814)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monai_uq.uncertainty.conformal import count_patients, patient_weights

# The share of all cases that may be accepted although their true Dice is too low.
RISK = 0.05
PATIENTS_NEEDED = round(1 / RISK) - 1
NEVER = -1.0
# A share or a quantile of fewer cases says little.
FEWEST_ALIKE = 10
# Those for which the price of the guarantee is shown.
MIN_DICES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95)


@dataclass(frozen=True)
class Acceptance:
    """The score, the true Dice and the weight of each real calibration case, in the order of the true Dice.

    It judges whole cases, or one structure. A case in which that could never be accepted has the score ``NEVER``.
    """

    scores: list[float]
    dices: list[float]
    weights: list[float]

    def __post_init__(self) -> None:
        if not len(self.scores) == len(self.dices) == len(self.weights):
            raise ValueError("a decision needs a Dice and a weight for each of its scores")

    @classmethod
    def fit(cls, scores: Sequence[float], dices: Sequence[float], patients: Sequence[int]) -> "Acceptance":
        rows = np.column_stack([scores, dices, patient_weights(patients)])
        return cls(*rows[np.lexsort(rows.T[[2, 0, 1]])].T.tolist())

    def highest_min_dice(self, score: float) -> float:
        """Return the highest D at which a case with this score may be accepted.

        To accept it is to accept all that look as good. Of n calibration patients, at most RISK * (n + 1) - 1 may
        then be accepted with a true Dice below D.
        """
        allowed = RISK * (sum(self.weights) + 1) - 1
        wrongly_accepted = count_patients(np.array(self.weights), np.greater_equal(self.scores, score))
        too_many = np.flatnonzero(wrongly_accepted > allowed + 1e-9)
        return self.dices[too_many[0]] if len(too_many) else 1.0

    def usually_reached(self, score: float) -> float:
        """Return the Dice that four in five of the cases reach that look as good, or of the ten that look best."""
        scores = np.array(self.scores)
        alike = (scores >= min(score, np.sort(scores)[-FEWEST_ALIKE:][0])) & (scores > NEVER)
        return float(np.quantile(np.array(self.dices)[alike], 0.2)) if alike.any() else 0.0


def price_of_accepting(
    accepted_up_to: Sequence[float], dices: Sequence[float], patients: Sequence[int], fewest_accepted: int = 1
) -> list[dict[str, float]]:
    """Return the rows of ``decisions.csv``, from each case's highest accepted D, or NaN, and its true Dice.

    The share of wrong ones among the accepted is NaN unless ``fewest_accepted`` cases are accepted.
    """
    weights = patient_weights(patients)
    rows = []
    for min_dice in MIN_DICES if len(dices) else ():
        accepted, too_low = np.nan_to_num(accepted_up_to, nan=-math.inf) >= min_dice, np.less(dices, min_dice)
        shares = {"to_review": ~accepted, "wrongly_accepted": accepted & too_low, "below_min_dice": too_low}
        means = {f"share_{name}": float(np.average(cases, weights=weights)) for name, cases in shares.items()}
        share_accepted = 1 - means["share_to_review"]
        among_accepted = (
            means["share_wrongly_accepted"] / share_accepted if accepted.sum() >= fewest_accepted else math.nan
        )
        rows.append({"min_dice": min_dice, **means, "share_wrong_among_accepted": among_accepted})
    return rows

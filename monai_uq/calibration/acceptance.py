"""Which cases may go unreviewed, by conformal risk control (Angelopoulos et al., arXiv:2208.02814)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from monai_uq.calibration.fit import Example
from monai_uq.uncertainty.conformal import count_patients, patient_weights

# The share of all cases that may be accepted although their true Dice is too low.
RISK = 0.05
PATIENTS_NEEDED = round(1 / RISK) - 1
# Those for which the price of the guarantee is shown.
MIN_DICES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95)


@dataclass(frozen=True)
class Acceptance:
    """The soft Dice, the true Dice and the weight of each real calibration case, in the order of the true Dice."""

    soft_dices: list[float]
    dices: list[float]
    weights: list[float]

    @classmethod
    def fit(cls, examples: Sequence[Example], patients: Sequence[int]) -> "Acceptance":
        """A case that has plainly failed is never accepted, so it gets a soft Dice below all others."""
        soft_dices = [-1 if case.evidence.has_failed else case.evidence.soft_dice for case in examples]
        rows = np.column_stack([soft_dices, [case.dice for case in examples], patient_weights(patients)])
        return cls(*rows[np.argsort(rows[:, 1])].T.tolist())

    def is_suspiciously_sure(self, soft_dice: float) -> bool:
        """Whether a case shows under a quarter of the doubt of the surest one here, as copies of one member do."""
        return 1 - soft_dice < (1 - max(self.soft_dices)) / 4

    def highest_min_dice(self, soft_dice: float) -> float:
        """Return the highest D at which a case with this soft Dice may be accepted.

        To accept it is to accept all that look as good. Of n calibration patients, at most RISK * (n + 1) - 1 may
        then be accepted with a true Dice below D.
        """
        allowed = RISK * (sum(self.weights) + 1) - 1
        wrongly_accepted = count_patients(np.array(self.weights), np.greater_equal(self.soft_dices, soft_dice))
        too_many = np.flatnonzero(wrongly_accepted > allowed + 1e-9)
        return self.dices[too_many[0]] if len(too_many) else 1.0


def price_of_accepting(
    accepted_up_to: Sequence[float], dices: Sequence[float], patients: Sequence[int]
) -> list[dict[str, float]]:
    """Return the rows of ``decisions.csv``, from each case's highest accepted D, or NaN, and its true Dice."""
    weights = patient_weights(patients)
    rows = []
    for min_dice in MIN_DICES if len(dices) else ():
        accepted, too_low = np.nan_to_num(accepted_up_to, nan=-math.inf) >= min_dice, np.less(dices, min_dice)
        shares = {"to_review": ~accepted, "wrongly_accepted": accepted & too_low, "below_min_dice": too_low}
        means = {f"share_{name}": float(np.average(cases, weights=weights)) for name, cases in shares.items()}
        rows.append({"min_dice": min_dice, **means})
    return rows

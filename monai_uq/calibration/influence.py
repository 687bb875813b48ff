"""Which of a calibration's cases decide its bounds. A few wrong labels can make every bound useless."""

from collections.abc import Mapping, Sequence

import numpy as np

from monai_uq.calibration.calibration import Calibration, CaseNotes
from monai_uq.calibration.change import ChangeFit
from monai_uq.calibration.dice import CASE, relative_losses
from monai_uq.calibration.fit import Cohort
from monai_uq.calibration.sizes import SizeFit
from monai_uq.calibration.verdict import VerdictFit
from monai_uq.io.tables import Row

# The largest of a hundred Gaussian errors is about four times their median.
_OUTLYING_BEYOND = 6


def influence_rows(notes: Sequence[CaseNotes], cohort: Cohort, calibration: Calibration) -> list[Row]:
    """Return the rows of ``calibration_cases.csv``, with the cases that matter most first.

    A case "sets" the bounds that its error reaches, and is "outlying in" those under which it errs many times more
    than the median.
    """
    examples = [note.of_fit(VerdictFit).example.expecting(cohort.always_present) for note in notes]
    errors = []
    for note, example in zip(notes, examples, strict=True):
        of_sizes = {} if example.evidence.has_failed else note.of_fit(SizeFit).errors
        errors.append(
            _named({region: max(raters) for region, raters in of_sizes.items() if raters}, relative_losses(example))
        )
    dice = calibration.verdicts.dice
    bounds = _named(calibration.sizes.factors, dice.error_factors if dice else {})
    medians = {name: np.median([own[name] for own in errors if name in own]) for name in bounds}
    rows = []
    for case, note, example, own in zip(cohort.cases, notes, examples, errors, strict=True):
        names = [name for name in bounds if own.get(name, 0) > 0]
        row: Row = {"case": case.name, "dice": example.dice, "soft_dice": example.evidence.soft_dice}
        row["sets_bounds"] = " ".join(name for name in names if own[name] >= bounds[name] * (1 - 1e-6))
        row["outlying_in"] = " ".join(name for name in names if own[name] > _OUTLYING_BEYOND * medians[name] > 0)
        row["reason"] = example.evidence.failure({})
        sizes = note.of_fit(ChangeFit)
        rows.append(row | {f"volume_{region}_signed_error": size - true for region, (size, true) in sizes.items()})
    return sorted(rows, key=lambda row: (not row["outlying_in"], not row["sets_bounds"], row["dice"]))


def _named(of_sizes: Mapping[str, float], of_dice: Mapping[str, float]) -> dict[str, float]:
    """Return figures by region under the names that the table shows."""
    named = {f"volume_{region}": figure for region, figure in of_sizes.items()}
    return named | {"dice" if region == CASE else f"dice_{region}": figure for region, figure in of_dice.items()}

"""Which of a calibration's cases decide its bounds. A few wrong labels can make every bound useless."""

from collections.abc import Mapping, Sequence

import numpy as np

from monai_uq.calibration.calibration import Calibration, CaseNotes
from monai_uq.calibration.change import ChangeFit
from monai_uq.calibration.fit import CASE, Cohort
from monai_uq.calibration.limits import Judged
from monai_uq.calibration.sizes import SizeFit
from monai_uq.io.tables import Row

# The largest of a hundred Gaussian errors is about four times their median.
_OUTLYING_BEYOND = 6


def influence_rows(
    notes: Sequence[CaseNotes], judged: Sequence[Judged], cohort: Cohort, calibration: Calibration
) -> list[Row]:
    """Return the rows of ``calibration_cases.csv``, with the cases that matter most first.

    A case "sets" the bounds that its error reaches, or comes nearest to, and is "outlying in" those under which it errs
    many times more than the median.
    """
    rules, factors, errors = calibration.sizes.rules, calibration.verdicts.limits.loss_factors, []
    # Each error is a share of its bound.
    for note, as_judged in zip(notes, judged, strict=True):
        found = {} if as_judged.example.evidence.has_failed else note.of_fit(SizeFit).found
        of_sizes = {
            region: float(rules[region].widening_needed(own.rows).max())
            for region, own in found.items()
            if region in rules and own.truths
        }
        of_dice = {kind: loss / factors[kind] for kind, loss in as_judged.relative_losses.items() if factors.get(kind)}
        errors.append(_named(of_sizes, of_dice))
    by_name = {name: [own[name] for own in errors if name in own] for name in set().union(*errors)}
    medians, reached = ({name: rate(own) for name, own in by_name.items()} for rate in (np.median, _reached))
    rows = []
    for case, note, example, own in zip(cohort.cases, notes, (own.example for own in judged), errors, strict=True):
        row: Row = {"case": case.name, "dice": example.dice, "soft_dice": example.evidence.soft_dice}
        row["sets_bounds"] = " ".join(name for name in own if own[name] >= reached[name] > 0)
        row["outlying_in"] = " ".join(name for name in own if own[name] > _OUTLYING_BEYOND * medians[name] > 0)
        row["reason"] = example.evidence.failure({})
        sizes = note.of_fit(ChangeFit)
        rows.append(row | {f"volume_{region}_signed_error": size - true for region, (size, true) in sizes.items()})
    return sorted(rows, key=lambda row: (not row["outlying_in"], not row["sets_bounds"], row["dice"]))


def _reached(shares: Sequence[float]) -> float:
    return min(max(shares), 1 - 1e-6)


def _named(of_sizes: Mapping[str, float], of_dice: Mapping[str, float]) -> dict[str, float]:
    """Return figures by region under the names that the table shows."""
    named = {f"volume_{region}": figure for region, figure in of_sizes.items()}
    # An empty prediction is right or wrong as a whole, which says nothing of its label.
    found = {kind: figure for kind, figure in of_dice.items() if kind == CASE or kind.isdecimal()}
    return named | {"dice" if kind == CASE else f"dice_{kind}": figure for kind, figure in found.items()}

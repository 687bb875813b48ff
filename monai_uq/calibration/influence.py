"""Which of a calibration's cases decide its bounds. A few wrong labels can make every bound useless."""

from collections.abc import Mapping, Sequence

import numpy as np

from monai_uq.calibration.calibration import Calibration, CaseNotes
from monai_uq.calibration.change import ChangeFit
from monai_uq.calibration.fit import CASE, Cohort
from monai_uq.calibration.limits import Judged
from monai_uq.calibration.sizes import SizeFit, SizeNote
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
    errors, shares = [], []
    for note, as_judged in zip(notes, judged, strict=True):
        sizes = SizeNote({}, {}, "") if as_judged.example.evidence.has_failed else note.of_fit(SizeFit)
        factors, losses = calibration.verdicts.limits.loss_factors, as_judged.relative_losses
        of_dice = {kind: loss / factors[kind] for kind, loss in losses.items() if factors.get(kind)}
        # The rules take a bias out of the errors, and what is left would make a usual case look outlying.
        errors.append(_named(calibration.sizes.plain_errors(sizes), of_dice))
        shares.append(_named(calibration.sizes.shares_of_bounds(sizes), of_dice))
    medians = {name: np.median(own) for name, own in _by_name(errors).items()}
    reached = {name: min(max(own), 1 - 1e-6) for name, own in _by_name(shares).items()}
    rows = []
    for case, note, as_judged, own, share in zip(cohort.cases, notes, judged, errors, shares, strict=True):
        example = as_judged.example
        row: Row = {"case": case.name, "dice": example.dice, "soft_dice": example.evidence.soft_dice}
        row["sets_bounds"] = " ".join(name for name in share if share[name] >= reached[name] > 0)
        row["outlying_in"] = " ".join(name for name in own if own[name] > _OUTLYING_BEYOND * medians[name] > 0)
        row["reason"] = example.evidence.failure({})
        pairs = note.of_fit(ChangeFit)
        rows.append(row | {f"volume_{region}_signed_error": size - true for region, (size, true) in pairs.items()})
    return sorted(rows, key=lambda row: (not row["outlying_in"], not row["sets_bounds"], row["dice"]))


def _by_name(of_cases: Sequence[Mapping[str, float]]) -> dict[str, list[float]]:
    return {name: [own[name] for own in of_cases if name in own] for name in set[str]().union(*of_cases)}


def _named(of_sizes: Mapping[str, float], of_dice: Mapping[str, float]) -> dict[str, float]:
    """Return figures by region under the names that the table shows."""
    named = {f"volume_{region}": figure for region, figure in of_sizes.items()}
    # An empty prediction is right or wrong as a whole, and its size says which.
    found = {kind: figure for kind, figure in of_dice.items() if kind == CASE or kind.isdecimal()}
    return named | {"dice" if kind == CASE else f"dice_{kind}": figure for kind, figure in found.items()}

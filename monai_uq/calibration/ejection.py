"""The ejection fraction of each patient who has the cavity's volume at two or more phases."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

NAME = "ejection_fraction"


def ejection_fractions(
    phases: Iterable[tuple[str | None, Sequence[float]]], failed: Collection[str] = ()
) -> dict[str, list[float]]:
    """From (patient, [volume, std] or [volume, std, truth]) for each stack, the same for each patient, in percent.

    The largest volume is taken as the end of diastole, and the smallest as the end of systole.
    A patient in one of whose stacks nothing was found has none, and neither has one of those who ``failed``.
    """
    by_patient = defaultdict(list)
    for patient, phase in phases:
        if patient is not None and patient not in failed:
            by_patient[patient].append(list(phase))
    fractions = {}
    for patient, stacks in by_patient.items():
        if len(stacks) > 1 and min(stacks)[0] > 0:
            (systole, systole_std, *_), (diastole, diastole_std, *_) = min(stacks), max(stacks)
            left = systole / diastole
            fractions[patient] = [100 * (1 - left), 100 * math.hypot(systole_std, left * diastole_std) / diastole]
            truths = [stack[2] for stack in stacks if len(stack) > 2]
            if truths:
                fractions[patient].append(100 * (1 - min(truths) / max(*truths, 1e-9)))
    return fractions

"""How many more labels a study needs, and the random sample to label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from monai_uq.base.errors import InputError
from monai_uq.cases.lots import draw_patients
from monai_uq.studies.cohort import Cohort
from monai_uq.studies.groups import NOT_RANDOM, GroupMean
from monai_uq.studies.reviewed_labels import can_be_drawn

# Labelled patients a group, from whom the model's error can first be judged.
FIRST_SAMPLE = 10


@dataclass(frozen=True)
class Width:
    """The wanted width of a whole interval, in the unit of the sizes or in percent of the mean."""

    amount: float
    is_percent: bool

    @classmethod
    def parse(cls, width: float | str) -> "Width":
        text = str(width).strip()
        amount = pd.to_numeric(text.removesuffix("%").strip(), errors="coerce")
        if not 0 < amount < np.inf:
            raise InputError(f"width is {width!r}, but must be a size such as 0.5, or a share of the mean such as 10%.")
        return cls(float(amount), text.endswith("%"))

    def around(self, mean: float) -> float:
        return self.amount * abs(mean) / 100 if self.is_percent else self.amount


def more_labels(mean: GroupMean, width: Width | None) -> tuple[float, str]:
    """Return how many further patients to label, or NaN if no number gives the ``width``, and a remark."""
    total, labelled = int(mean.members.sum()), int(mean.labelled.sum())
    to_start = max(min(FIRST_SAMPLE, total) - labelled, 0)
    if mean.reason == NOT_RANDOM:
        return min(FIRST_SAMPLE, total), "Take the present labels out of the list, and label the drawn cases."
    if width is None:
        return to_start, ""
    if mean.corrected is None:
        return to_start or np.nan, "Only labels can show how many the width needs." if to_start else ""
    widths = mean.corrected.widths_with_more_labels()
    narrow_enough = np.flatnonzero(widths <= width.around(mean.corrected.mean))
    if not len(narrow_enough):
        return np.nan, "Even labels for all would not give the wanted width. It needs more patients."
    return max(int(narrow_enough[0]), to_start), ""


def draw_sample(
    cohort: Cohort, groups: pd.Series, means: Sequence[GroupMean], needed: Sequence[float], seed: int
) -> pd.DataFrame:
    """Return the rows of ``to_label.csv``: the cases of random patients, as many a group as any structure needs."""
    counts = pd.Series(needed, [mean.group for mean in means], dtype=float).groupby(level=0).max().fillna(0)
    cases = pd.DataFrame({"patient": cohort.patients, "group": groups})
    cases = cases[can_be_drawn(cohort)]
    if not any(mean.reason == NOT_RANDOM for mean in means):
        has_label = cohort.true_sizes.loc[cases.index].notna().any(axis=1)
        cases = cases[~has_label.groupby([cases["patient"], cases["group"]]).transform("any")]
    drawn = [
        own[own["patient"] == patient]
        for group, own in cases.groupby("group")
        for patient in draw_patients(own["patient"], int(counts.get(group, 0)), seed)
    ]
    return pd.concat([cases[:0], *drawn]).reset_index()

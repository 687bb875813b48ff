"""The one rule for which sizes a study counts."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from monai_uq.base.errors import InputError
from monai_uq.runs.correction_files import CorrectionFiles
from monai_uq.runs.edits import Edits
from monai_uq.runs.marks import FLAGGED, REJECTED, Marks
from monai_uq.studies.cohort import Cohort

# Why a size is left out. Each completes "It is left out, since".
UNFAMILIAR = "the scan or the structure is unfamiliar, or its prediction has failed"
BLANK = "nothing was found, and no calibration says whether the scan is familiar"
WAS_REJECTED = "the reader has rejected the outline"
DAMAGED = "the outline's file was changed after the run, and cannot be read"
CUT_OFF = "the structure is cut off by the field of view, so that its size is only a lower bound"


def read_reviewed(folder: str | Path) -> tuple[Cohort, Marks]:
    """Return the cohort of the run in ``folder`` as its reader has left it, and the reader's marks."""
    cohort = Cohort.read(folder)
    marks = cohort.run.marks
    return after_review(cohort, marks), marks


def after_review(cohort: Cohort, marks: Marks) -> Cohort:
    """Return the cohort with the sizes of corrected outlines, and with the cause for each size that is left out.

    A void scan or structure is left out unless the reader has accepted or corrected it. Whatever the reader has
    rejected is left out, and so is a structure that the field of view cuts off.
    A structure that can be absent, and that was not found in a familiar scan, counts as 0.
    """
    if any(row["mark"] == REJECTED for row in marks.unplaced):
        raise InputError(marks.notice)
    labels, sizes, edits = list(cohort.names), cohort.sizes.to_numpy(copy=True), Edits(cohort.run)
    is_blank = _may_be_blank(cohort).to_numpy()[:, None] & np.ones(sizes.shape, dtype=bool)
    causes = np.select([cohort.is_void.to_numpy(), is_blank], [UNFAMILIAR, BLANK], "").astype(object)
    is_edited = np.zeros(sizes.shape, dtype=bool)
    for row, case in enumerate(cohort.cases.index):
        is_marked = case in marks.of_cases
        edited = edits.sizes(case, is_marked)
        for column, label in enumerate(labels) if is_marked or edited else ():
            if _is_vouched_for(marks, case, label, edited):
                causes[row, column] = ""
            if label in edited and np.isnan(edited[label]):
                causes[row, column] = DAMAGED
            elif label in edited:
                sizes[row, column], is_edited[row, column] = edited[label], True
            if any(mark.in_force == REJECTED for mark in marks.bearing_on(case, label)):
                causes[row, column] = WAS_REJECTED
    framed = partial(pd.DataFrame, index=cohort.cases.index, columns=labels)
    cohort = replace(cohort, sizes=framed(sizes), is_edited=framed(is_edited))
    causes[cohort.is_cut_off.to_numpy() & (causes != WAS_REJECTED)] = CUT_OFF
    return replace(cohort, exclusions=framed(causes))


def needs_a_reader(cohort: Cohort) -> pd.DataFrame:
    """Return whether each size is left out until the reader accepts or corrects it. No mark changes the answer."""
    return cohort.is_void.mask(_may_be_blank(cohort), True, axis=0)


def review_notes(cohort: Cohort, marks: Marks, labels: list[str]) -> list[str]:
    """Return sentences that count what is left out, and the marks that change nothing. They name nobody."""
    causes, notes = cohort.exclusions[labels], []
    for cause in (UNFAMILIAR, BLANK, WAS_REJECTED, DAMAGED, CUT_OFF):
        count = int((causes == cause).any(axis=1).sum())
        if count:
            advice = " Accept or correct it in the viewer, and it counts." if cause in (UNFAMILIAR, BLANK) else ""
            notes.append(f"In {count} scan(s) the model's size is left out, since {cause}.{advice}")
    of_cases = [of_case.values() for of_case in marks.of_cases.values()]
    counts = {
        "have a corrected outline, whose new size counts.": int(cohort.is_edited[labels].any(axis=1).sum()),
        "were rejected, but have another outline now, which counts. Look at them again.": sum(
            any(mark.mark == REJECTED and mark.stale for mark in of_case) for of_case in of_cases
        ),
        "have a label in their folder that does not count. The viewer says which, and why.": sum(
            bool(CorrectionFiles(cohort.run, case).notice) for case in cohort.cases.index
        ),
        "are flagged, which does not leave them out. Accept or reject them.": sum(
            any(mark.mark == FLAGGED for mark in of_case) for of_case in of_cases
        ),
    }
    notes += [f"{count} scan(s) {text}" for text, count in counts.items() if count]
    if count := _num_with_rejected_lesions_left(cohort, marks):
        notes.append(
            f"{count} scan(s) have a rejected lesion that is still in their outline, and counts. Reject it again."
        )
    if marks.unplaced:
        notes.append(f"{len(marks.unplaced)} row(s) of review.csv fit no case or structure. The viewer names them.")
    return notes


def _may_be_blank(cohort: Cohort) -> pd.Series:
    """Whether a scan is empty and of unknown familiarity. None is doubted if a label shows that scans can be empty."""
    can_be_empty = (cohort.true_sizes == 0).all(axis=1).any()
    return (cohort.model_sizes == 0).all(axis=1) & cohort.numbers("familiarity").isna() & (not can_be_empty)


def _is_vouched_for(marks: Marks, case: str, label: str, corrected: Collection[str]) -> bool:
    """Whether the reader has accepted a structure or a union, or has accepted or corrected each of its parts."""
    return marks.is_accepted(case, label) or all(
        part in corrected or marks.is_accepted(case, part) for part in label.split("+")
    )


def _num_with_rejected_lesions_left(cohort: Cohort, marks: Marks) -> int:
    """Count the uncorrected cases with a rejected lesion, as when the label from which the viewer took it is gone."""
    count = 0
    for case, of_case in marks.of_lesions.items():
        rows = cohort.run.lesion_rows[case]
        found = {row.get("lesion") for row in rows if row.get("found", "true").casefold() == "true"}
        is_rejected = any(mark.mark == REJECTED and str(number) in found for number, mark in of_case.items())
        count += is_rejected and case in cohort.cases.index and not cohort.is_edited.loc[case].any()
    return count

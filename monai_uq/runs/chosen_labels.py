"""Telling labels of cases that a reader has chosen from those of a random draw."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.runs.draw import Draw
from monai_uq.runs.label_origin import export_record_of, run_folder_of
from monai_uq.runs.reader import Run


def why_not_random(labels: Iterable[Path]) -> str:
    """Return why these label files are of cases that a reader has chosen, or "" if nothing shows that.

    It knows the corrected labels that lie in a run, and the labels that were exported from one.
    """
    of_runs, of_exports = dict[Path, set[str]](), dict[Path, Path]()
    for label in labels:
        if folder := run_folder_of(label):
            of_runs.setdefault(folder, set()).add(label.absolute().parent.name)
        else:
            of_exports.setdefault(label.absolute().parent, label)
    for folder, label in of_exports.items():
        if export_record_of(label).get("drawn_at_random") is False:
            return f"{folder.parent}: holds the cases that a reader chose to review, which are no random sample."
    for folder, cases in of_runs.items():
        with suppress(InputError):  # Without its tables, a run has no draw to compare with.
            draw = Draw.of(Run(folder))
            known = cases & draw.run.case_rows.keys()
            has_corrections = any(draw.run.outline_of(case).is_corrected for case in known)
            if has_corrections and not (draw.begins_with(known) or known == set(draw.of_studies.cases)):
                return f"{folder}: these of its corrected cases are not its random draw, so they were chosen."
    return ""

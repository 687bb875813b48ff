"""Telling labels of cases that a reader has chosen from those of a random draw."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.runs.draw import Draw
from monai_uq.runs.label_origin import exported_as, run_folder_of
from monai_uq.runs.reader import Run

# The label files of each case, by its name.
Labels = Mapping[str, Sequence[Path]]


def chosen_cases(labels: Labels) -> set[str]:
    """Return the cases that a reader has chosen to review, as far as their label files' places show that."""
    return {*chosen_in_exports(labels), *chosen_in_runs(labels)}


def chosen_in_exports(labels: Labels) -> dict[str, Path]:
    """Return the exported data set of each case that is in one without being of its run's finished random draw."""
    return {
        case: label.absolute().parents[1]
        for case, files in labels.items()
        for label in files
        if exported_as(label) == "chosen"
    }


def chosen_in_runs(labels: Labels) -> dict[str, Path]:
    """Return the run of each case whose label lies in a corrected run, unless the labelled cases are its draw."""
    names_in: dict[Path, dict[str, str]] = {}
    for case, files in labels.items():
        for label in files:
            if folder := run_folder_of(label):
                names_in.setdefault(folder, {})[case] = label.absolute().parent.name
    labelled, chosen = {case for case, files in labels.items() if files}, dict[str, Path]()
    for folder, names in names_in.items():
        with suppress(InputError):  # Without its tables, a run has no draw to compare with.
            draw = Draw.of(Run(folder))
            known = draw.run.case_rows.keys()
            # Other cases of the draw may have labels that were drawn from scratch.
            own, with_others = known & names.values(), known & {*names.values(), *labelled}
            is_the_draw = any(draw.begins_with(one) or one == set(draw.of_studies.cases) for one in (own, with_others))
            if not is_the_draw and any(draw.run.outline_of(name).is_corrected for name in own):
                chosen |= dict.fromkeys(names, folder)
    return chosen

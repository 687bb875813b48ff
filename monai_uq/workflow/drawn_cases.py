"""The labelled cases of a run whose random draw the reader has finished, and the guards against chosen ones."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.cases.descriptions import describes_cases
from monai_uq.cases.finder import LabelledData
from monai_uq.cases.paired import paired_folders
from monai_uq.io.tables import read_csv
from monai_uq.runs.chosen_labels import chosen_cases, chosen_in_exports, chosen_in_runs
from monai_uq.runs.correction_files import CorrectionFiles
from monai_uq.runs.draw import TO_LABEL, Draw
from monai_uq.runs.label_origin import began_as_outline, caveat_of_calibration, caveat_of_scores
from monai_uq.runs.reader import Run
from monai_uq.runs.record import inputs_path

logger = logging.getLogger(__name__)

_FIX = (
    "A calibration holds only for random cases. Predict scans that training never saw, finish their random draw in "
    "monai-uq review, and calibrate on that run's folder."
)


def labelled_data(data: LabelledData, output_dir: PathLike) -> LabelledData:
    """Return the reviewed random cases of a run, or of its ``to_label.csv`` without labels. Other data are kept."""
    if not isinstance(data, str | os.PathLike):
        return data
    path = Path(str(data)).expanduser()
    if path.name == TO_LABEL and _is_run(path.parent) and _has_no_label(path):
        path = path.parent
    if not _is_run(path):
        return data
    if path.resolve() == Path(str(output_dir)).expanduser().resolve():
        raise InputError(f"{path}: is the reviewed run, whose records would be replaced. Choose another output_dir.")
    run = Run(path)
    sample = Draw.of(run).sample(run.marks)
    if not sample.cases:
        raise InputError(f"{path}: {sample.objection}")
    logger.info("%s: %d case(s) of its random draw are reviewed, and are taken as labelled.", path, len(sample.cases))
    return [_labelled_case(run, name) for name in sample.cases]


def require_no_gap(data: LabelledData, cases: Sequence[Case]) -> None:
    """Refuse a run's ``to_label.csv`` from which a patient was removed who was drawn before its last one."""
    if not isinstance(data, str | os.PathLike):
        return
    path = Path(str(data)).expanduser()
    if path.name != TO_LABEL or not _is_run(path.parent) or _has_no_label(path):
        return
    if not Draw.of(Run(path.parent)).begins_with(case.name for case in cases):
        raise InputError(
            f"{path}: lacks a patient who was drawn before its last one, and a draw without its hard cases is not "
            "random. Label that patient too. If a scan cannot be outlined, take it off the run's list, and predict "
            "again."
        )


def without_chosen(cases: Sequence[Case]) -> list[Case]:
    """Return the cases that may calibrate: all but those of an exported data set that a reader chose to review.

    Corrected labels in a run's own folders are refused unless they are its draw, since those files alone do not show
    which of them were meant as a sample.
    """
    labels = {case.name: case.labels for case in cases}
    for folder in chosen_in_runs(labels).values():
        raise InputError(f"{folder}: these of its corrected cases are not its random draw, so they were chosen. {_FIX}")
    chosen = chosen_in_exports(labels)
    others = [case for case in cases if case.name not in chosen]
    if chosen and not others:
        raise InputError(
            f"{next(iter(chosen.values()))}: holds cases that a reader chose to review, which suit training. {_FIX}"
        )
    if chosen:
        logger.warning("%d case(s) do not calibrate, since a reader chose them and they are not random.", len(chosen))
    return others


def caveats_of(cases: Sequence[Case], num_in_calibration: int) -> list[str]:
    """Return what to know of a run's figures, if its labels or so many of its calibration's began as an outline."""
    reviewed = [case for case in cases if began_as_outline(case.labels)]
    num_chosen = len(chosen_cases({case.name: case.labels for case in cases})) if reviewed else 0
    of_chosen = f"A reader chose {num_chosen} of the labelled cases, so their scores do not stand for other scans."
    caveats = caveat_of_calibration(num_in_calibration), caveat_of_scores(len(reviewed)), of_chosen * bool(num_chosen)
    return list(filter(None, caveats))


def case_of(run: Run, name: str, moved_to: Path | None = None) -> Case:
    """Return one of a run's cases with its scans, and with its list's columns."""
    inputs, row = run.inputs[name], run.case_rows[name]
    if not inputs.images:
        raise InputError(f"{run.output_dir}: does not record where the scan of {name} is. Predict it again.")
    columns = {heading.removeprefix("list_"): row[heading] for heading in run.list_columns if heading != "patient"}
    images = tuple(file.find(run.output_dir, moved_to) for file in inputs.images)
    return Case(name, images, patient=row.get("patient") or None, phase=inputs.phase, columns=columns)


def _labelled_case(run: Run, name: str) -> Case:
    case, inputs = case_of(run, name), run.inputs[name]
    if inputs.labels:
        labels = tuple(file.find(run.output_dir) for file in inputs.labels)
        return replace(case, labels=labels, label_names=inputs.label_names, label_regions=inputs.label_regions)
    outline = run.outline_of(name)
    if outline.is_of_probabilities:
        raise InputError(f"{run.output_dir / name}: holds no label, but only probabilities. Predict it with monai-uq.")
    outline.read()  # A label that cannot be used is named before any case is predicted.
    nested = {
        row["structure"]: values
        for row in run.structure_rows[name]
        if row["label"].isdigit() and len(values := run.values_in(name, row["label"])) > 1
    }
    label = CorrectionFiles(run, name).as_picture(outline.path) if case.is_picture else outline.path
    return replace(case, labels=(label,), label_regions=nested)


def _is_run(folder: Path) -> bool:
    """Whether a folder holds a run. One that also holds a labelled data set is taken as that."""
    return inputs_path(folder).is_file() and not (describes_cases(folder) or paired_folders(folder))


def _has_no_label(path: Path) -> bool:
    with suppress(InputError):  # The reader of lists says what is wrong with it.
        return not any(row["label"].strip() for row in read_csv(path, columns=("case", "label")))
    return False

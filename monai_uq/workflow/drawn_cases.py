"""The labelled cases of a run whose random draw the reader has finished."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.cases.descriptions import describes_cases
from monai_uq.cases.finder import LabelledData
from monai_uq.cases.paired import paired_folders
from monai_uq.io.tables import read_csv
from monai_uq.runs.chosen_labels import why_not_random
from monai_uq.runs.correction_files import CorrectionFiles
from monai_uq.runs.draw import TO_LABEL, Draw
from monai_uq.runs.reader import Run
from monai_uq.runs.record import inputs_path

logger = logging.getLogger(__name__)

_FIX = "A calibration holds only for random cases. Finish the draw in monai-uq review, and give the run's folder."


def labelled_data(data: LabelledData) -> LabelledData:
    """Return the reviewed random cases of a run, or of its ``to_label.csv`` without labels. Other data are kept."""
    if not isinstance(data, str | os.PathLike):
        return data
    path = Path(str(data)).expanduser()
    if path.name == TO_LABEL and _is_run(path.parent) and _has_no_label(path):
        path = path.parent
    if not _is_run(path):
        return data
    run = Run(path)
    sample = Draw.of(run).sample(run.marks)
    if not sample.cases:
        raise InputError(f"{path}: {sample.objection}")
    logger.info("%s: %d case(s) of its random draw are reviewed, and are taken as labelled.", path, len(sample.cases))
    return [_labelled_case(run, name) for name in sample.cases]


def require_random(data: LabelledData, cases: Sequence[Case]) -> None:
    """Refuse labels that a reader made for chosen cases, and a run's ``to_label.csv`` from which some were removed."""
    if not isinstance(data, str | os.PathLike) or _is_run(path := Path(str(data)).expanduser()):
        return
    if path.name == TO_LABEL and _is_run(path.parent):
        if _has_no_label(path):
            return
        if not Draw.of(Run(path.parent)).begins_with(case.name for case in cases):
            raise InputError(
                f"{path}: lacks a patient who was drawn before its last one, and a draw without its hard cases is not "
                "random. Label that patient too. If a scan cannot be outlined, take it off the run's list, and predict "
                "again."
            )
    elif objection := why_not_random(label for case in cases for label in case.labels):
        raise InputError(f"{objection} {_FIX}")


def case_of(run: Run, name: str, moved_to: Path | None = None) -> Case:
    """Return one of a run's cases with its scans, and with its list's columns."""
    inputs, row = run.inputs[name], run.case_rows[name]
    if not inputs.images:
        raise InputError(f"{run.output_dir}: does not record where the scan of {name} is. Predict it again.")
    columns = {heading.removeprefix("list_"): row[heading] for heading in run.list_columns if heading != "patient"}
    images = tuple(file.find(run.output_dir, moved_to) for file in inputs.images)
    return Case(name, images, patient=row.get("patient") or None, phase=inputs.phase, columns=columns)


def _labelled_case(run: Run, name: str) -> Case:
    case = case_of(run, name)
    if run.inputs[name].labels:
        return replace(case, labels=tuple(file.find(run.output_dir) for file in run.inputs[name].labels))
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

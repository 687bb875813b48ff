"""Lists of cases, and their division by patient."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import PathLike
from monai.utils import ensure_tuple

from monai_uq.data.images import read_ras_spacing
from monai_uq.errors import InputError

logger = logging.getLogger(__name__)

# "case" is the name of its outputs, "image" a path or one path a sequence; "label" and "patient" are optional.
Case = dict[str, Any]


@dataclass(frozen=True)
class LabelledCases:
    """A data set on disk: its cases, the names of its input channels, and the names of its label values."""

    root: Path
    cases: list[Case]
    channels: list[str]
    labels: dict[int, str]


def existing_folder(dataset_dir: PathLike | None) -> Path:
    if dataset_dir is None:
        raise InputError("No data were given. Pass their folder with --dataset_dir.")
    folder = Path(str(dataset_dir)).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Pass the folder of the data with --dataset_dir.")
    return folder


def check_unique_names(cases: list[Case]) -> list[Case]:
    """Refuse cases whose outputs would overwrite each other, on a file system that ignores capitals too."""
    seen: dict[str, Case] = {}
    for case in cases:
        other = seen.setdefault(case["case"].casefold(), case)
        if other is not case:
            raise InputError(f"{other['image']} and {case['image']}: both are case {case['case']!r}. Rename one.")
    return cases


def group_by_patient(cases: Sequence[Case]) -> list[list[Case]]:
    """Each patient's cases, patients in the order of their names. A case without a patient is its own."""
    groups = defaultdict(list)
    for case in cases:
        groups[case.get("patient", case["case"])].append(case)
    return [groups[patient] for patient in sorted(groups)]


def split_cases(
    cases: Sequence[Case],
    validation_fraction: float = 0.08,
    calibration_fraction: float = 0.1,
    test_fraction: float = 0.2,
    max_test_cases: int | None = None,
    max_training_cases: int | None = None,
) -> dict[str, list[Case]]:
    """Cut the cases, in the order of their names, into "training", "validation", "calibration" and "test".

    The test cases are the last. The two other fractions are of the rest. Unbroken runs of names
    keep together the scans of one person, which data sets tend to number consecutively.
    """
    patients = group_by_patient(cases)
    num_test = int(len(patients) * test_fraction)
    if max_test_cases is not None:
        num_test = min(num_test, max_test_cases)
    test_start = len(patients) - num_test
    calibration_start = test_start - int(test_start * calibration_fraction)
    validation_start = calibration_start - max(1, int(test_start * validation_fraction))
    if validation_start < 1:
        raise InputError(
            f"{len(patients)} labelled case(s), such as {cases[0]['image']}, leave none for training once validation, "
            "calibration and test cases are set aside. Add cases, or lower those fractions."
        )
    sections = {
        "training": patients[:validation_start][:max_training_cases],
        "validation": patients[validation_start:calibration_start],
        "calibration": patients[calibration_start:test_start],
        "test": patients[test_start:],
    }
    return flatten_sections(sections)


def flatten_sections(sections: Mapping[str, Sequence[Sequence[Case]]]) -> dict[str, list[Case]]:
    split = {name: [case for patient in patients for case in patient] for name, patients in sections.items()}
    logger.info("Cases: %s.", ", ".join(f"{len(cases)} {name}" for name, cases in split.items()))
    return split


def select_cases(cases: Sequence[Case], split: Mapping[str, Sequence[str]], section: str = "test") -> list[Case]:
    """The cases in one section of a model's split, or "all". Cases that the split does not know count as "test"."""
    sections = {"test", "all", *split}
    if section not in sections:
        raise InputError(f"section is {section!r}, but must be one of: {', '.join(sorted(sections))}.")
    section_of = {name: key for key, names in split.items() for name in names}
    chosen = [case for case in cases if section in ("all", section_of.get(case["case"], "test"))]
    if not chosen:
        raise InputError(
            f"None of the {len(cases)} cases, such as {cases[0]['image']}, is among these weights' {section} cases. "
            "Give other cases, or use every one with --section all."
        )
    logger.info("Section %r holds %d of the %d labelled cases.", section, len(chosen), len(cases))
    return chosen


def median_spacing(cases: Sequence[Case]) -> list[float]:
    """The cases' median voxel size in mm, along right, anterior and superior."""
    spacings = [read_ras_spacing(ensure_tuple(case["image"])[0]) for case in cases]
    return np.median(spacings, axis=0).round(4).tolist()

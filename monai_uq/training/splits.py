"""Dividing cases by patient."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from unicodedata import normalize

import numpy as np
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case

logger = logging.getLogger(__name__)


def group_by_patient(cases: Sequence[Case]) -> list[list[Case]]:
    """Each patient's cases, patients in the order of their names. A case without a patient is its own."""
    groups = defaultdict(list)
    for case in cases:
        groups[_patient_of(case)].append(case)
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
    Cases that ``max_training_cases`` leaves out form a section "unused".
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
    # Named, so that select_cases does not take them for new test cases.
    if unused := patients[len(sections["training"]) : validation_start]:
        sections["unused"] = unused
    return _flatten_sections(sections)


def split_folds(
    cases: Sequence[Case],
    fold: int | None = 0,
    num_folds: int = 5,
    validation_fraction: float = 0.15,
    test_cases: str | Sequence[str] | None = None,
    seed: int = 0,
) -> dict[str, list[Case]]:
    """Divide shuffled patients into "training", "validation" and "test", for one fold of a cross-validation.

    Args:
        fold: which of ``num_folds`` is the test section. None leaves that section empty.
        validation_fraction: share of the other patients that picks the best epoch. If that rounds to none,
            the training patients do, with a warning.
        test_cases: names of cases or patients to test on, in place of the fold.
        seed: fixes the folds. Keep it the same for all of them.
    """
    patients = group_by_patient(cases)
    order = np.random.RandomState(seed).permutation(len(patients)).tolist()
    if test_cases is not None:
        names = [{case[key] for case in patient for key in ("case", "patient") if key in case} for patient in patients]
        wanted = {str(name) for name in ensure_tuple(test_cases)}
        if unknown := wanted.difference(*names):
            raise InputError(f"test_cases names {sorted(unknown)}, but the cases have names like {cases[0]['case']!r}.")
        tested = [index for index in order if names[index] & wanted]
    elif fold is None or fold in range(min(num_folds, len(patients))):
        tested = [] if fold is None else order[fold::num_folds]
    else:
        raise InputError(f"fold is {fold!r}, but with these patients must be 0 to {min(num_folds, len(patients)) - 1}.")
    rest = [patients[index] for index in order if index not in tested]
    num_validation = round(len(rest) * validation_fraction)
    training, validation = rest[num_validation:], rest[:num_validation]
    if not training:
        raise InputError(
            f"No patient is left for training beside {cases[0]['image']}. Add cases, or pass --fold '$None'."
        )
    if not validation:
        logger.warning("Too few patients to set one aside: validation uses the training patients, and flatters.")
    test = [patients[index] for index in sorted(tested)]
    return _flatten_sections({"training": training, "validation": validation or training, "test": test})


def split_by_number(cases: Sequence[Case]) -> dict[str, list[Case]]:
    """Deal patients into sections by the number that ends their names, or else by their place in order.

    Numbers divisible by 5 are "test", those that leave 3 "calibration", and every fifteenth from 1
    "validation". ACDC numbers its patients by diagnosis, so each section gets its share of each.
    """
    patients = group_by_patient(cases)
    endings = [re.search(r"\d+$", _patient_of(patient[0])) for patient in patients]
    numbers = [int(ending[0]) for ending in endings if ending]
    sections: dict[str, list[list[Case]]] = {"training": [], "validation": [], "calibration": [], "test": []}
    for place, patient in enumerate(patients):
        number = numbers[place] if len(set(numbers)) == len(patients) else place + 1
        other = "validation" if number % 15 == 1 else "training"
        sections[{0: "test", 3: "calibration"}.get(number % 5, other)].append(patient)
    if not sections["validation"] and sections["training"]:
        sections["validation"].append(sections["training"].pop())
    if not sections["training"]:
        raise InputError(
            f"{len(patients)} labelled patient(s), such as {cases[0]['image']}, leave none for training once "
            "validation, calibration and test patients are set aside. Add patients."
        )
    return _flatten_sections(sections)


def _patient_of(case: Case) -> str:
    return str(case.get("patient", case["case"]))


def _flatten_sections(sections: Mapping[str, Sequence[Sequence[Case]]]) -> dict[str, list[Case]]:
    split = {name: [case for patient in patients for case in patient] for name, patients in sections.items()}
    logger.info("Cases: %s.", ", ".join(f"{len(cases)} {name}" for name, cases in split.items()))
    return split


def select_cases(cases: Sequence[Case], split: Mapping[str, Sequence[str]], section: str = "test") -> list[Case]:
    """The cases in one section of a model's split, or "all". New cases serve as "test" or "calibration"."""
    sections = {"test", "all", *split}
    if section not in sections:
        raise InputError(f"section is {section!r}, but must be one of: {', '.join(sorted(sections))}.")
    # A copy from macOS stores its accents in another way, and is still the same case.
    split = {name: [normalize("NFC", case) for case in members] for name, members in split.items()}
    names = {normalize("NFC", case["case"]) for case in cases}
    unknown = names.difference(*split.values())
    new = unknown if section in ("test", "calibration") else ()
    wanted = names if section == "all" else {*split.get(section, ()), *new}
    chosen = [case for case in cases if normalize("NFC", case["case"]) in wanted]
    if chosen and unknown == names:
        logger.warning("The weights know none of these cases by name. If any is a renamed training case, it flatters.")
    if not chosen:
        raise InputError(
            f"None of the {len(cases)} cases, such as {cases[0]['image']}, is among these weights' {section} cases. "
            "Give other cases, or use every one with --section all."
        )
    logger.info("Section %r holds %d of the %d labelled cases.", section, len(chosen), len(cases))
    return chosen

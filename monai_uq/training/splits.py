"""Dividing cases into disjoint sections, at random by patient."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from monai.config import PathLike
from monai.utils import ensure_tuple, str2bool

from monai_uq.base.errors import InputError
from monai_uq.calibration.acceptance import PATIENTS_NEEDED
from monai_uq.cases.case import Case, as_cases
from monai_uq.cases.names import DECATHLON_HIPPOCAMPUS, LIDC_NODULE, SOOP_PICTURE
from monai_uq.cases.patients import group_by_patient, log_patients, patient_of
from monai_uq.training.members import Members, by_precedence, cases_in, section_by_name
from monai_uq.training.weights import read_spec

logger = logging.getLogger(__name__)

Patient = list[Case]
Split = dict[str, list[Case]]

_ACDC_PATIENT = re.compile(r"patient(\d{3})")


def split_cases(
    cases: Sequence[Case],
    validation_fraction: float = 0.08,
    calibration_fraction: float = 0.1,
    test_fraction: float = 0.2,
    max_test_cases: int | None = None,
    max_training_cases: int | None = None,
    seed: int = 0,
    calibration_patients: int = 0,
    fold: int | None = None,
    num_folds: int = 5,
) -> Split:
    """Deal shuffled patients into "training", "validation", "calibration" and "test".

    The test patients come first, and the two other fractions are of the rest. The Decathlon's hippocampus scans keep
    their fixed test cases, the last by name, and so do LIDC's nodules and SOOP's pictures, of the patients whose number
    is divisible by 5. Patients that ``max_training_cases`` leaves out form a section "unused".

    Args:
        calibration_patients: a calibration section grows to this many, or to a third of the rest, if it then has
            enough for every guarantee.
        fold: for a cross-validation, which of ``num_folds`` equal parts of the rest is the calibration section.
    """
    cases = as_cases(cases)
    patients = group_by_patient(cases)
    most = len(cases) if max_test_cases is None else max_test_cases
    if all(DECATHLON_HIPPOCAMPUS.fullmatch(case.name) for case in cases):
        names = sorted(case.name for case in cases)
        fixed = names[len(names) - min(int(len(names) * test_fraction), most) :]
        test = [patient for patient in patients if patient[-1].name in fixed]
    elif None not in (numbers := {case.name: _published_number(case) for case in cases}).values():
        fixed = [name for name, number in numbers.items() if number is not None and number % 5 == 0]
        test = [patient for patient in patients if any(case.name in fixed for case in patient)]
    else:
        test = _shuffled(patients, seed)[: min(int(len(patients) * test_fraction), most)]
    num_others = len(patients) - len(test)
    affordable = min(calibration_patients, num_others // 3)
    if calibration_fraction and affordable >= PATIENTS_NEEDED:
        calibration_fraction = max(calibration_fraction, affordable / num_others)
    sections = _deal(patients, test, validation_fraction, calibration_fraction, seed, fold, num_folds)
    # Named, so that select_cases does not take them for new test cases.
    if max_training_cases is not None and len(sections["training"]) > max_training_cases:
        sections["unused"] = sections["training"][max_training_cases:]
        del sections["training"][max_training_cases:]
    return _flattened(sections)


def split_by_number(
    cases: Sequence[Case], seed: int = 0, test_fraction: float = 0.2, fold: int | None = None, num_folds: int = 5
) -> Split:
    """Deal shuffled patients into sections: a fifth each for "test" and "calibration", a fifteenth for "validation".

    Patients who are numbered as ACDC's keep its fixed test section, those whose number is divisible by 5. The last
    three arguments are those of :func:`split_cases`.
    """
    cases = as_cases(cases)
    patients = group_by_patient(cases)
    numbers = [_ACDC_PATIENT.fullmatch(patient_of(patient[0])) for patient in patients]
    if all(numbers):
        test = [
            patient for patient, number in zip(patients, numbers, strict=True) if number and int(number[1]) % 5 == 0
        ]
    else:
        test = _shuffled(patients, seed)[: int(len(patients) * test_fraction + 1e-9)]
    return _flattened(_deal(patients, test, 1 / 12, 1 / 4, seed, fold, num_folds))


def split_folds(
    cases: Sequence[Case],
    fold: int | None = 0,
    num_folds: int = 5,
    validation_fraction: float = 0.15,
    test_cases: str | Sequence[str] | None = None,
    seed: int = 0,
) -> Split:
    """Split patients for one fold of a cross-validation.

    They are shuffled, and divided into "training", "validation" and "test".

    Args:
        fold: which of ``num_folds`` is the test section. None leaves that section empty.
        validation_fraction: share of the other patients that picks the best epoch. If that rounds to none,
            the last epoch is kept.
        test_cases: names of cases or patients to test on, in place of the fold.
        seed: fixes the folds. Keep it the same for all of them.
    """
    cases = as_cases(cases)
    patients = _shuffled(group_by_patient(cases), seed)
    if test_cases is not None:
        names = [{name for case in patient for name in (case.name, case.patient)} for patient in patients]
        wanted = {str(name) for name in ensure_tuple(test_cases)}
        unknown = wanted.difference(*names)
        if unknown:
            raise InputError(f"test_cases names {sorted(unknown)}, but the cases have names like {cases[0].name!r}.")
        test = [patient for patient, own in zip(patients, names, strict=True) if own & wanted]
    elif fold is None or fold in range(min(num_folds, len(patients))):
        test = [] if fold is None else patients[fold::num_folds]
    else:
        raise InputError(f"fold is {fold!r}, but with these patients must be 0 to {min(num_folds, len(patients)) - 1}.")
    rest = _without(patients, test)
    num_validation = round(len(rest) * validation_fraction)
    if len(rest) <= num_validation:
        raise InputError(
            f"No patient is left for training beside {cases[0].source}. Add cases, or pass --fold '$None'."
        )
    return _flattened({"training": rest[num_validation:], "validation": rest[:num_validation], "test": test})


def split_lesion_cases(
    cases: Sequence[Case],
    fold: int | None,
    num_folds: int,
    validation_fraction: float,
    test_cases: str | Sequence[str] | None = None,
    test_fraction: float | None = None,
    max_training_cases: int | None = None,
    seed: int = 0,
) -> Split:
    """Divide the cases of ``stroke_lesion_uq``: volumes by :func:`split_folds`, and pictures by :func:`split_cases`.

    Pictures are plentiful, so a fifth of their patients is kept for testing, and a fifth of the rest, or the fold, for
    calibration. ``test_cases`` is for volumes, and ``test_fraction`` and ``max_training_cases`` are for pictures.
    """
    cases = as_cases(cases)
    if not cases[0].is_picture:
        if test_fraction or max_training_cases is not None:
            raise InputError(
                f"{cases[0].source}: is a volume, and test_fraction and max_training_cases are for pictures. Choose "
                "the test cases with --fold or --test_cases."
            )
        return split_folds(cases, fold, num_folds, validation_fraction, test_cases, seed)
    if test_cases is not None:
        raise InputError(f"{cases[0].source}: is a picture, and test_cases is for volumes. Pass --test_fraction.")
    test_fraction = 0.2 if test_fraction is None else test_fraction
    return split_cases(
        cases, validation_fraction, 0.2, test_fraction, None, max_training_cases, seed, fold=fold, num_folds=num_folds
    )


def resumed_split(split: Split, output_dir: PathLike, resume: bool | str) -> Split:
    """Return ``split`` or, for a training that is resumed, the sections that its ``last.pt`` has for the same cases."""
    path = Path(str(output_dir)) / "last.pt"
    if not (str2bool(str(resume)) and path.is_file()):
        return split
    cases = sorted((case for cases in split.values() for case in as_cases(cases)), key=lambda case: case.name)
    stored = read_spec(path).split
    return cases_in(cases, stored) if len(section_by_name(cases, stored)) == len(cases) else split


def select_cases(cases: Sequence[Case], split: Members, section: str = "test") -> list[Case]:
    """Return the cases in one section of a model's data split.

    The section may also be "all". New patients serve as "test" or "calibration".
    """
    sections = {"test", "calibration", "all", *split}
    if section not in sections:
        raise InputError(f"section is {section!r}, but must be one of: {', '.join(sorted(sections))}.")
    chosen = cases = as_cases(cases)
    if section != "all":
        known = sections_by_patient(cases, split)
        of_new_patients = section if section in ("test", "calibration") else None
        chosen = [case for case in cases if known.get(case.name, of_new_patients) == section]
    if not chosen:
        # A calibration refuses the cases that training has seen, so it must not be sent to them.
        others = "their test cases with --section test" if section == "calibration" else "every one with --section all"
        raise InputError(
            f"None of the {len(cases)} cases, such as {cases[0].source}, is among these weights' {section} cases. "
            f"Give cases of other patients, or use {others}."
        )
    if split:
        logger.info("Section %r holds %d of the %d labelled cases.", section, len(chosen), len(cases))
    return chosen


def sections_by_patient(cases: Sequence[Case], split: Members) -> dict[str, str]:
    """Return, by name, the section of each case that ``split`` knows, itself or by another case of its patient."""
    known = section_by_name(cases, split)
    # Grouping reads every scan.
    for patient in group_by_patient(cases) if known else ():
        sections = {known[case.name] for case in patient if case.name in known}
        if sections:
            known = {case.name: by_precedence(sections)[0] for case in patient} | known
    return known


def _published_number(case: Case) -> int | None:
    """Return the number of the patient of a LIDC nodule or a SOOP picture, and None for any other case."""
    match = LIDC_NODULE.fullmatch(case.name) or SOOP_PICTURE.fullmatch(case.images[0].name if case.images else "")
    return int(match[1]) if match else None


def _deal(
    patients: Sequence[Patient],
    test: list[Patient],
    validation_fraction: float,
    calibration_fraction: float,
    seed: int,
    fold: int | None,
    num_folds: int,
) -> dict[str, list[Patient]]:
    rest = _without(_shuffled(patients, seed), test)
    num_calibration = int(len(rest) * calibration_fraction + 1e-9)
    if fold is not None:
        if not (2 <= num_folds <= len(rest) and fold in range(num_folds)):
            raise InputError(
                f"{len(rest)} patient(s) have no fold {fold!r} of {num_folds!r}. Folds count from 0, and there must be "
                "2 or more, with a patient for each."
            )
        # Turned so that the fold comes first, and each fold is validated by other patients.
        first, last = (len(rest) * edge // num_folds for edge in (fold, fold + 1))
        rest, num_calibration = rest[first:] + rest[:first], last - first
    num_held_out = num_calibration + max(1, int(len(rest) * validation_fraction + 1e-9))
    if num_held_out >= len(rest):
        raise InputError(
            f"{len(patients)} labelled patient(s), such as {patients[0][0].source}, leave none for training once "
            "validation, calibration and test patients are set aside. Add patients, or lower those fractions."
        )
    return {
        "training": rest[num_held_out:],
        "validation": rest[num_calibration:num_held_out],
        "calibration": rest[:num_calibration],
        "test": test,
    }


def _shuffled(patients: Sequence[Patient], seed: int) -> list[Patient]:
    return [patients[index] for index in np.random.RandomState(seed).permutation(len(patients))]


def _without(patients: Sequence[Patient], others: Sequence[Patient]) -> list[Patient]:
    taken = set(map(id, others))
    return [patient for patient in patients if id(patient) not in taken]


def _flattened(sections: Mapping[str, Sequence[Patient]]) -> Split:
    split = {
        name: sorted((case for patient in patients for case in patient), key=lambda case: case.name)
        for name, patients in sections.items()
    }
    log_patients([patient for patients in sections.values() for patient in patients])
    logger.info("Cases: %s.", ", ".join(f"{len(cases)} {name}" for name, cases in split.items()))
    return split

"""Which scans are one person's. Patients are the unit of every split."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.cases.names import DECATHLON_HIPPOCAMPUS, patient_in
from monai_uq.cases.slips import doubt_on_patients
from monai_uq.io.dicom_files import series_at
from monai_uq.io.images import file_fingerprint, has_image_ending, open_image
from monai_uq.io.pictures import is_picture

logger = logging.getLogger(__name__)

# The patient IDs that anonymisers give to everybody.
_PLACEHOLDER = re.compile(r"[\W0]*|anon(?:ymous|ymi[sz]ed)?|unknown|none|removed", re.IGNORECASE)


def patient_of(case: Case) -> str:
    """Return the case's stated patient, or else what its name says."""
    if case.patient is not None:
        return case.patient
    name = case.name
    return name if DECATHLON_HIPPOCAMPUS.fullmatch(name) and _is_unlike_the_decathlon(case) else patient_in(name)


def group_by_patient(cases: Sequence[Case], reads_scans: bool = True) -> list[list[Case]]:
    """Return each patient's cases, patients in the order of their first case's name.

    Cases are joined by :func:`patient_of`, by a DICOM patient ID, and with ``reads_scans`` where one is a copy of
    another's scan.
    """
    cases = sorted(cases, key=lambda case: case.name)
    dicom_ids = [dicom_patient(case) if case.patient is None else None for case in cases]
    scans = [fingerprint_of(case) if reads_scans else None for case in cases]
    # Some anonymisers give everybody one ID, and some trial data sets are a scan or two under many names.
    has_ids, has_scans = len(set(dicom_ids) - {None}) > 1, len(set(scans) - {None}) > 2
    first_with: dict[tuple[str, str], int] = {}
    joined = DisjointSet(range(len(cases)))
    for index, case in enumerate(cases):
        signs = {"patient": patient_of(case), "dicom": has_ids and dicom_ids[index], "scan": has_scans and scans[index]}
        for kind, sign in signs.items():
            if sign:
                joined.merge(index, first_with.setdefault((kind, str(sign)), index))
    return [[cases[index] for index in group] for group in sorted(map(sorted, joined.subsets()))]


def log_patients(patients: Sequence[Sequence[Case]]) -> None:
    """Say how the cases were taken together as patients, and warn of patients who may be one person."""
    examples: dict[str, Sequence[Case]] = {}
    for own in patients:
        if len(own) > 1:
            examples.setdefault(_why_one_patient(own), own)
    num_cases = sum(map(len, patients))
    told = "".join(f" {own[0].name} and {own[-1].name} are one patient, by {why}." for why, own in examples.items())
    logger.info("%d case(s) are of %d patient(s).%s", num_cases, len(patients), told)
    if doubt := doubt_on_patients(patient_of(own[0]) for own in patients):
        logger.warning("%s", doubt)


def _why_one_patient(cases: Sequence[Case]) -> str:
    if len({patient_of(case) for case in cases}) == 1:
        return "their names" if cases[0].patient is None else "the patient that the data set gives them"
    ids = {dicom_patient(case) for case in cases}
    return "their DICOM patient ID" if len(ids) == 1 and None not in ids else "a scan that occurs twice"


def patient_numbers(cases: Sequence[Case]) -> dict[str, int]:
    """Return the number of each case's patient, from 0, by the case's name."""
    return {case.name: number for number, patient in enumerate(group_by_patient(cases)) for case in patient}


def study_columns(cases: Sequence[Case]) -> dict[str, dict[str, str]]:
    """Return each case's own columns by its name, with its "patient" unless all the names tell theirs."""
    patients = {
        case.name: patient_of(case if case.patient is not None else own[0])
        for own in group_by_patient(cases, reads_scans=False)
        for case in own
    }
    are_named = all(case.patient is None and patients[case.name] == patient_in(case.name) for case in cases)
    return {case.name: ({} if are_named else {"patient": patients[case.name]}) | dict(case.columns) for case in cases}


def fingerprint_of(case: Case) -> str | None:
    """Return the fingerprint of the case's first image, or None if that cannot be read."""
    path = _first_image(case)
    with suppress(InputError, OSError):
        if path is not None:
            return file_fingerprint(path, case.phase)
    return None


def dicom_patient(case: Case) -> str | None:
    """Return the patient ID of a DICOM series, or None for any other scan and where the ID names nobody."""
    path = _first_image(case)
    with suppress(InputError, OSError):
        if path is not None and path.exists() and not (has_image_ending(path) or is_picture(path)):
            patient = series_at(path)[0].patient
            return None if _PLACEHOLDER.fullmatch(patient) else patient
    return None


def _is_unlike_the_decathlon(case: Case) -> bool:
    """Return whether a scan is no small crop with voxels of 1 mm. Only the Decathlon numbers sides in turn."""
    path = _first_image(case)
    with suppress(InputError, OSError):
        if path is not None:
            grid = open_image(path).grid
            return not (all(20 <= side <= 64 for side in grid.shape) and np.allclose(grid.spacing, 1, atol=1e-3))
    return False


def _first_image(case: Case) -> Path | None:
    return case.images[0] if case.images else None

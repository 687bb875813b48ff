"""Which scans are one person's. Patients are the unit of every split."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from monai.utils import ensure_tuple
from scipy.cluster.hierarchy import DisjointSet

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.io.dicom_files import series_at
from monai_uq.io.fingerprints import fingerprint
from monai_uq.io.images import has_image_ending, read_image
from monai_uq.io.pictures import is_picture

PHASE = re.compile(r"(?:^|[-_ ])(?:frame_?\d+|phase_?\d+|ED|ES)$|^(?:ED|ES)_", re.IGNORECASE)
DECATHLON_HIPPOCAMPUS = re.compile(r"hippocampus_(\d{3})")
LIDC_NODULE = re.compile(r"lidc_(\d{4})_\d+")
_BIDS_SUBJECT = re.compile(r"sub-[A-Za-z0-9]+(?=_)")
# All from the first word that names a visit or a side: "P01_visit2_T1", "P01_post" and "P01_left" are P01's.
_VISIT = re.compile(
    r"(?<=\d)[-_ ](?:pre|post|left|right)(?:[-_ ]|$).*"
    r"|(?<=.)[-_ ](?:(?:visit|ses|session|tp|timepoint)[-_]?\d+|baseline|follow-?up\d*)(?:[-_ ]|$).*",
    re.IGNORECASE,
)


def patient_of(case: Case) -> str:
    """The case's "patient", or else what its name says."""
    if "patient" in case:
        return str(case["patient"])
    name = case["case"]
    numbered = DECATHLON_HIPPOCAMPUS.fullmatch(name)
    if numbered:
        # An odd number and the next are the two sides of one scan: their intensities agree to a few percent.
        return f"hippocampus_pair_{(int(numbered[1]) + 1) // 2:03}"
    nodule = LIDC_NODULE.fullmatch(name)
    if nodule:
        return f"lidc_{nodule[1]}"
    subject = _BIDS_SUBJECT.match(name)
    if subject:
        return subject[0]
    return _VISIT.sub("", PHASE.sub("", name)) or name


def group_by_patient(cases: Sequence[Case]) -> list[list[Case]]:
    """Each patient's cases, patients in the order of their first case's name.

    Cases are joined by :func:`patient_of`, by a DICOM patient ID, and where one is a copy of another's scan.
    """
    cases = sorted(cases, key=lambda case: case["case"])
    dicom_ids = [_dicom_patient(case) if "patient" not in case else None for case in cases]
    scans = list(map(fingerprint_of, cases))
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


def patient_numbers(cases: Sequence[Case]) -> dict[str, int]:
    """By each case's name, the number of its patient from 0."""
    return {case["case"]: number for number, patient in enumerate(group_by_patient(cases)) for case in patient}


def fingerprint_of(case: Case) -> str | None:
    """Of the case's first image. None if that cannot be read, which is reported when the case is loaded."""
    path = _first_image(case)
    with suppress(InputError, OSError):
        if path is not None:
            status = path.stat()
            return _fingerprint(path.absolute(), case.get("phase"), status.st_ctime_ns, status.st_size)
    return None


@lru_cache(maxsize=100_000)
def _fingerprint(path: Path, phase: int | None, *_changed: int) -> str:
    """Kept until the file changes, since a run asks for each several times."""
    return fingerprint(read_image(path, phase))


def _dicom_patient(case: Case) -> str | None:
    path = _first_image(case)
    with suppress(InputError, OSError):
        if path is not None and path.exists() and not (has_image_ending(path) or is_picture(path)):
            return series_at(path)[0].patient or None
    return None


def _first_image(case: Case) -> Path | None:
    image = ensure_tuple(case.get("image"))[0]
    return Path(image) if isinstance(image, str | Path) else None

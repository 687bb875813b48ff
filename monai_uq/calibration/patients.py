"""Knowing the patients who made a calibration again, in their other scans, without storing who they are."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from monai_uq.cases.case import Case, folded
from monai_uq.cases.patients import dicom_patient, patient_of

# IDs can be guessed, so each guess is made to cost something, and a tag is so short that many IDs fit it.
_ROUNDS, _TAG_BYTES = 10_000, 3


@dataclass(frozen=True)
class PatientTags:
    """Short salted hashes of patients' IDs.

    Attributes:
        stated: of the IDs that a list, a DICOM file or a name with a visit in it gives.
        bare: of the names that say nothing more, such as case_001. Two sites may both have a scan of that name, so
            these match only a stated ID.
    """

    salt: str = ""
    stated: list[str] = field(default_factory=list)
    bare: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, cases: Sequence[Case], salt: str) -> "PatientTags":
        """Tag the patients of these cases."""
        ids = _stated_ids(cases)
        stated = {patient for own in ids for patient in own}
        bare = {case.name for case, own in zip(cases, ids, strict=True) if not own}
        return cls(salt, *(sorted({_tag(patient, salt) for patient in own}) for own in (stated, bare)))

    def recognised(self, cases: Sequence[Case]) -> set[str]:
        """Return the names of those cases whose patient is tagged."""
        if not (self.stated or self.bare):
            return set()
        stated, either, names = set(self.stated), {*self.stated, *self.bare}, set()
        for case, ids in zip(cases, _stated_ids(cases), strict=True):
            if any(_tag(patient, self.salt) in (either if ids else stated) for patient in ids or [case.name]):
                names.add(case.name)
        return names


def _stated_ids(cases: Sequence[Case]) -> list[list[str]]:
    """Return each case's patient IDs. A list's own column overrules the files."""
    in_files = [None if case.patient is not None else dicom_patient(case) for case in cases]
    # Some anonymisers give everybody one ID.
    are_real = len(set(in_files) - {None}) > 1 or len(cases) == 1
    ids = []
    for case, in_file in zip(cases, in_files, strict=True):
        is_stated = case.patient is not None or patient_of(case) != case.name
        ids.append([patient_of(case)] * is_stated + ([in_file] if in_file and are_real else []))
    return ids


def _tag(patient: str, salt: str) -> str:
    secret = folded(patient).strip().encode(errors="replace")
    return hashlib.pbkdf2_hmac("sha256", secret, salt.encode(), _ROUNDS, _TAG_BYTES).hex()

"""What the name of a case says of its patient and its visit."""

import re

PHASE = re.compile(r"(?:^|[-_ ])(?:frame_?\d+|phase_?\d+|ED|ES)$|^(?:ED|ES)_", re.IGNORECASE)
DECATHLON_HIPPOCAMPUS = re.compile(r"hippocampus_(\d{3})")
LIDC_NODULE = re.compile(r"lidc_(\d{4})_\d+")
_BIDS_SUBJECT = re.compile(r"sub-[A-Za-z0-9]+(?=_)")
_NAMED_VISIT = r"(?:(?:visit|ses|session|tp|timepoint)[-_]?\d+|baseline|follow-?up\d*)"
_VISIT_WORD = re.compile(rf"(?:(?<=\d[-_ ])(?:pre|post)|(?<=.[-_ ]){_NAMED_VISIT})(?=[-_ ]|$)", re.IGNORECASE)
# All from the first word that names a visit or a side: "P01_visit2_T1", "P01_post" and "P01_left" are P01's.
_VISIT = re.compile(
    r"(?<=\d)[-_ ](?:pre|post|left|right)(?:[-_ ]|$).*"
    rf"|(?<=.)[-_ ]{_NAMED_VISIT}(?:[-_ ]|$).*",
    re.IGNORECASE,
)


def patient_in(name: str) -> str:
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


def visit_in(name: str) -> str:
    """Such as "visit2", "post" or "frame01". Empty if it names none."""
    found = _VISIT_WORD.search(name) or PHASE.search(name)
    return found[0].strip("-_ ") if found else ""

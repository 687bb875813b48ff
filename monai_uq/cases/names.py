"""What names say: a case's of its patient and visit, a label's of its rater, and a structure's of its side."""

import re
from collections.abc import Iterable

PHASE = re.compile(r"(?:^|[-_ ])(?:frame_?\d+|phase_?\d+|ED|ES)$|^(?:ED|ES)_", re.IGNORECASE)
DECATHLON_HIPPOCAMPUS = re.compile(r"hippocampus_(\d{3})")
SOOP_PICTURE = re.compile(r"sub-(\d{4})\.png")
LIDC_NODULE = re.compile(r"lidc_(\d{4})_\d+")
# In "sub-siteA_017" and "sub-PD_p03", what follows is no part of BIDS, and tells the patient.
_BIDS_SUBJECT = re.compile(r"sub-[A-Za-z0-9]+(?=_[a-z]+-[A-Za-z0-9]|_(?![A-Za-z]*\d\d|\d))")
_NAMED_VISIT = r"(?:(?:visit|ses|session|tp|timepoint)[-_]?\d+|baseline|follow-?up\d*)"
_VISIT_WORD = re.compile(rf"(?:(?<=\d[-_ ])(?:pre|post)|(?<=.[-_ ]){_NAMED_VISIT})(?=[-_ ]|$)", re.IGNORECASE)
_VISIT_OR_SIDE = re.compile(
    rf"(?:(?<=\d)[-_ ](?:pre|post|left|right)|(?<=.)[-_ ]{_NAMED_VISIT})(?=[-_ ]|$)", re.IGNORECASE
)
# A word that says what kind of scan it is, and not whose.
_OF_THE_SCAN = (
    r"mri?|ct|cta|cbct|pet|us|oct|cine|t[12](?:w|c|ce|gd|n|f|star)?|flair|dwi|dti|adc|swi|pd|mprage|bold|\d(?:\.\d)?t"
    r"|native|contrast|arterial|venous|portal|ax|axial|sag|sagittal|cor|coronal|sax?|img|image|scan|left|right|pre|post"
)
_SCAN_WORD = re.compile(rf"[-_ ](?:{_OF_THE_SCAN})(?=[-_ ]|$)", re.IGNORECASE)
_DATE = re.compile(r"[-_ ](?:19|20)\d\d([-_]?)(?:0\d|1[0-2])\1[0-3]\d(?=[-_ ]|$)")
_PERSON = r"(?:patient|pat|pt|subject|subj|sub|participant|case|id)"
_NUMBERED_PERSON = re.compile(rf"(?:^|[-_ ])(?:{_PERSON}[-_ ]?\d+|p\d\d+)$", re.IGNORECASE)
_OF_THE_STUDY = r"data|train|test|anon|brain|heart|(?:site|cent(?:er|re)|study|trial|cohort)[-_ ]?\d*"
_NOBODY = re.compile(rf"(?:(?:{_OF_THE_SCAN}|{_PERSON}|{_OF_THE_STUDY})(?:[-_ ]|$))*", re.IGNORECASE)
# As a word in several languages, or as a letter beside the name: "Kidney_L", "LeftLung", "r. femur".
_SIDE = re.compile(
    r"\b(?:left|right|l|r|lt|rt|lh|rh|link(?:s|e[rs]?)|recht(?:s|e[rs]?)|gauche|droite?|izquierd[ao]|derech[ao]"
    r"|sinist(?:er|r[aou]m?)|dext(?:er|r[aou]m?)|destr[ao])\b"
)
_RATER = "rater|reader|annotator|observer|expert|radiologist"
_LABEL = r"(?:label|mask|segmentation|seg|gt)s?(?:tr)?"
_OF_A_PERSON = re.compile(rf"(?:{_LABEL})?(?:{_RATER})[^\W_]+")
_NUMBERED = re.compile(rf"({_LABEL})\d+")


def patient_in(name: str) -> str:
    """Return a case's name without the parts that tell one patient's scans apart, such as the visit and the side.

    Any other part may tell the patient, and stays: "mri_baseline_001" and "mri_followup_001" are those of "mri_001".
    """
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
    start, *later = _VISIT_OR_SIDE.split(PHASE.sub("", name))
    if _NUMBERED_PERSON.search(start):
        return start
    rest = _SCAN_WORD.sub("", "".join(later))
    patient = start + (rest if _NOBODY.fullmatch(start) else _DATE.sub("", rest))
    # In "scan_session01" and "mri_frame02", the number is all that can tell the patient.
    return name if _NOBODY.fullmatch(patient) else patient


def visit_in(name: str) -> str:
    """Return the part of a name such as "visit2", "post" or "frame01", or "" if it has none."""
    found = _VISIT_WORD.search(name) or PHASE.search(name)
    return found[0].strip("-_ ") if found else ""


def names_a_side(name: str) -> bool:
    # L5 is a vertebra.
    return bool(_SIDE.search(_words(re.sub(r"(?<![A-Za-z])L[1-6](?!\d)", "", str(name)))))


def without_side(name: str) -> str:
    """Return a name without its side, so that it is the same for the left and the right one of a pair."""
    return " ".join(_SIDE.sub("", _words(name)).split())


def _words(name: str) -> str:
    """Return a name in lower case, with a space wherever a word or a number ends."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][a-z]*|\d+", str(name))).lower()


def rater_names(names: Iterable[str], plain_label: str | None = None) -> list[str]:
    """Return the names of folders, files or columns that are raters' labels, such as "Reader B" or "label_2".

    Args:
        plain_label: the one among them that is simply "label" or the like. It is a rater beside "label_2", but beside
            "rater_1" it is their consensus, and then there are no raters.
    """
    bare = {name: re.sub(r"[\W_]+", "", name.lower()) for name in names}
    stems = {name: match[1] for name, word in bare.items() if (match := _NUMBERED.fullmatch(word))}
    if plain_label is not None:
        others = [name for name, stem in stems.items() if stem == bare[plain_label] and not bare[name].endswith("1")]
        return [plain_label, *sorted(others)] if others and len(others) == len(stems) else []
    return sorted(name for name, word in bare.items() if _OF_A_PERSON.fullmatch(word)) or sorted(stems)

"""Names of patients and groups that count as two, but look like one."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from itertools import permutations

from monai_uq.cases.names import without_side

# A misspelt group has at most this share of the patients of the group that was meant, and is this much like it.
_RARE_SHARE, _LIKENESS = 0.25, 0.8


def lookalike_patients(patients: Iterable[str]) -> list[list[str]]:
    """Return each set of patients whose names differ only in a side, capitals, punctuation or leading zeros."""
    alike: dict[str, list[str]] = {}
    for patient in sorted(set(patients)):
        alike.setdefault(re.sub(r"\b0+(?=\d)", "", without_side(patient)), []).append(patient)
    return [names for bare, names in alike.items() if bare and len(names) > 1]


def doubt_on_patients(patients: Iterable[str]) -> str:
    """Return a warning that names some patients who may be one person, or nothing if there are none."""
    alike = lookalike_patients(patients)
    if not alike:
        return ""
    others = f", and so may {len(alike) - 1} more such set(s)" if alike[1:] else ""
    return (
        f"{' and '.join(alike[0][:4])} count as different patients, but may be one person{others}. If so, give the "
        'cases in a CSV list whose column "patient" has one ID for each person.'
    )


def doubts_on_groups(num_patients: Mapping[str, int]) -> list[str]:
    """Return a sentence on each group that looks like a slip of the keyboard, given the size of every group."""
    doubts = {}
    for group, other in permutations(num_patients, 2):
        if num_patients[group] <= num_patients[other] and other not in doubts and _is_slip(group, other, num_patients):
            doubts[group] = f'The group "{group}" may be a misspelling of "{other}". If so, mend it in the list.'
    for group, count in num_patients.items():
        if count == 1 < max(num_patients.values()):
            doubts.setdefault(group, f'The group "{group}" has one patient. Check its spelling in the list.')
    return list(doubts.values())


def _is_slip(group: str, other: str, num_patients: Mapping[str, int]) -> bool:
    # Numbers and signs tell real groups apart, as in "dose 1.5" and "dose 15", or "HER2+" and "HER2-".
    numbers = [re.findall(r"\d+(?:[.,]\d+)?|[+<>]|-(?!\w)", name) for name in (group, other)]
    letters = [re.sub(r"[\W_]", "", name.casefold()) for name in (group, other)]
    if numbers[0] != numbers[1]:
        return False
    is_rare = num_patients[group] <= _RARE_SHARE * num_patients[other]
    return letters[0] == letters[1] or (is_rare and SequenceMatcher(None, letters[0], letters[1]).ratio() >= _LIKENESS)

"""Telling whether two names mean one structure."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

# What Slicer calls a segment, and what we call a label value, that nobody has named.
_PLACEHOLDER = re.compile(r"(segment|label)\d*")
_SIDES = {"l": "left", "lt": "left", "left": "left", "r": "right", "rt": "right", "right": "right"}
# The gaps that are left out in "KidneyLeft" or "KidneyL", and in "LeftKidney" or "LtKidney".
_SIDE_IN_CAMEL_CASE = re.compile(
    r"(?<=[a-z])(?=Left|Right|[LR]t?(?:\b|_))|(?:(?<=[Ll]eft)|(?<=[Rr]ight)|(?<=[LR]t))(?=[A-Z])"
)
# British spellings, and the American ones that they are matched with.
_SPELLINGS = {"tumour": "tumor", "oesoph": "esoph", "oedema": "edema", "haem": "hem", "grey": "gray", "caec": "cec"}
# Other words may be synonyms, as "mass" and "lesion" are. Two of these never mean one thing.
_ORGANS = re.compile(
    "adrenal|aorta|atrium|bladder|brain|colon|duodenum|esophagus|femur|gallbladder|heart|hippocampus|kidney|liver|lung"
    "|myocardium|pancreas|prostate|rectum|spleen|stomach|thyroid|trachea|uterus|ventricle|vertebra"
)
_VENTRICLES = {"lv": "left ventricle", "rv": "right ventricle"}


def plain_name(name: str) -> str:
    """Return one form for "Left kidney", "kidney_left" and "Kidney_L", and no text for a placeholder."""
    plain = "".join(side_and_rest(name))
    return "" if _PLACEHOLDER.fullmatch(plain) else plain


def side_and_rest(name: str) -> tuple[str, str]:
    """Return the side ("left", "right" or nothing), and the other words joined in lower case."""
    words = re.split(r"[\W_]+", _SIDE_IN_CAMEL_CASE.sub(" ", name).casefold())
    return "".join(_SIDES.get(word, "") for word in words), "".join(word for word in words if word not in _SIDES)


def name_key(name: str) -> str:
    """Return the :func:`plain_name` in one spelling, by which two files' structures are matched."""
    return re.sub("|".join(_SPELLINGS), lambda found: _SPELLINGS[found[0]], plain_name(name))


def names_conflict(first: str, second: str) -> bool:
    """Return whether two names cannot mean one structure, since they name other sides, numbers or organs."""
    traits = []
    for name in (_VENTRICLES.get(name.casefold(), name) for name in (first, second)):
        key = name_key(name)
        sides, numbers = set(re.findall("left|right", key)), set(map(int, re.findall(r"\d+", key)))
        traits.append((sides, numbers, set(_ORGANS.findall(key))))
    return any(one and other and one.isdisjoint(other) for one, other in zip(*traits, strict=True))


def values_by_name(own: Mapping[int, str], theirs: Mapping[int, str]) -> dict[int, tuple[int, ...]]:
    """Return for each of our ``own`` label values those that have its name in ``theirs``, if there are any."""
    keys = {int(value): name_key(name) for value, name in own.items() if int(value)}
    counts, by_key = Counter(keys.values()), dict[str, tuple[int, ...]]()
    for value, name in theirs.items():
        if int(value) and (key := name_key(name)):
            by_key[key] = (*by_key.get(key, ()), int(value))
    return {value: by_key[key] for value, key in keys.items() if key in by_key and counts[key] == 1}


def match_values(own: Mapping[int, str], theirs: Mapping[int, str]) -> dict[int, tuple[int, ...]]:
    """Return for each of our ``own`` label values those that mean the same in a label whose names are ``theirs``.

    Names that match always count. Any other structure keeps its value, unless the names show that the two are
    numbered differently or that this value is something else. Then it is left out.
    """
    by_name = values_by_name(own, theirs)
    is_renumbered = any(value not in values for value, values in by_name.items())
    taken, matched = {value for values in by_name.values() for value in values}, {}
    for value, name in ((int(value), name) for value, name in own.items() if int(value)):
        their_name = theirs.get(value, "")
        is_doubtful = is_renumbered and bool(plain_name(name) or plain_name(their_name))
        if value in by_name:
            matched[value] = by_name[value]
        elif value not in taken and not is_doubtful and not names_conflict(name, their_name):
            matched[value] = (value,)
    return matched


def merge_names(files: Sequence[Mapping[int, str]]) -> dict[int, str]:
    """Return the structures of several files by label value. Each keeps its first value, if that is still free."""
    merged, keys = dict[int, str](), {""}
    entries = list(dict.fromkeys(entry for names in files for entry in names.items()))
    for value, name in entries:
        if name_key(name) not in keys:
            merged[max(merged) + 1 if value in merged else value] = name
            keys.add(name_key(name))
    unnamed = {value: name for value, name in entries if not plain_name(name)}
    return dict(sorted((unnamed | merged).items()))


def describe_values(names: Mapping[int, str]) -> str:
    """Return a list such as "1=liver, 2" for a message."""
    entries = [f"{value}={name}" if plain_name(name) else str(value) for value, name in names.items() if int(value)]
    return ", ".join(entries[:8]) + (" and more" if entries[8:] else "")

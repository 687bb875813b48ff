"""Telling whether two names mean one structure."""

import re

# What Slicer calls a segment, and what we call a label value, that nobody has named.
_PLACEHOLDER = re.compile(r"(segment|label)\d*")
_SIDES = {"l": "left", "lt": "left", "left": "left", "r": "right", "rt": "right", "right": "right"}


def plain_name(name: str) -> str:
    """The same for "Left kidney", "kidney_left" and "Kidney_L". Empty for a placeholder."""
    plain = "".join(side_and_rest(name))
    return "" if _PLACEHOLDER.fullmatch(plain) else plain


def side_and_rest(name: str) -> tuple[str, str]:
    """ "left", "right" or nothing; and the other words, joined and in lower case."""
    words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=Left|Right)", " ", name).casefold())
    return "".join(_SIDES.get(word, "") for word in words), "".join(word for word in words if word not in _SIDES)

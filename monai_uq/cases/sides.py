"""Names of structures that say left or right."""

import re

# As a word in several languages, or as a letter beside the name: "Kidney_L", "LeftLung", "r. femur".
_SIDE = re.compile(
    r"\b(?:left|right|l|r|lt|rt|lh|rh|link(?:s|e[rs]?)|recht(?:s|e[rs]?)|gauche|droite?|izquierd[ao]|derech[ao]"
    r"|sinist(?:er|r[aou]m?)|dext(?:er|r[aou]m?)|destr[ao])\b"
)


def names_a_side(name: str) -> bool:
    # L5 is a vertebra.
    return bool(_SIDE.search(_words(re.sub(r"(?<![A-Za-z])L[1-6](?!\d)", "", str(name)))))


def without_side(name: str) -> str:
    """The same for the left and the right one of a pair."""
    return " ".join(_SIDE.sub("", _words(name)).split())


def _words(name: str) -> str:
    """In lower case, with a space wherever a word or a number ends."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][a-z]*|\d+", str(name))).lower()

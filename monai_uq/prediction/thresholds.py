"""The Dice that is good enough, in general and for structures that the user has named."""

from collections.abc import Mapping, Sequence

from monai_uq.base.errors import InputError
from monai_uq.prediction.unions import value_named

# One number, or that with texts such as "liver=0.9".
MinDice = float | Sequence[float | str]
# By a structure's name or label value, or by a union's name.
MinDices = Mapping[str, float]

_FIX = (
    "Give one number between 0 and 1, such as 0.75, and any others by name: --min_dice 0.75 liver=0.9, or in Python "
    'min_dice=0.75, min_dices={"liver": 0.9}.'
)


def parse_thresholds(min_dice: MinDice | None, min_dices: MinDices) -> tuple[float | None, dict[str, float]]:
    """Return the general threshold, and those by name from both arguments."""
    general, named = None, dict[str, object]((str(name), own) for name, own in min_dices.items())
    for part in min_dice if isinstance(min_dice, list | tuple) else [min_dice] * (min_dice is not None):
        name, _, number = str(part).rpartition("=")
        if name:
            named[name.strip()] = number
        else:
            general = _threshold("min_dice", number)
    if named and general is None:
        raise InputError(f"min_dice has no threshold for the case and for the other structures. {_FIX}")
    return general, {name: _threshold(f"The min_dice of {name}", own) for name, own in named.items()}


def resolve_thresholds(
    min_dices: MinDices, names: Mapping[int, str], unions: Mapping[str, object], knows_all: bool = True
) -> dict[int, float]:
    """Return the thresholds of structures by their label values, and pass over those of the ``unions``.

    Args:
        names: of the model's structures, by label value.
        knows_all: False if it may find label values that have no name.
    """
    resolved: dict[int, float] = {}
    for name, threshold in min_dices.items():
        if name in unions:
            continue
        value = value_named(name, names, knows_all)
        if value is None:
            known = ", ".join([*(f"{value}={name}" for value, name in names.items()), *unions])
            raise InputError(f"min_dice names {name!r}, but the model's structures are {known}. Correct that name.")
        if resolved.setdefault(value, threshold) != threshold:
            raise InputError(f"min_dice gives {name!r} two thresholds, under two of its names. Leave one out.")
    return resolved


def _threshold(subject: str, given: object) -> float:
    try:
        if 0 < (number := float(str(given))) < 1:
            return number
    except ValueError:
        pass
    raise InputError(f"{subject} is {given}. {_FIX}")

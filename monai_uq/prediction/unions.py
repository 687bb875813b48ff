"""Unions of structures that the user has named, such as both lungs."""

import re
from collections.abc import Mapping, Sequence

from monai_uq.base.errors import InputError
from monai_uq.io.structure_names import plain_name

# By name, the parts of each: label values, or the structures' names.
Unions = Mapping[str, Sequence[int | str]]

_FIX = "Write it as NAME=PART+PART, such as hippocampus=1+2 or lungs=left_lung+right_lung."


def parse_unions(unions: Unions | Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the parts of each union by its name, from a mapping or from texts ``NAME=PART+PART``."""
    if isinstance(unions, Mapping):
        pairs = list(unions.items())
    else:
        texts = [unions] if isinstance(unions, str) else unions
        pairs = [(name, parts) for name, _, parts in (text.partition("=") for text in texts)]
    parsed: dict[str, tuple[str, ...]] = {}
    for name, parts in pairs:
        listed = re.split("[+,]", parts) if isinstance(parts, str) else parts
        name, names = str(name).strip(), tuple(dict.fromkeys(str(part).strip() for part in listed))
        if not name or name in parsed or len(names) < 2 or "" in names:
            raise InputError(f"The union {name!r} needs a name of its own, and two or more parts. {_FIX}")
        parsed[name] = names
    return parsed


def resolve_unions(unions: Unions, names: Mapping[int, str], knows_all: bool = True) -> dict[str, tuple[int, ...]]:
    """Return the label values in each union, in rising order.

    Args:
        names: of the model's structures, by label value.
        knows_all: False if it may find label values that have no name.
    """
    resolved = {}
    for name, parts in unions.items():
        if value_named(name, names) is not None:
            raise InputError(f"The union {name!r} has the name of a structure. Give it another.")
        values = set()
        for part in map(str, parts):
            if (value := value_named(part, names, knows_all)) is None:
                known = ", ".join(f"{value}={name}" for value, name in names.items())
                raise InputError(f"The union {name!r} holds {part!r}, but the model's structures are {known}. {_FIX}")
            values.add(value)
        if len(values) < 2:
            raise InputError(f"The union {name!r} holds one structure twice. {_FIX}")
        resolved[name] = tuple(sorted(values))
    return resolved


def value_named(text: str, names: Mapping[int, str], knows_all: bool = True) -> int | None:
    """Return the label value of the structure that the user means by a name or a number, or None if there is none."""
    value_of = {_key(name): value for value, name in names.items()} | {str(value): value for value in names}
    return value_of.get(_key(text), int(text) if text.isdecimal() and not knows_all else None)


def _key(name: str) -> str:
    """A structure that nobody has named goes by what the tables call it."""
    return plain_name(name) or name.casefold()

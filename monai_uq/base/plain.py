"""Typed objects as the plain values that JSON and weights files hold, and back."""

from typing import TypeVar

import msgspec
import numpy as np

_Typed = TypeVar("_Typed")


def to_plain(content: object) -> object:
    """Return nested dataclasses as dictionaries, lists, numbers and texts."""

    def of_numpy(value: np.generic | np.ndarray) -> object:
        return value.tolist()

    return msgspec.to_builtins(content, str_keys=True, enc_hook=of_numpy)


def from_plain(plain: object, kind: type[_Typed]) -> _Typed:
    """Return plain values as an object of this type. A ValueError names the first that does not fit it."""
    try:
        return msgspec.convert(plain, kind, str_keys=True)
    except msgspec.ValidationError as error:  # Only later versions make it a ValueError.
        raise ValueError(str(error)) from error

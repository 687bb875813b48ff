"""Telling whether a user's function is still the one that was calibrated."""

import hashlib
from collections.abc import Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_MAX_DEPTH = 5


def function_checksum(function: Any) -> str:
    """Of its code, its bound arguments and the variables that it names. Files that it reads are not seen."""
    return hashlib.sha256(repr(_described(function, _MAX_DEPTH)).encode()).hexdigest()[:12]


def _described(value: Any, depth: int) -> Any:
    """Nested lists of plain values, with no address in them."""
    if isinstance(value, str | bytes | int | float | np.generic | None):
        return repr(value)
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    parts = _parts_of(value) if depth else []
    return [getattr(value, "__name__", type(value).__name__), *(_described(part, depth - 1) for part in parts)]


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if isinstance(value, CodeType):
        return [value.co_code, *value.co_names, *value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, vars(value.__self__) if hasattr(value.__self__, "__dict__") else None]
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *named]
    if callable(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        return [type(value).__call__, vars(value)]
    return []

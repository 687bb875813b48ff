"""The one place that looks into the user's code, to tell whether it is still what was calibrated or run.

Stored calibrations hold checksums of what :func:`function_checksum`, :func:`parts_of_step` and :func:`values_behind`
return. Those three must therefore go on returning the same for the same function.
"""

import dis
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType

import numpy as np

from monai_uq.base.files import checksum

_MAX_DEPTH = 5
# A run's record has their versions.
_VERSIONED = {"monai_uq", "monai", "torch", "numpy", "scipy", "nibabel", "skimage", "ignite"}


def function_checksum(function: Callable) -> str:
    """Return a checksum of a measure's code, its bound arguments and the variables that it names, but not of files."""
    return hashlib.sha256(repr(_described(function, _MAX_DEPTH)).encode()).hexdigest()[:12]


def parts_of_step(function: FunctionType) -> list[object]:
    """Return the code of a function in a pipeline, its defaults, its closure, and the global numbers that it names."""
    code, outside = function.__code__, inspect.getclosurevars(function)
    numbers = {name: value for name, value in outside.globals.items() if isinstance(value, int | float | str)}
    constants = [value for value in code.co_consts if not inspect.iscode(value)]
    return [code.co_code.hex(), code.co_names, constants, function.__defaults__, outside.nonlocals, numbers]


def values_behind(function: Callable) -> list[object]:
    """Return the objects to which a function, a method or a callable object refers directly."""
    referred = [getattr(function, "__self__", None), *getattr(function, "__dict__", {}).values()]
    referred += [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
    if inspect.isfunction(function):
        outside = inspect.getclosurevars(function)
        referred += [*outside.nonlocals.values(), *outside.globals.values(), *(function.__defaults__ or ())]
    return referred


@lru_cache(maxsize=1024)
def instructions_of(code: CodeType) -> tuple[dis.Instruction, ...]:
    """Return the instructions of a function's code, and of the functions and comprehensions within it."""
    inner = (step for part in filter(inspect.iscode, code.co_consts) for step in instructions_of(part))
    return (*dis.get_instructions(code), *inner)


def variables_of(function: FunctionType) -> list[object]:
    """Return a function's defaults, and the value of each enclosing or global variable that it reads at any depth."""
    names = {step.argval for step in instructions_of(function.__code__) if step.opname == "LOAD_GLOBAL"}
    values: list[object] = [function.__globals__[name] for name in sorted(names & function.__globals__.keys())]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return [*values, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def source_checksums(objects: Iterable[object]) -> dict[str, str]:
    """Return the checksum of each package or module, other than the libraries, that defines one of the objects."""
    modules = (inspect.getmodule(thing) for thing in objects)
    names = {module.__name__.partition(".")[0] for module in modules if module}
    return {name: source_checksum(name) for name in sorted(names - _VERSIONED - sys.stdlib_module_names)}


def source_checksum(name: str) -> str:
    """Return the checksum of the Python files of an imported package or module."""
    module = sys.modules.get(name)
    files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
    files = files or [Path(getattr(module, "__file__", None) or "")]
    return hashlib.sha256("".join(checksum(file) for file in files if file.is_file()).encode()).hexdigest()


def _described(value: object, depth: int) -> object:
    """Return the value as nested lists of plain values, with no address in them."""
    if isinstance(value, str | bytes | int | float | np.generic | None):
        return repr(value)
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    parts = _parts_of(value) if depth else []
    return [getattr(value, "__name__", type(value).__name__), *(_described(part, depth - 1) for part in parts)]


def _parts_of(value: object) -> list[object]:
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

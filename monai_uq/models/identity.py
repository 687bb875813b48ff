"""Telling two models apart where a state dictionary does not.

A calibration's key knows a network by its state dictionary and its layers. Whatever else decides its predictions goes
into one more part of that key, the identity: a checksum where that can be seen, and otherwise the name that the user
gives. A model that has neither is unnamed, and equal to no other.
"""

import hashlib
import inspect
import logging
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import EllipsisType, FunctionType, MethodDescriptorType, MethodType, ModuleType, SimpleNamespace

import numpy as np
import torch

from monai_uq.base.functions import instructions_of, values_behind, variables_of
from monai_uq.base.settings import digest, settings_of
from monai_uq.inferers.network_state import Networks, as_members
from monai_uq.upstream.torch_internals import uncompiled

IDENTITY = "identity"
_UNNAMED = "unnamed-"
# These packages only compute, unless one of the readers is called.
_COMPUTING = {"torch", "monai", "monai_uq", "numpy", "scipy", "skimage", "einops", "builtins", "math", "operator"}
_COMPUTING |= {"functools", "itertools", "collections", "contextlib", "typing", "copy", "logging", "warnings", "time"}
_READERS = {"open", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "loadmat", "read_bytes", "read_text", "hub"}
_PLAIN = str | bytes | int | float | complex | Enum | PurePath | range | slice | np.generic | np.dtype | torch.dtype


def network_checksum(network: Networks) -> str:
    """Return the SHA-256 of the names and values in a network's state dictionary. A function counts with its code."""
    total = hashlib.sha256()
    for member in map(uncompiled, as_members(network)):
        is_module = isinstance(member, torch.nn.Module)
        tensors = member.state_dict() if isinstance(member, torch.nn.Module) else {}
        for value in [] if is_module else values_behind(member):
            if isinstance(value, torch.nn.Module):
                total.update(network_checksum(value).encode())
        if not tensors:
            total.update(str(settings_of(member)).encode())
        update_with_tensors(total, tensors)
    return total.hexdigest()


def update_with_tensors(total: "hashlib._Hash", tensors: Mapping[str, object]) -> None:
    """Add the names and the bytes of a state dictionary to a checksum."""
    for name, tensor in tensors.items():
        total.update(name.encode())
        if isinstance(tensor, torch.Tensor):
            plain = tensor.dequantize() if tensor.is_quantized else tensor
            total.update(plain.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def identity_key(network: Networks, identity: str | None = None) -> dict[str, str]:
    """Return the identity as a part of a calibration's key, or nothing if the state dictionary shows everything.

    Args:
        identity: the name that the user has given. Without one, each call makes up another for hidden weights.
    """
    if identity is not None:
        return {IDENTITY: identity}
    try:
        contents = [_Contents(uncompiled(member)).found for member in as_members(network)]
    except (_HiddenWeights, RecursionError):
        return {IDENTITY: new_unnamed_identity()}
    return {IDENTITY: f"contents-{digest(contents)[:12]}"} if any(contents) else {}


def new_unnamed_identity() -> str:
    """Return an identity that equals no other, for a model whose weights cannot be seen."""
    return _UNNAMED + secrets.token_hex(6)


def folder_identity(folder: Path) -> str:
    """Return the identity of saved predictions that have been given none. It is their folder, without its name."""
    return f"folder-{digest(str(folder.resolve()))[:12]}"


def is_unnamed(key: Mapping[str, object]) -> bool:
    """Return whether this is the key of a model whose weights cannot be seen, and which has been given no identity."""
    return str(key.get(IDENTITY)).startswith(_UNNAMED)


class _HiddenWeights(Exception):
    """A network refers to something that may hold weights, and that cannot be read."""


class _Contents:
    """A walk through all that a network's forward pass can read, beside its state dictionary.

    Where that dictionary is empty, the weights must be in the code or behind it. The code then counts too, and any
    call of another package may hide them. So may the reading of a file, in every network.

    Attributes:
        found: each number and text, and a checksum of each array, in the order of the walk.
    """

    def __init__(self, network: Callable) -> None:
        state = network.state_dict(keep_vars=True) if isinstance(network, torch.nn.Module) else {}
        self.found: list[str] = []
        self._is_weightless = not state
        # By address. Holding the objects keeps those from being used again.
        self._seen: dict[int, object] = {id(value): value for value in state.values() if torch.is_tensor(value)}
        self._visit([network, *state.values()])

    def _visit(self, value: object) -> None:
        if isinstance(value, _PLAIN):
            self.found.append(repr(value))
        elif value is not None and id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._parts_of(value):
                self._visit(part)

    def _parts_of(self, value: object) -> Iterable[object]:
        match value:
            case torch.Tensor():
                total = hashlib.sha256()
                update_with_tensors(total, {str(tuple(value.shape)): value.to_dense()})
                return [total.hexdigest()] if value.numel() else []
            case np.ndarray():
                return value.flat if value.dtype.hasobject else [hashlib.sha256(value.tobytes()).hexdigest()]
            case list() | tuple():
                return value
            case set() | frozenset():
                return sorted(value, key=repr)
            case dict():
                return value.items()
            case partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                owner = value.__self__
                read = self._attributes(owner, value.__name__) if isinstance(owner, torch.nn.Module) else []
                return [value.__func__, owner, *read]
            case FunctionType() if not _is_installed(value):
                return [*self._code_of(value), *variables_of(value)]
            case ModuleType() | type() if not _is_installed(value):
                return self._constants_of(value)
            case _ if inspect.isroutine(value) or isinstance(value, ModuleType | type | np.ufunc):
                if self._is_weightless and _package_of(value) not in _COMPUTING:
                    raise _HiddenWeights
                return [getattr(value, "__self__", None)] if inspect.isbuiltin(value) and self._is_weightless else []
            case torch.device() | logging.Logger() | EllipsisType():
                return []
            case torch.jit.ScriptModule():
                # Tracing and freezing turn tensors into constants of the code.
                code, constants = value.code_with_constants if hasattr(value, "forward") else ("", None)
                tensors = list(constants.const_mapping.values()) if constants else []
                return [*value.children(), *tensors, code if self._is_weightless else None]
            case torch.nn.Module():
                own = [*value.children(), *value.parameters(recurse=False), *value.buffers(recurse=False)]
                return [*own, *self._attributes(value, "forward")]
            case SimpleNamespace():
                return vars(value).items()
        if _is_native(type(value)):
            raise _HiddenWeights
        return self._attributes(value, *(name for name in dir(type(value)) if name[:2] != "__" or name == "__call__"))

    def _attributes(self, thing: object, *entries: str) -> list[object]:
        """Return the code that the methods ``entries`` of an object run, and the attributes that decide its result."""
        kind, is_module = type(thing), isinstance(thing, torch.nn.Module)
        members = _reached(kind, entries)
        methods = [member for member in members if isinstance(member, FunctionType)]
        read = {*entries, *(name for method in methods for name in _texts_in(method))}
        by_user = {name for method in methods if _package_of(method) not in _COMPUTING for name in _texts_in(method)}
        steps = (step for method in methods for step in instructions_of(method.__code__))
        written = {step.argval for step in steps if step.opname == "STORE_ATTR"}
        slots = {name: getattr(thing, name, None) for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor)}
        parts = [kind, *members] if _is_installed(kind) else members
        for name, value in sorted((getattr(thing, "__dict__", {}) | slots).items()):
            # Any other object than a module may also be read from outside.
            is_unread = is_module and (name not in read or name == "training")
            # The key has the arguments of a library's layers already, in a form that outlasts its versions.
            is_librarys = is_module and name not in by_user and not torch.is_tensor(value) and _is_data(value)
            is_scratch = name in written and _is_data(value)
            if not (is_unread or is_librarys or is_scratch):
                parts.append(value)
        return parts

    def _code_of(self, function: FunctionType) -> list[object]:
        """Return the names and constants in the code of a network without weights, and else nothing."""
        if _texts_in(function) & _READERS:
            raise _HiddenWeights
        if not self._is_weightless:
            return []
        steps = list(instructions_of(function.__code__))
        imported = {step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME"}
        if imported - _COMPUTING:
            raise _HiddenWeights
        return [[step.opname, step.argval] for step in steps if not inspect.iscode(step.argval)]

    def _constants_of(self, namespace: ModuleType | type) -> list[object]:
        """Return what a class or a Python module of the user's holds, if the weights may be there."""
        if not self._is_weightless:
            return []
        return [getattr(namespace, name) for name in vars(namespace) if name[:2] != "__" or name == "__init__"]


def _is_native(kind: type) -> bool:
    """Return whether a class is written in C, as an ONNX session's is, so that its objects keep their state unseen."""
    members = [member for base in kind.__mro__[:-1] for member in vars(base).values()]
    return kind.__new__ is not object.__new__ or any(isinstance(member, MethodDescriptorType) for member in members)


def _reached(kind: type, entries: Iterable[str]) -> list[object]:
    """Return the methods and constants of a class that the methods ``entries`` name, directly or through others."""
    names, members = list(entries), list[object]()
    for name in names:
        for base in (base for base in kind.__mro__ if name in vars(base) and base not in torch.nn.Module.__mro__):
            member = vars(base)[name]
            member = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if callable(member) and isinstance(method := inspect.unwrap(member), FunctionType):
                members.append(method)
                names += sorted(_texts_in(method) - set(names))
            elif not _is_installed(base) and not hasattr(member, "__get__"):
                members.append(member)
    return members


def _texts_in(function: FunctionType) -> set[str]:
    """Return the names and texts in a function's code, among which are the attributes that it reads."""
    texts = (step.argval for step in instructions_of(function.__code__) if isinstance(step.argval, str))
    return {text for text in texts if not text.startswith("__")}


def _is_data(value: object) -> bool:
    """Return whether it holds only numbers, texts, tensors and the patterns that einops has compiled."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN | torch.Tensor | None) or _package_of(type(value)) == "einops"


def _package_of(code: object) -> str:
    if inspect.isbuiltin(code) and code.__module__ is None:
        return _package_of(type(code.__self__))
    name = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", "builtins") or "__main__"
    return name.partition(".")[0].lstrip("_")


def _is_installed(code: ModuleType | type | FunctionType) -> bool:
    """Return whether it comes from Python or a package, and not from the user's own scripts or a config."""
    if isinstance(code, FunctionType) and code.__name__ == "<lambda>":
        return False
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    folders = Path(getattr(module, "__file__", None) or "").parts
    is_known = _package_of(code) in _COMPUTING or _package_of(code) in sys.stdlib_module_names
    return is_known or not {"site-packages", "dist-packages"}.isdisjoint(folders)

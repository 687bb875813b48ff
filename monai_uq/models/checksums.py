"""Knowing a network, and the user's code around it, by their content."""

import hashlib
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from monai_uq.base.files import checksum
from monai_uq.base.settings import settings_of
from monai_uq.inferers.network_state import as_members
from monai_uq.upstream.torch_internals import uncompiled

# A run's record has their versions.
_VERSIONED = {"monai_uq", "monai", "torch", "numpy", "scipy", "nibabel", "skimage", "ignite"}


def network_checksum(network: Any) -> str:
    """SHA-256 of the names and values of its tensors, wherever they came from. Of a function, that of its code."""
    total = hashlib.sha256()
    for member in map(uncompiled, as_members(network)):
        is_module = isinstance(member, torch.nn.Module)
        tensors = member.state_dict() if is_module else {}
        for module in [] if is_module else _modules_behind(member):
            total.update(network_checksum(module).encode())
        if not tensors:
            total.update(str(settings_of(member)).encode())
        update_with_tensors(total, tensors)
    return total.hexdigest()


def update_with_tensors(total: Any, tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        total.update(name.encode())
        if isinstance(tensor, torch.Tensor):
            total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def source_checksums(objects: Iterable[Any]) -> dict[str, str]:
    """The checksum of each package or module, other than the libraries, that defines one of the objects."""
    modules = (inspect.getmodule(thing) for thing in objects)
    names = {module.__name__.partition(".")[0] for module in modules if module}
    return {name: source_checksum(name) for name in sorted(names - _VERSIONED - sys.stdlib_module_names)}


def source_checksum(name: str) -> str:
    module = sys.modules.get(name)
    files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
    files = files or [Path(getattr(module, "__file__", None) or "")]
    return hashlib.sha256("".join(checksum(file) for file in files if file.is_file()).encode()).hexdigest()


def _modules_behind(function: Any) -> list[torch.nn.Module]:
    """The networks that a function, a method or a callable object refers to."""
    referred = [getattr(function, "__self__", None), *getattr(function, "__dict__", {}).values()]
    referred += [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
    if inspect.isfunction(function):
        outside = inspect.getclosurevars(function)
        referred += [*outside.nonlocals.values(), *outside.globals.values(), *(function.__defaults__ or ())]
    return [thing for thing in referred if isinstance(thing, torch.nn.Module)]

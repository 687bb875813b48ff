"""What we need of torch that has no public name."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "has_forward_hooks",
    "is_compiled",
    "metadata_of",
    "tree_leaves",
    "tree_map_only",
    "uncompiled",
    "version_of",
    "without_function_modes",
]


def is_compiled(module: torch.nn.Module) -> bool:
    """Return whether a module was compiled, by ``torch.compile(module)`` or by ``module.compile()``."""
    return hasattr(module, "_orig_mod") or bool(module._compiled_call_impl)


def uncompiled(network: Callable) -> Callable:
    """Return the module that ``torch.compile`` was given, or else ``network`` itself."""
    return getattr(network, "_orig_mod", network)


def metadata_of(state_dict: Mapping[str, object]) -> dict[str, dict[str, object]]:
    """Return what torch stores beside the tensors of a state dictionary. Changes to it are saved with them."""
    return getattr(state_dict, "_metadata", {})


def version_of(tensor: torch.Tensor) -> int | None:
    """Return how often a tensor has been changed in place. One that was made in inference mode does not count that."""
    return None if tensor.is_inference() else tensor._version


def without_function_modes() -> AbstractContextManager:
    """Return a block whose calls to torch are seen by no ``TorchFunctionMode``, each of which takes microseconds."""
    return torch._C.DisableTorchFunction()


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Return whether a hook sees the inputs or the outputs of this module."""
    return bool(module._forward_hooks or module._forward_pre_hooks)

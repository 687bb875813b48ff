"""What we need of torch that has no public name."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["fused_transposed_convolution", "is_compiled", "metadata_of", "tree_leaves", "tree_map_only", "uncompiled"]


def is_compiled(module: Any) -> bool:
    """By ``torch.compile(module)`` or by ``module.compile()``."""
    return hasattr(module, "_orig_mod") or bool(module._compiled_call_impl)


def uncompiled(network: Any) -> Any:
    """The module that ``torch.compile`` was given, or else ``network`` itself."""
    return getattr(network, "_orig_mod", network)


def metadata_of(state_dict: Any) -> dict[str, Any]:
    """What torch stores beside the tensors of a state dictionary. Changes to it are saved with them."""
    return getattr(state_dict, "_metadata", {})


def fused_transposed_convolution() -> Any:
    """oneDNN's operator."""
    return torch.ops.mkldnn._convolution_transpose_pointwise

"""Knowing a network by its weights."""

import hashlib
from collections.abc import Callable, Mapping, Sequence

import torch

from monai_uq.base.functions import values_behind
from monai_uq.base.settings import settings_of
from monai_uq.inferers.network_state import as_members
from monai_uq.upstream.torch_internals import uncompiled


def network_checksum(network: Callable | Sequence[Callable]) -> str:
    """Return the SHA-256 of the names and values in a network's state dictionary. A function counts with its code."""
    total = hashlib.sha256()
    for member in map(uncompiled, as_members(network)):
        is_module = isinstance(member, torch.nn.Module)
        tensors = member.state_dict() if is_module else {}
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

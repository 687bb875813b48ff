"""Holding networks in eval mode, and the random state private, for the length of a call."""

import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import nn

from monai_uq.upstream.torch_internals import uncompiled

# A module, or any function that stands for one. Several networks are the members of an ensemble.
Network = Callable[..., object]
Networks = Network | Sequence[Network]
_Member = TypeVar("_Member", bound=Network)

# Random layers draw from torch's global generators, so two samplers must take turns.
_SAMPLING_LOCK = threading.RLock()


def as_members(network: _Member | Sequence[_Member]) -> list[_Member | nn.Module]:
    """Return the networks of an ensemble, or the one network, each without its parallel wrapper."""
    return [_unwrap(member) for member in (network if isinstance(network, Sequence | nn.ModuleList) else [network])]


def modules_of(networks: Sequence[Network]) -> list[nn.Module]:
    """Return every module, once. A plain function has none."""
    return list(nn.ModuleList(network for network in networks if isinstance(network, nn.Module)).modules())[1:]


@contextmanager
def evaluating(networks: Sequence[Network]) -> Iterator[None]:
    """Put the modules that are training into eval mode, and back afterwards."""
    with _SAMPLING_LOCK, ExitStack() as restore:
        for module in modules_of(networks):
            if getattr(module, "training", False):
                restore.callback(setattr, module, "training", True)
                module.training = False
        yield


@contextmanager
def private_random_state(
    networks: Sequence[Network], seed: int | None, more_devices: Iterable[torch.device] = ()
) -> Iterator[None]:
    """Draw from ``seed`` on the CPU, on the networks' devices and on ``more_devices``, and restore those generators."""
    seed = secrets.randbits(63) if seed is None else seed
    devices = {weight.device for module in modules_of(networks) for weight in module.parameters(recurse=False)}
    # An empty tensor turns "cuda" into the numbered device that it stands for.
    devices = {torch.empty(0, device=device).device for device in (*devices, *more_devices)}
    with _SAMPLING_LOCK, ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        for device in devices - {torch.device("cpu")}:
            backend = torch.get_device_module(device)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def _unwrap(network: _Member) -> _Member | nn.Module:
    # A distributed forward pass waits for ranks that may have fewer windows; a parallel one runs in other threads.
    inner = uncompiled(network)
    return inner.module if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel) else network

"""Finding a network's dropout, and switching it on for a while."""

import secrets
import threading
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from monai.networks.layers import DropPath
from torch import nn

from monai_uq.errors import SamplingError

_DROPOUT_TYPES = (nn.modules.dropout._DropoutNd, DropPath)
_SCRIPTED_NAMES = {*nn.modules.dropout.__all__, DropPath.__name__}
# Dropout draws from torch's global generators, so two samplers must take turns.
_SAMPLING_LOCK = threading.RLock()

TRAIN_WITH_DROPOUT = (
    "Build the network with dropout (MONAI calls the argument dropout, dropout_prob, dropout_rate or drop_rate) "
    "and train it at that rate."
)


def find_dropout(network: nn.Module) -> dict[str, float]:
    """Name and rate of each dropout layer of ``network`` that can be random. Layers at rate 0 are left out."""
    rates = {name: _rate(module) for name, module in network.named_modules() if _is_dropout(module)}
    return {name: rate for name, rate in rates.items() if 0 < rate < 1}


@contextmanager
def dropout_only(network: Any, seed: int | None) -> Iterator[None]:
    """Put ``network`` in eval mode but for its dropout, and draw from ``seed``; afterwards undo both."""
    layers = _require_dropout(network)
    with training_only(network, layers), _private_random_state(network, seed):
        yield


@contextmanager
def training_only(network: nn.Module, layers: Container[nn.Module]) -> Iterator[None]:
    """Put ``network`` in eval mode but for ``layers``; afterwards give every module its own mode back."""
    with _SAMPLING_LOCK:
        modes = {module: module.training for module in network.modules()}
        try:
            for module in modes:
                module.training = module in layers
            yield
        finally:
            for module, training in modes.items():
                module.training = training


def _require_dropout(network: Any) -> set[nn.Module]:
    if not isinstance(network, nn.Module):
        raise SamplingError(
            f"The network is a {type(network).__name__}, in which dropout cannot be found. Pass the torch.nn.Module "
            "itself, or wrap the function in one."
        )
    if isinstance(network, torch.jit.TopLevelTracedModule) or not hasattr(network, "training"):
        raise SamplingError(
            "The network is traced or frozen, which fixes its dropout for good. Use the original module, or export "
            "it with torch.jit.script and no freezing."
        )
    modules = dict(network.named_modules())
    if layers := {modules[name] for name in find_dropout(network)}:
        return layers
    if count := sum(map(_is_dropout, modules.values())):
        cause = f"All {count} dropout layers of the {type(network).__name__} have rate 0 (or 1)"
    else:
        cause = f"The {type(network).__name__} has no dropout layers"
    raise SamplingError(
        f"{cause}, so its samples cannot differ. {TRAIN_WITH_DROPOUT} Calls of torch.nn.functional.dropout cannot be "
        "switched on alone: replace them with torch.nn.Dropout modules, which keeps the weights valid."
    )


def _is_dropout(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "original_name", None) in _SCRIPTED_NAMES
    return isinstance(module, _DROPOUT_TYPES)


def _rate(module: nn.Module) -> float:
    return float(getattr(module, "p", getattr(module, "drop_prob", 0)))


@contextmanager
def _private_random_state(network: nn.Module, seed: int | None) -> Iterator[None]:
    seed = secrets.randbits(63) if seed is None else seed
    with ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        for device in {weight.device for weight in network.parameters() if weight.device.type != "cpu"}:
            backend = torch.get_device_module(device)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield

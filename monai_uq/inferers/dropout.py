"""Finding the layers of a network that dropout sampling uses."""

import torch
from torch import nn

from monai_uq.base.errors import SamplingError

# By class name, which also finds scripted layers and those of timm and torchvision: the attribute that holds the rate.
# A layer is listed only if its own training flag governs nothing but randomness.
_RATE_ATTRIBUTES = dict.fromkeys(nn.modules.dropout.__all__, "p") | {
    "DropPath": "drop_prob",
    "StochasticDepth": "p",
    "MBConvBlock": "drop_connect_rate",
    "MultiheadAttention": "dropout",
}
_ACTIVATIONS = {"ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "SELU", "GELU", "SiLU", "Mish", "Swish"}

TRAIN_WITH_DROPOUT = (
    "Build the network with dropout (MONAI calls the argument dropout, dropout_prob, dropout_rate or drop_rate) "
    "and train it at that rate. For weights as they are, use AugmentationInferer or EnsembleInferer."
)


def find_dropout(network: nn.Module) -> dict[str, float]:
    """Return the names and rates of the layers that ``MCDropoutInferer`` samples.

    Layers at rate 0 are left out.
    """
    return {name: rate for name, rate in _inner_dropout(network).items() if 0 < rate < 1}


def drops_elements(network: nn.Module, with_added: bool) -> bool:
    """Return whether any sampled layer drops single values, so that neighbouring voxels get different masks."""
    modules = dict(network.named_modules())
    names = [*find_dropout(network), *(find_places_for_dropout(network) if with_added else [])]
    # Dropout that is added after an activation is element-wise.
    return any({"Dropout", *_ACTIVATIONS} & set(_class_names(modules[name])) for name in names)


def find_logit_dropout(network: nn.Module) -> list[str]:
    """Return DynUNet's layers that drop the logits themselves. Sampling them would speckle even clear voxels."""
    heads = [(name, module) for name, module in network.named_modules() if "UnetOutBlock" in _class_names(module)]
    layers = (pair for name, head in heads for pair in head.named_modules(prefix=name))
    return [name for name, layer in layers if _rate(layer) is not None]


def find_places_for_dropout(network: nn.Module) -> list[str]:
    """Return the layers after which dropout is added: the network's own at rate 0, or else its activations."""
    modules = {
        name: module for name, module in network.named_modules() if not isinstance(module, torch.jit.ScriptModule)
    }
    idle = [name for name, rate in _inner_dropout(network).items() if rate == 0]
    places = [name for name in idle if isinstance(modules.get(name), nn.modules.dropout._DropoutNd)]
    places = places or [name for name, module in modules.items() if _ACTIVATIONS & set(_class_names(module))]
    if places:
        return places
    raise SamplingError(
        f"Dropout cannot be added to the {type(network).__name__}: it has no dropout or activation modules outside "
        "TorchScript. Use the original module, or AugmentationInferer."
    )


def require_switchable(network: object) -> nn.Module:
    """Return ``network`` if it is a module whose dropout can be switched on."""
    if not isinstance(network, nn.Module):
        raise SamplingError(
            f"The network is a {type(network).__name__}, in which dropout cannot be found. Pass the torch.nn.Module "
            "itself, or wrap the function in one."
        )
    if isinstance(network, torch.jit.TopLevelTracedModule) or not hasattr(network, "training"):
        raise SamplingError(
            "The network is traced or frozen, which fixes its dropout for good. Use the original module, export "
            "it with torch.jit.script and no freezing, or use AugmentationInferer or EnsembleInferer."
        )
    return network


def explain_no_dropout(network: nn.Module) -> SamplingError:
    """Return the error that says why a pass through ``network`` drew no mask."""
    kind = getattr(network, "original_name", type(network).__name__)
    layers = list(find_dropout(network))
    if layers:
        return SamplingError(
            f"All samples are identical, although {', '.join(layers[:3])} was switched on: that dropout never runs, "
            f"or does not reach this output. {TRAIN_WITH_DROPOUT}"
        )
    count = len(_inner_dropout(network))
    if count:
        cause = f"All {count} dropout layers of the {kind} have rate 0 (or 1)"
    else:
        cause = f"The {kind} has no dropout layers"
    return SamplingError(
        f"{cause}, so its samples cannot differ. {TRAIN_WITH_DROPOUT} If it calls functional dropout behind "
        "'if self.training' or in TorchScript, replace those calls with torch.nn.Dropout modules."
    )


def _inner_dropout(network: nn.Module) -> dict[str, float]:
    on_logits = find_logit_dropout(network)
    rates = {name: _rate(module) for name, module in network.named_modules() if name not in on_logits}
    return {name: rate for name, rate in rates.items() if rate is not None}


def _rate(module: nn.Module) -> float | None:
    attributes = [_RATE_ATTRIBUTES[name] for name in _class_names(module) if name in _RATE_ATTRIBUTES]
    rate = getattr(module, attributes[0], None) if attributes else None
    return float(rate) if isinstance(rate, int | float) else None


def _class_names(module: nn.Module) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return [getattr(module, "original_name", "")]
    return [kind.__name__ for kind in type(module).__mro__]

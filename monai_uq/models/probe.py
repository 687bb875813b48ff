"""Running a network on noise, to see what it returns and whether its dropout works. Its weights do not matter."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from monai_uq.base.errors import SamplingError
from monai_uq.inferers.dropout import find_dropout
from monai_uq.inferers.last_activation import LastActivation
from monai_uq.inferers.mc_dropout import MCDropoutInferer
from monai_uq.inferers.network_state import evaluating
from monai_uq.inferers.passes import select_output
from monai_uq.uncertainty.activation import Activation, looks_like_probabilities

_SIDE = 64


@dataclass(frozen=True)
class Probe:
    """What the network did.

    Attributes:
        dropout: its layers and rates, or why it cannot be sampled.
        num_channels: of the input that it took, or 0 if it took none.
        num_classes: None if the network could not be run.
        output_key: which of several outputs is the prediction.
        final_activation: the one that it ends in.
    """

    has_dropout: bool
    dropout: str
    spatial_dims: int
    num_channels: int = 0
    num_classes: int | None = None
    output_key: int | str | None = None
    final_activation: Activation | None = None


@torch.no_grad()
def probe_network(
    network: Any, inputs: Sequence[tuple[int, Sequence[Any]]], output_key: int | str | None, stated_classes: int = 0
) -> Probe:
    """``inputs`` are the channels and spatial sizes to try in turn, with anything but a number for a free side."""
    is_module = isinstance(network, torch.nn.Module)
    rates = Counter(find_dropout(network).values() if is_module else ())
    layers = _describe_rates(rates)
    device = next(network.parameters(), torch.zeros(0)).device if is_module else "cpu"
    for channels, shape in inputs:
        sides = [side if isinstance(side, int) and side > 0 else _SIDE for side in shape]
        # Small first; some networks take only their own size.
        for size in dict.fromkeys([tuple(min(side, _SIDE) for side in sides), tuple(sides)]):
            image = torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0)).to(device)
            try:
                with evaluating([network]), LastActivation() as last:
                    outputs = network(image)
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue
            key = _choose_output(outputs, size, stated_classes) if output_key is None else output_key
            output = select_output(outputs, key)
            _refuse_labels(output)
            found = len(size), channels, output.shape[1], key, _final_activation(network, last, output)
            try:
                MCDropoutInferer(2, activation="sigmoid", from_logits=True, output_key=key, seed=0)(image, network)
            except SamplingError as error:
                return Probe(False, str(error).partition(". ")[0], *found)
            return Probe(True, f"{layers or 'functional dropout'}, and two samples differ", *found)
    untried = f"{layers or 'no active layers'}; untried, as the network does not run on a noise image"
    return Probe(bool(rates), untried, len(inputs[0][1]), output_key=output_key)


def _refuse_labels(output: torch.Tensor) -> None:
    is_whole = output.shape[1] == 1 and bool((output == output.float().round()).all()) and len(output.unique()) > 1
    if is_whole or not output.is_floating_point():
        raise SamplingError(
            "The network returns labels, which hold no doubt. Let it return its logits or probabilities."
        )


def _describe_rates(rates: Counter[float]) -> str:
    if not rates:
        return ""
    span = "-".join(f"{rate:.3g}" for rate in sorted({min(rates), max(rates)}))
    return f"{rates.total()} layer{'s' if rates.total() > 1 else ''} at rate {span}"


def _choose_output(outputs: Any, size: tuple[int, ...], stated_classes: int) -> int | str | None:
    """The one output that has the image's size, or the first of a list of like ones, as under deep supervision."""
    if not isinstance(outputs, Mapping | Sequence):
        return None
    named = outputs if isinstance(outputs, Mapping) else dict(enumerate(outputs))
    widths = {
        key: output.shape[1] for key, output in named.items() if torch.is_tensor(output) and output.shape[2:] == size
    }
    fitting = [key for key, width in widths.items() if width == stated_classes] or list(widths)
    are_alike = isinstance(outputs, Sequence) and len({widths[key] for key in fitting}) == 1
    return fitting[0] if len(fitting) == 1 or are_alike else None


def _final_activation(network: Any, last: LastActivation, output: torch.Tensor) -> Activation | None:
    seen = last.that_made(output)
    if seen:
        return seen
    # An activation inside TorchScript is not seen, nor one whose result was cut or averaged afterwards.
    code = str(network.inlined_graph) if isinstance(network, torch.jit.ScriptModule) else ""
    for activation in ("softmax", "sigmoid"):
        was_applied = f"aten::{activation}" in code or last.could_have_made(output)
        if was_applied and looks_like_probabilities(output, activation):  # type: ignore[arg-type]
            return activation if output.shape[1] > 1 else "sigmoid"  # type: ignore[return-value]
    return None

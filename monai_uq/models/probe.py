"""Running a network on noise, to see what it returns and whether its dropout works. Its weights do not matter."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from monai_uq.base.errors import SamplingError
from monai_uq.inferers.dropout import find_dropout
from monai_uq.inferers.last_activation import LastActivation
from monai_uq.inferers.mc_dropout import MCDropoutInferer
from monai_uq.inferers.network_state import evaluating
from monai_uq.inferers.passes import select_output
from monai_uq.uncertainty.activation import Activation

_SIDE = 64


@dataclass(frozen=True)
class Probe:
    """What the network did.

    Attributes:
        dropout: its layers and rates, or why it cannot be sampled.
        num_classes: None if the network could not be run.
        final_activation: the one that it ends in.
    """

    has_dropout: bool
    dropout: str
    num_classes: int | None = None
    final_activation: Activation | None = None


@torch.no_grad()
def probe_network(network: Any, channels: int, shape: Sequence[Any], output_key: int | str | None) -> Probe:
    """``shape`` is the usual spatial size, with anything but a number for a side that is free."""
    rates = Counter(find_dropout(network).values() if isinstance(network, torch.nn.Module) else ())
    span = "-".join(f"{rate:.3g}" for rate in sorted({min(rates), max(rates)})) if rates else ""
    layers = f"{rates.total()} layer{'s' * (rates.total() > 1)} at rate {span}" if rates else ""
    sides = [side if isinstance(side, int) and side > 0 else _SIDE for side in shape]
    # Small first; some networks take only their own size.
    for size in dict.fromkeys([tuple(min(side, _SIDE) for side in sides), tuple(sides)]):
        image = torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0))
        try:
            with evaluating([network]), LastActivation() as last:
                outputs = network(image)
        except (RuntimeError, TypeError, ValueError):
            continue
        output = select_output(outputs, output_key)
        found = output.shape[1], last.that_made(output)
        try:
            MCDropoutInferer(2, activation="sigmoid", from_logits=True, output_key=output_key, seed=0)(image, network)
        except SamplingError as error:
            return Probe(False, str(error).partition(". ")[0], *found)
        return Probe(True, f"{layers or 'functional dropout'}, and two samples differ", *found)
    return Probe(bool(rates), f"{layers or 'no active layers'}; untried, as the network does not run on a noise image")

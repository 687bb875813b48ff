"""The result that every sampler and decomposition gives."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Literal, Self

import torch

from monai_uq.uncertainty.activation import Activation

Reduction = Literal["summary", "trace", "diagonal"]
VarianceOf = Literal["probability", "logit"]


@dataclass(frozen=True)
class UncertaintyResult:
    """A prediction and its uncertainty. Shapes are as from an inferer; from a transform they lack the B.

    Attributes:
        mean: mean probability over the samples, (B, K, *spatial).
        aleatoric: variance that remains within a sample, (B, K, *spatial).
        epistemic: variance between the samples, dividing by their number, (B, K, *spatial).
        activation: "softmax" or "sigmoid".
        predictive_entropy: entropy of ``mean`` in nats: (B, 1, *spatial) for softmax, one a channel for sigmoid.
        expected_entropy: the samples' mean entropy, the aleatoric part of ``predictive_entropy``.
        mutual_information: the epistemic part. The three entropies are None unless asked for.
        variance_of: "probability", but "logit" from ``KendallGalInferer``.
        source: what made the samples differ: "dropout", "added_dropout=RATE", "augmentation" or "ensemble", joined
            by "+". It is empty for samples from elsewhere.
    """

    mean: torch.Tensor
    aleatoric: torch.Tensor
    epistemic: torch.Tensor
    activation: Activation
    predictive_entropy: torch.Tensor | None = None
    expected_entropy: torch.Tensor | None = None
    mutual_information: torch.Tensor | None = None
    variance_of: VarianceOf = "probability"
    source: str = ""

    @property
    def total(self) -> torch.Tensor:
        """Predictive variance: the sum of the two parts."""
        return self.aleatoric + self.epistemic

    def maps(self) -> dict[str, torch.Tensor]:
        """The tensors that are present, by attribute name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def apply(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """A result with ``function`` applied to each tensor, such as ``torch.Tensor.cpu``."""
        changes: dict = {name: function(value) for name, value in self.maps().items()}
        return replace(self, **changes)


def reduce_variance(diagonal: torch.Tensor, activation: Activation, reduction: Reduction) -> torch.Tensor:
    """Reduce per-class variances (K, *spatial) to (1, *spatial), unless ``reduction`` is "diagonal".

    "summary" is the trace, except for a two-class softmax: both classes have one variance, so
    the foreground's is kept, which equals that of the same model written with a sigmoid.
    """
    if reduction == "diagonal":
        return diagonal
    if reduction == "summary" and activation == "softmax" and len(diagonal) == 2:
        return diagonal[1:]
    return diagonal.sum(dim=0, keepdim=True)

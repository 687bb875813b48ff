"""The result that every sampler and decomposition gives."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Literal

import torch
from typing_extensions import Self

from monai_uq.uncertainty.activation import Activation

Reduction = Literal["summary", "trace", "diagonal"]
VarianceOf = Literal["probability", "logit"]
# What sampling gives beside the decomposition.
BY_PRODUCTS = ("disagreement", "votes", "samples_spent")


@dataclass(frozen=True)
class UncertaintyResult:
    """Mean probability and uncertainty maps that an inferer's ``predict`` returns.

    Those from a transform lack the batch axis B.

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
        disagreement: the chance that two samples give a voxel different labels, shaped as the entropies.
        votes: (B, S, *spatial), the share of the samples that give a voxel each structure. The classes of a very
            large softmax share 7 channels.
        samples_spent: (B, 1, *spatial), the number of samples behind each voxel, if sampling was adaptive.
        reduction: the form of the two variances. Unless it is "diagonal", they are (B, 1, *spatial).

    Example:
        >>> total = result.aleatoric + result.epistemic
        >>> assert torch.allclose(total, result.mean * (1 - result.mean), atol=1e-6)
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
    disagreement: torch.Tensor | None = None
    samples_spent: torch.Tensor | None = None
    reduction: Reduction = "diagonal"
    votes: torch.Tensor | None = None

    @property
    def total(self) -> torch.Tensor:
        """Return the predictive variance, which is the sum of the two parts."""
        return self.aleatoric + self.epistemic

    def maps(self) -> dict[str, torch.Tensor]:
        """Return the mean, the variances and any entropies, by attribute name."""
        return {name: tensor for name, tensor in self.tensors().items() if name not in BY_PRODUCTS}

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return every tensor that is present, by attribute name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def apply(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """Return a result with ``function`` applied to each tensor, such as ``torch.Tensor.cpu``."""
        changes: dict = {name: function(value) for name, value in self.tensors().items()}
        return replace(self, **changes)


def reduce_variance(diagonal: torch.Tensor, activation: Activation, reduction: Reduction, dim: int = 0) -> torch.Tensor:
    """Reduce the K variances along ``dim`` to one, unless ``reduction`` is "diagonal"."""
    if reduction == "diagonal":
        return diagonal
    first = first_counted_class(diagonal.shape[dim], activation, reduction)
    return diagonal.narrow(dim, first, diagonal.shape[dim] - first).sum(dim=dim, keepdim=True)


def first_counted_class(num_classes: int, activation: Activation, reduction: Reduction) -> int:
    """Return the first class that a reduction sums: 1 for the "summary" of a two-class softmax, as with a sigmoid."""
    return int(reduction == "summary" and activation == "softmax" and num_classes == 2)

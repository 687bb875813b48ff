"""The moments of the folds and mirrors that nnU-Net runs, pooled over its windows."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from monai_uq.inferers.tally import SampleStatistics
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.moments import decompose
from monai_uq.uncertainty.result import UncertaintyResult, reduce_variance
from monai_uq.upstream.nnunet import Window


class PooledWindows:
    """Running sums on the CPU. Each sample counts with the weight that nnU-Net gives its window.

    Args:
        weight: (*window).
    """

    def __init__(self, activation: Activation, weight: torch.Tensor) -> None:
        self.activation: Activation = activation
        self.weight = weight.float().cpu()
        self.sums: dict[str, torch.Tensor] = {}

    def add(self, size: tuple[int, ...], window: Window, samples: Sequence[torch.Tensor]) -> None:
        """Add the logits (1, K, *window) of one fold's mirrored passes over a window, in an image of ``size``."""
        with torch.autocast(samples[0].device.type, enabled=False):
            tally = SampleStatistics(self.activation, True, False, "summary", torch.Size(size).numel())
            for logits in samples:
                tally.update(logits)
            moments = tally.statistics()
            squares = moments["epistemic"] + self._summary(moments["mean"].square())
        parts = {
            "mean": moments["mean"],
            "squares": squares,
            "votes": moments["votes"],
            "weight": squares.new_ones(squares.shape),
        }
        # Whatever can run out of memory comes first, so that a window is never added in part.
        parts = {name: part[0].cpu() for name, part in parts.items()}
        self.sums = self.sums or {name: torch.zeros(len(part), *size) for name, part in parts.items()}
        for name, part in parts.items():
            self.sums[name][:, *window].addcmul_(part, self.weight)

    def result(self, shape: Sequence[int], num_samples: int) -> UncertaintyResult:
        """Maps (C, *shape), without the padding that nnU-Net has put evenly around a small image."""
        padded = self.sums["weight"].shape[1:]
        inside = [
            slice((whole - size) // 2, (whole - size) // 2 + size) for whole, size in zip(padded, shape, strict=True)
        ]
        weight = self.sums.pop("weight")[:, *inside]
        mean, squares, votes = (
            self.sums.pop(name)[None, :, *inside].div_(weight) for name in ("mean", "squares", "votes")
        )
        epistemic = (squares - self._summary(mean.square())).clamp_(min=0)
        result = decompose(self.activation, mean, epistemic, reduction="summary")
        result = replace(result, votes=votes, disagreement=self._disagreement(votes, num_samples))
        return result.apply(lambda map_: map_[0])

    def _summary(self, by_class: torch.Tensor) -> torch.Tensor:
        return reduce_variance(by_class, self.activation, "summary", dim=1)

    def _disagreement(self, votes: torch.Tensor, num_samples: int) -> torch.Tensor:
        """The share of the pairs of different samples whose labels differ."""
        variances, correction = (votes * (1 - votes)).clamp_(min=0), num_samples / max(num_samples - 1, 1)
        if self.activation == "sigmoid":
            return 2 * correction * variances
        foreground = votes.sum(dim=1, keepdim=True).clamp(max=1)
        return correction * (variances.sum(dim=1, keepdim=True) + foreground * (1 - foreground))

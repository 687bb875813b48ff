"""A softmax of many classes, of which each voxel keeps its likeliest few. Nearly all are absent from nearly all."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from typing_extensions import Self

NUM_KEPT = 4
# Voxels times classes. Up to here, holding them all takes about a gigabyte.
MAX_DENSE_VALUES = 1 << 26
# Of up to so many classes, a scan holds all whatever its size, since its "prob" map is written.
MAX_DENSE_CLASSES = 16
# So many voxels are worked on at once, which bounds the memory of every step.
_BLOCK = 1 << 16
_LEAST = 1e-30


def keeps_top_classes(num_voxels: int, num_classes: int) -> bool:
    """Return whether a softmax of this size keeps only each voxel's likeliest classes, whatever model it is from."""
    return num_classes > MAX_DENSE_CLASSES and num_voxels * num_classes > MAX_DENSE_VALUES


@dataclass(frozen=True, repr=False)
class TopClasses:
    """The likeliest classes of N voxels in any order. They take 14 bytes a voxel, for up to 256 classes.

    Attributes:
        classes: (N, 4), the likeliest first.
        log_probabilities: (N, 5) in half precision, which is finest near certainty. The last is that of the mean
            probability of the other classes, which stands for each of them.
    """

    classes: torch.Tensor
    log_probabilities: torch.Tensor
    num_classes: int

    @classmethod
    def empty(cls, num_voxels: int, num_classes: int) -> Self:
        classes = np.empty((num_voxels, NUM_KEPT), np.uint8 if num_classes <= 256 else np.int16)
        logarithms = np.empty((num_voxels, NUM_KEPT + 1), np.float16)
        return cls(torch.from_numpy(classes), torch.from_numpy(logarithms), num_classes)

    def store(self, voxels: slice | torch.Tensor, classes: torch.Tensor, probabilities: torch.Tensor) -> None:
        """Store each voxel's likeliest ``classes`` (n, 4 or more), in falling order, and their ``probabilities``."""
        kept = probabilities[:, :NUM_KEPT]
        others = (1 - kept.sum(dim=1, keepdim=True)) / (self.num_classes - NUM_KEPT)
        slots = torch.cat([kept, torch.minimum(others, kept[:, -1:])], dim=1)
        self.classes[voxels] = classes[:, :NUM_KEPT].to(self.classes)
        self.log_probabilities[voxels] = slots.clamp(_LEAST, 1).log().to(self.log_probabilities)

    def dense_logarithms(self, voxels: torch.Tensor) -> torch.Tensor:
        """Return the logarithm of every class's probability (n, K) at these voxels."""
        slots = self.log_probabilities[voxels].float()
        return slots[:, -1:].repeat(1, self.num_classes).scatter_(1, self.classes[voxels].long(), slots[:, :-1])

    def probability_of(self, class_index: int, voxels: torch.Tensor) -> torch.Tensor:
        """Return one class's probability (n,) at these voxels."""
        slots = self.log_probabilities[voxels].float()
        return slots[:, :-1].where(self.classes[voxels] == class_index, slots[:, -1:]).amax(dim=1).exp()

    def total_variance(self, temperature: float = 1) -> torch.Tensor:
        """Return the variance (N,) summed over the classes: the chance that two draws of a voxel's class differ."""
        total = torch.empty(len(self.classes))
        for block in self.blocks():
            probabilities = self._tempered(block, temperature)
            total[block] = (probabilities * (1 - probabilities)) @ self._counts
        return total

    def at_temperature(self, temperature: float) -> Self:
        logarithms = torch.empty_like(self.log_probabilities)
        for block in self.blocks():
            logarithms[block] = self._tempered(block, temperature).clamp(min=_LEAST).log()
        return replace(self, log_probabilities=logarithms)

    def blocks(self) -> Iterator[slice]:
        return (slice(start, start + _BLOCK) for start in range(0, len(self.classes), _BLOCK))

    @property
    def _counts(self) -> torch.Tensor:
        """Return the number of classes for which each stored probability stands."""
        return torch.tensor([1.0] * NUM_KEPT + [self.num_classes - NUM_KEPT])

    def _tempered(self, block: slice, temperature: float) -> torch.Tensor:
        powers = (self.log_probabilities[block].float() / temperature).exp()
        return powers / (powers @ self._counts)[:, None]


@dataclass(frozen=True, repr=False)
class TopClassResult:
    """The samples' result for one case with many classes, whose variances are summed over the classes.

    Attributes:
        top: the likeliest classes of the maps' voxels, in the order of their flat indices.
        votes: (N, 4), the share of the samples that vote for each kept class.
        maps: "epistemic", "disagreement" and any "samples_spent", each (1, *spatial).
    """

    top: TopClasses
    votes: torch.Tensor
    maps: dict[str, torch.Tensor]
    source: str

"""A softmax of many classes, of which each voxel keeps its likeliest few. Nearly all are absent from nearly all."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from typing_extensions import Self

NUM_KEPT = 4
# So many voxels are worked on at once, which bounds the memory of every step.
_BLOCK = 1 << 16
_LEAST = 1e-30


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
        classes = torch.empty(num_voxels, NUM_KEPT, dtype=torch.uint8 if num_classes <= 256 else torch.int16)
        return cls(classes, torch.empty(num_voxels, NUM_KEPT + 1, dtype=torch.float16), num_classes)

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


def find_largest(values: torch.Tensor, count: int) -> torch.Tensor:
    """Return the indices that ``topk`` would along the last axis, of float32 values whose largest are not negative.

    On a CPU, NumPy sorts whole numbers ten times as fast. Such floats rank as their bits do, so each value's index
    takes the place of its last bits. Of 256 values, those within 0.003% of each other count as tied.
    """
    if not values.is_cpu:
        return values.topk(count).indices
    index_bits = (1 << (values.shape[-1] - 1).bit_length()) - 1
    # Of tied values the first wins, as in an argmax.
    keys = (values.numpy().view(np.int32) | index_bits) - np.arange(values.shape[-1], dtype=np.int32)
    keys.sort(axis=-1)
    return torch.from_numpy(~keys[..., : -count - 1 : -1] & index_bits).long()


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

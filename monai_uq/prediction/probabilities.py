"""A prediction's probabilities on the grid of its maps, whether it holds every class or only the likeliest few."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from typing_extensions import Self

from monai_uq.base.regions import Box, box_of
from monai_uq.prediction.outlines import NEGLIGIBLE, BoxedProbability
from monai_uq.prediction.top_class_maps import places_by_class
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.moments import total_variance
from monai_uq.uncertainty.result import Reduction
from monai_uq.uncertainty.top_classes import NUM_KEPT, TopClasses

# Of the top classes, so many random voxels are spelt out for all classes when they are scored.
_MAX_SPELT_OUT = 300_000


class Probabilities(ABC):
    """The probabilities of K classes. The S structures are those classes but for a softmax's background.

    Attributes:
        dense: (K, *spatial), or None if they are too many to hold at once.
    """

    activation: Activation
    dense: torch.Tensor | None

    @property
    @abstractmethod
    def num_classes(self) -> int: ...

    @abstractmethod
    def in_box(self, structure: int, box: Box) -> np.ndarray:
        """Return the probability of one of the S structures, counted from 0, within some bounds."""

    @abstractmethod
    def by_structure(self) -> list[BoxedProbability]:
        """Return each structure's probability, within the bounds beyond which it is negligible."""

    @abstractmethod
    def at_voxels(self, voxels: np.ndarray | None = None) -> tuple[torch.Tensor, np.ndarray | slice]:
        """Return the probabilities (K, n) at flat indices, by default at all, and those indices.

        Where that would take too much memory, they are those of a random few of the voxels.
        """

    @abstractmethod
    def foreground(self) -> np.ndarray:
        """Return where (*spatial) some structure is likelier than the background."""

    @abstractmethod
    def at_temperature(self, temperature: float) -> Self:
        """Return them with their logits divided by ``temperature``. That changes no label."""

    @abstractmethod
    def total_variance(self, reduction: Reduction) -> torch.Tensor:
        """Return the variance (C, *spatial) that they imply, in the form of ``reduction``."""


@dataclass(frozen=True, repr=False)
class DenseProbabilities(Probabilities):
    dense: torch.Tensor
    activation: Activation

    @property
    def num_classes(self) -> int:
        return len(self.dense)

    def in_box(self, structure: int, box: Box) -> np.ndarray:
        return self._of_structures[structure][box]

    def by_structure(self) -> list[BoxedProbability]:
        return list(map(BoxedProbability.of, self._of_structures))

    def at_voxels(self, voxels: np.ndarray | None = None) -> tuple[torch.Tensor, np.ndarray | slice]:
        chosen = slice(None) if voxels is None else voxels
        return self.dense.flatten(1)[:, chosen], chosen

    def foreground(self) -> np.ndarray:
        return (self.dense.amax(dim=0) > (self.dense[0] if self.activation == "softmax" else 0.5)).numpy()

    def at_temperature(self, temperature: float) -> Self:
        powers = self.dense ** (1 / temperature)
        if self.activation == "sigmoid":
            return replace(self, dense=powers / (powers + (1 - self.dense) ** (1 / temperature)))
        return replace(self, dense=powers / powers.sum(dim=0, keepdim=True))

    def total_variance(self, reduction: Reduction) -> torch.Tensor:
        return total_variance(self.dense[None], self.activation, reduction)[0]

    @property
    def _of_structures(self) -> np.ndarray:
        return self.dense[int(self.activation == "softmax") :].numpy()


@dataclass(frozen=True, repr=False)
class TopProbabilities(Probabilities):
    """The likeliest classes of a softmax, on a grid of this ``shape``. Its temperature is applied only on demand."""

    top: TopClasses
    shape: tuple[int, ...]
    temperature: float = 1.0
    activation = "softmax"
    dense = None

    @property
    def num_classes(self) -> int:
        return self.top.num_classes

    def in_box(self, structure: int, box: Box) -> np.ndarray:
        voxels = np.ravel_multi_index(np.ogrid[box], self.shape)
        flat = self._tempered.probability_of(structure + 1, torch.from_numpy(voxels.ravel()))
        return flat.numpy().reshape(voxels.shape)

    def by_structure(self) -> list[BoxedProbability]:
        places, boxed = places_by_class(self._tempered), []
        for structure in range(self.num_classes - 1):
            box = box_of(places.get(structure + 1, np.zeros(0, dtype=int)) // NUM_KEPT, self.shape)
            probability = self.in_box(structure, box)
            boxed.append(BoxedProbability(box, probability * (probability > NEGLIGIBLE)))
        return boxed

    def at_voxels(self, voxels: np.ndarray | None = None) -> tuple[torch.Tensor, np.ndarray | slice]:
        voxels = np.arange(len(self.top.classes)) if voxels is None else voxels
        chosen = np.random.default_rng(0).choice(voxels, min(len(voxels), _MAX_SPELT_OUT), replace=False)
        return (self.top.dense_logarithms(torch.from_numpy(chosen)) / self.temperature).softmax(dim=1).T, chosen

    def foreground(self) -> np.ndarray:
        return (self.top.classes[:, 0] != 0).numpy().reshape(self.shape)

    def at_temperature(self, temperature: float) -> Self:
        return replace(self, temperature=self.temperature * temperature)

    def total_variance(self, reduction: Reduction) -> torch.Tensor:
        return self.top.total_variance(self.temperature).view(1, *self.shape)

    @cached_property
    def _tempered(self) -> TopClasses:
        return self.top if self.temperature == 1 else self.top.at_temperature(self.temperature)

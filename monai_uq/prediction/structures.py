"""The sums over each structure's doubtful voxels, from which its confidence and its volume's spread follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

# Voxels surer than this count for nothing, so that no amount of background changes a score.
_CERTAIN = 0.01
# A voxel whose probability lies this far from both 0 and 1 may go either way.
_UNDECIDED = 0.05


@dataclass(frozen=True)
class Structure:
    """One structure of one case, on the network's grid. All sums are in voxels.

    Attributes:
        box: bounds of the arrays below, which hold all of the structure and of the doubt about it.
        mask: where the network marks it.
        probability: of the structure, and 0 where that is negligible.
        votes: the share of the samples that have the voxel in the structure.
        differing: the chance that one sample has the voxel in the structure and another has not.
    """

    box: tuple[slice, ...]
    mask: np.ndarray
    probability: np.ndarray
    votes: np.ndarray
    differing: np.ndarray

    @classmethod
    def of(
        cls, box: tuple[slice, ...], mask: np.ndarray, probability: np.ndarray, votes: np.ndarray, differing: np.ndarray
    ) -> Self:
        return cls(box, mask, probability * (probability > _CERTAIN), votes, differing)

    @property
    def spread(self) -> float:
        """The undecided voxels, which count for more the larger their share of the structure.

        A failing model loses parts of which it is not undecided at all. The factor is 1 at a soft Dice of 0.91.
        """
        return spread_of(self.probability) * math.sqrt((1.01 - self.soft_dice) / 0.1)

    @property
    def boundary(self) -> int:
        return int(self.mask.sum() - ndimage.binary_erosion(self.mask).sum())

    @property
    def variance(self) -> float:
        doubtful = self._doubtful()
        return float((doubtful * (1 - doubtful)).sum())

    @property
    def entropy(self) -> float:
        doubtful = self._doubtful()
        return float(-(doubtful * np.log(doubtful) + (1 - doubtful) * np.log1p(-doubtful)).sum())

    @property
    def pairwise_dice(self) -> float:
        return pairwise_dice(self.votes.sum(dtype=np.float64), self.differing.sum(dtype=np.float64))

    @property
    def soft_dice(self) -> float:
        """The Dice of the mask with a truth that is drawn from the probabilities, as a ratio of expectations."""
        total = self.probability.sum(dtype=np.float64) + self.mask.sum()
        return float(2 * self.probability[self.mask].sum(dtype=np.float64) / total) if total else 1.0

    @property
    def chance_of_nothing(self) -> float:
        """That a sample marks no voxel. A patch of votes is there as often as its likeliest voxel, by itself."""
        patches, count = connected_pieces(self.votes > 0)
        return float(np.prod(1 - ndimage.maximum(self.votes, patches, np.arange(1, count + 1)))) if count else 1.0

    @property
    def pairs_per_independent_pair(self) -> float:
        """T / (T - 1), by which two different samples of T differ more often than two independent draws of them."""
        independent = 2 * (self.votes * (1 - self.votes)).sum(dtype=np.float64)
        return float(self.differing.sum(dtype=np.float64) / independent) if independent else 1.0

    def sure_regions(self) -> tuple[np.ndarray, np.ndarray]:
        """The connected regions in which it is plausible, numbered, and the numbers of those with a sure voxel."""
        regions, _ = connected_pieces((self.probability > 0) | (self.votes > 0))
        return regions, np.unique(regions[self.probability > 1 - _UNDECIDED])

    def without(self, removed: np.ndarray) -> Self:
        """With neither structure nor doubt in a mask of the box."""
        parts = {name: getattr(self, name) * ~removed for name in ("mask", "probability", "votes", "differing")}
        return replace(self, **parts)

    def within_box(self, voxels: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """Of flat indices (N,) into a grid of ``shape``, with -1 for none: which are in the box, and their places."""
        places = np.array(np.unravel_index(voxels.clip(min=0), shape)).T - [side.start for side in self.box]
        inside = (voxels >= 0) & ((places >= 0) & (places < self.mask.shape)).all(axis=1)
        return inside, tuple(places[inside].T)

    def _doubtful(self) -> np.ndarray:
        return self.probability[np.abs(self.probability - 0.5) < 0.5 - _CERTAIN].astype(np.float64)


@dataclass(frozen=True)
class FoundStructure:
    """One structure of the label that the user gets.

    Attributes:
        value: its label value or, where structures are masks, its number from 1.
        voxels: flat indices of its voxels on the label's grid, in rising order.
        doubt: what the samples say of it.
        channel: its place among the model's structures, from 0. None if a postprocessing has merged several.
    """

    value: int
    voxels: np.ndarray
    doubt: Structure
    channel: int | None


def nearest_voxels(to_other: np.ndarray, shape: Sequence[int], other_shape: Sequence[int]) -> np.ndarray:
    """For each voxel of a grid, the flat index of the nearest in another, or -1 beyond it.

    Args:
        to_other: 4 x 4, from the indices of the first to those of the second.
    """
    flat, inside = np.zeros(shape, dtype=np.int64), np.ones(shape, dtype=bool)
    indices = np.indices(shape, sparse=True)
    for row, size in zip(to_other, other_shape, strict=False):
        # Rounding errors must not decide a voxel that lies exactly between two.
        position = np.floor(sum(step * index for step, index in zip(row, indices, strict=False)) + row[3] + 0.5 + 1e-6)
        inside &= (position >= 0) & (position < size)
        flat = flat * size + position.astype(np.int64)
    return np.where(inside, flat, -1).ravel()


def spread_of(probability: np.ndarray) -> float:
    """Half the voxels that may go either way, and never 0."""
    return (np.count_nonzero(np.abs(probability - 0.5) < 0.5 - _UNDECIDED) + 1) / 2


def pairwise_dice(mean_size: float, mean_difference: float) -> float:
    """Twice the overlap of two samples over their sizes, each summed over all pairs. To agree on nothing is 1.

    Args:
        mean_size: of a sample, in voxels.
        mean_difference: the number of voxels that only one of two samples has.
    """
    return max(0.0, 1 - float(mean_difference / (2 * mean_size))) if mean_size > 0 else 1.0


def connected_pieces(mask: np.ndarray) -> tuple[np.ndarray, int]:
    """The pieces that touch at no corner, numbered from 1, and their count."""
    return ndimage.label(mask, np.ones((3,) * mask.ndim)) if mask.size else (np.zeros(mask.shape, dtype=int), 0)


def box_of_doubt(probability: np.ndarray, votes: np.ndarray) -> tuple[slice, ...]:
    return bounding_box((probability > _CERTAIN) | (votes > 0))


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Of no voxel at all, if the mask is empty."""
    axes = range(mask.ndim)
    filled = (np.flatnonzero(mask.any(axis=tuple(set(axes) - {axis}))) for axis in axes)
    return tuple(slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 0) for indices in filled)


def ratio(amount: float, voxels: float) -> float:
    return amount / voxels if voxels else math.nan

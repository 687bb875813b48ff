"""The sums over each structure's doubtful voxels, from which its confidence and its volume's spread follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from typing_extensions import Self

from monai_uq.base.choices import Score
from monai_uq.base.regions import Box, Doubt, box_of
from monai_uq.prediction.voxel_sets import count_boundary, number_pieces

# Voxels surer than this count for nothing, so that no amount of background changes a score.
CERTAIN = 0.01
# A voxel whose probability lies this far from both 0 and 1 may go either way.
_UNDECIDED = 0.05


@dataclass(frozen=True)
class VoxelDoubt:
    """The doubt about one region at each voxel of the network's grid. All sums are in voxels.

    Attributes:
        shape: of that grid.
        voxels: the flat indices (N,), in rising order, of the structure and of all doubt about it. The arrays below
            have a value for each.
        mask: where the network marks it.
        probability: of the structure, and 0 where that is negligible.
        votes: the share of the samples that have the voxel in the structure.
        differing: the chance that one sample has the voxel in the structure and another has not.
    """

    shape: tuple[int, ...]
    voxels: np.ndarray
    mask: np.ndarray
    probability: np.ndarray
    votes: np.ndarray
    differing: np.ndarray

    def __post_init__(self) -> None:
        object.__setattr__(self, "probability", self.probability * (self.probability > CERTAIN))

    def summary(self, size: float, voxel_size: float, has_samples: bool) -> Doubt:
        """Sum it up for a region of this ``size`` in the final label. Its own voxels have the ``voxel_size``."""
        agreement = self.pairwise_dice if size else self._agreement_on_nothing()
        boundary = max(count_boundary(self.voxels[self.mask], self.shape), 1) if size else 0
        doubtful = self.probability[np.abs(self.probability - 0.5) < 0.5 - CERTAIN].astype(np.float64)
        variance = float((doubtful * (1 - doubtful)).sum())
        entropy = float(-(doubtful * np.log(doubtful) + (1 - doubtful) * np.log1p(-doubtful)).sum())
        scores: dict[Score, float] = {
            "pairwise_dice": agreement if has_samples else math.nan,
            "variance_per_boundary": ratio(variance, boundary),
            "variance_per_foreground": ratio(variance, size / voxel_size),
            "entropy_per_boundary": ratio(entropy, boundary),
            "entropy_per_foreground": ratio(entropy, size / voxel_size),
        }
        soft_size = float(self.probability.sum(dtype=np.float64)) * voxel_size
        return Doubt(self.spread * voxel_size, self.soft_dice, agreement, scores, soft_size=soft_size)

    @property
    def spread(self) -> float:
        """The undecided voxels, which count for more the larger their share of the structure.

        A failing model loses parts of which it is not undecided at all. The factor is 1 at a soft Dice of 0.91.
        """
        return spread_of(self.probability) * math.sqrt((1.01 - self.soft_dice) / 0.1)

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
        """The chance that a sample marks no voxel. Each patch of votes is there as often as its likeliest voxel."""
        voted = self.votes > 0
        if not voted.any():
            return 1.0
        patches = number_pieces(self.voxels[voted], self.shape)
        return float(np.prod(1 - ndimage.maximum(self.votes[voted], patches, np.arange(1, patches.max() + 1))))

    @property
    def pairs_per_independent_pair(self) -> float:
        """The factor by which two new samples differ more often than two draws of these, such as T / (T - 1)."""
        independent = 2 * (self.votes * (1 - self.votes)).sum(dtype=np.float64)
        return float(self.differing.sum(dtype=np.float64) / independent) if independent else 1.0

    @property
    def is_sure(self) -> np.ndarray:
        return self.probability > 1 - _UNDECIDED

    @property
    def box(self) -> Box:
        return box_of(self.voxels, self.shape)

    def in_box(self, values: np.ndarray) -> np.ndarray:
        """Return values (N,) of its voxels as an array that fills its box, with 0 elsewhere."""
        box, places = self.box, np.unravel_index(self.voxels, self.shape)
        filled = np.zeros([side.stop - side.start for side in box], dtype=values.dtype)
        filled[tuple(axis - side.start for axis, side in zip(places, box, strict=True))] = values
        return filled

    def without(self, removed: np.ndarray) -> Self:
        """Return it with neither structure nor doubt where ``removed`` (N,) is true."""
        names = ("voxels", "mask", "probability", "votes", "differing")
        return replace(self, **{name: getattr(self, name)[~removed] for name in names})

    def _agreement_on_nothing(self) -> float:
        """Return the mean Dice of two samples of a structure that the label lacks. Two empty ones score 1.

        Those that mark something overlap as the ratio of sums says. They count only as far as they are the minority:
        their agreement is no reason to trust an empty label.
        """
        empty = self.chance_of_nothing
        both_empty = max(0.0, empty * (1 - (1 - empty) * self.pairs_per_independent_pair))
        return both_empty + min(empty, 1 - empty) * self.pairwise_dice


@dataclass(frozen=True)
class LabelPart:
    """Ties one value of the label that the user gets to the network's doubt. A ``Region`` is made from it.

    Attributes:
        value: its label value or, where structures are masks, its number from 1.
        voxels: flat indices of its voxels on the label's grid, in rising order.
        doubt: what the samples say of it.
        channel: its place among the model's structures, from 0. None if a postprocessing has merged several.
    """

    value: int
    voxels: np.ndarray
    doubt: VoxelDoubt
    channel: int | None


def nearest_voxels(to_other: np.ndarray, shape: Sequence[int], other_shape: Sequence[int]) -> np.ndarray:
    """Return, for each voxel of a grid, the flat index of the nearest in another, or -1 beyond it.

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
    """Return half the voxels that may go either way, and never 0."""
    return (np.count_nonzero(np.abs(probability - 0.5) < 0.5 - _UNDECIDED) + 1) / 2


def pairwise_dice(mean_size: float, mean_difference: float) -> float:
    """Return twice the overlap of two samples over their sizes, summed over all pairs. To agree on nothing is 1.

    Args:
        mean_size: of a sample, in voxels.
        mean_difference: the number of voxels that only one of two samples has.
    """
    return max(0.0, 1 - float(mean_difference / (2 * mean_size))) if mean_size > 0 else 1.0


def is_in_doubt(mask: np.ndarray, probability: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """Return which voxels a :class:`VoxelDoubt` holds."""
    return mask | (probability > CERTAIN) | (votes > 0)


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Return the bounds of a mask. They hold no voxel if it is empty."""
    axes = range(mask.ndim)
    filled = (np.flatnonzero(mask.any(axis=tuple(set(axes) - {axis}))) for axis in axes)
    return tuple(slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 0) for indices in filled)


def ratio(amount: float, voxels: float) -> float:
    return amount / voxels if voxels else math.nan

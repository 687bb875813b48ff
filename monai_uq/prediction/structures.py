"""The sums over each structure's doubtful voxels, from which its confidence and its volume's spread follow."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from monai_uq.uncertainty.activation import Activation

# Voxels surer than this count for nothing, so that no amount of background changes a score.
_CERTAIN = 0.01
# A voxel whose probability lies this far from both 0 and 1 may go either way.
_UNDECIDED = 0.05


@dataclass(frozen=True)
class Structure:
    """One foreground class of one case. All sums are in voxels.

    Attributes:
        box: bounds of the arrays below, which hold all of the structure and of the doubt about it.
        mask: where it is predicted.
        probability: of the structure, and 0 where that is negligible.
        differing: the chance that one sample has the voxel in the structure and another has not.
    """

    box: tuple[slice, ...]
    mask: np.ndarray
    probability: np.ndarray
    differing: np.ndarray

    @property
    def size(self) -> int:
        return int(self.mask.sum())

    @property
    def spread(self) -> float:
        """Half the voxels that may go either way, and never 0."""
        return (np.count_nonzero(np.abs(self.probability - 0.5) < 0.5 - _UNDECIDED) + 1) / 2

    @property
    def boundary(self) -> int:
        return self.size - int(ndimage.binary_erosion(self.mask).sum())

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
        return pairwise_dice(self.mask, self.differing)

    def _doubtful(self) -> np.ndarray:
        return self.probability[np.abs(self.probability - 0.5) < 0.5 - _CERTAIN].astype(np.float64)


def pairwise_dice(mask: np.ndarray, differing: np.ndarray) -> float:
    """Twice the overlap of two samples over their sizes, each summed over all pairs; 0 for an empty ``mask``."""
    if not mask.any():
        return 0.0
    # A share f of the samples has the voxel, and they differ with the chance 2 f (1 - f).
    lead = np.sqrt((0.25 - differing / 2).clip(min=0))
    size = (0.5 + np.where(mask, lead, -lead)).sum(dtype=np.float64)
    return max(0.0, 1 - float(differing.sum(dtype=np.float64) / (2 * size)))


def find_structures(probabilities: torch.Tensor, disagreement: torch.Tensor, activation: Activation) -> list[Structure]:
    """Each sigmoid channel, or each softmax class but the first, of maps (K, *spatial) as an inferer gives them."""
    values, differing = probabilities.numpy(), disagreement.numpy()
    if activation == "sigmoid":
        boxes = [bounding_box((channel > _CERTAIN) | (it > 0)) for channel, it in zip(values, differing, strict=True)]
        return [
            Structure(box, values[k][box] > 0.5, _plausible(values[k][box]), differing[k][box])
            for k, box in enumerate(boxes)
        ]
    labels = probabilities.max(dim=0).indices.numpy()
    # Where samples differ, they nearly always differ between the two likeliest classes.
    contested, runners_up = torch.from_numpy(differing[0] > 0), np.zeros_like(labels, dtype=np.int16)
    rivals = probabilities[:, contested].scatter(0, torch.from_numpy(labels)[contested][None], -1)
    runners_up[contested.numpy()] = rivals.max(dim=0).indices.numpy()
    structures = []
    for k in range(1, len(values)):
        involved = (labels == k) | (runners_up == k)
        box = bounding_box(involved | (values[k] > _CERTAIN))
        structures.append(
            Structure(box, labels[box] == k, _plausible(values[k][box]), differing[0][box] * involved[box])
        )
    return structures


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Of no voxel at all, if the mask is empty."""
    axes = range(mask.ndim)
    filled = (np.flatnonzero(mask.any(axis=tuple(set(axes) - {axis}))) for axis in axes)
    return tuple(slice(int(it[0]), int(it[-1]) + 1) if len(it) else slice(0, 0) for it in filled)


def doubt_per_voxel(variance: np.ndarray, structures: list[Structure]) -> float:
    """The sum of a map (*spatial) over the voxels where any structure is plausible, for each predicted voxel."""
    plausible = np.zeros(variance.shape, dtype=bool)
    for structure in structures:
        plausible[structure.box] |= structure.probability > 0
    return ratio(float(variance[plausible].sum(dtype=np.float64)), sum(it.size for it in structures))


def ratio(amount: float, voxels: int) -> float:
    return amount / voxels if voxels else math.nan


def _plausible(probability: np.ndarray) -> np.ndarray:
    return probability * (probability > _CERTAIN)

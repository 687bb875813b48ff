"""An inner and an outer mask, which lie far from the outline where the model is unsure of it.

A voxel's depth is its distance from the outline plus its logit, in voxels, on either side. The logit follows the
model's doubt. The distance keeps the margins growing where the probabilities have saturated.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage
from scipy.special import logit
from typing_extensions import Self

from monai_uq.base.regions import Mask
from monai_uq.metrics.nearest_voxels import neighbourhood

# Float32 cannot tell a much smaller distance from 1.
_LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Margins:
    """The two masks between which a structure's true outline lies.

    Attributes:
        inner_width, outer_width: their mean distances from the predicted outline, in mm or pixels.
        share: of the true voxels that they are to hold.
    """

    inner: Mask = field(repr=False)
    outer: Mask = field(repr=False)
    inner_width: float
    outer_width: float
    share: float

    def hold(self, true_voxels: np.ndarray, shape: tuple[int, ...]) -> bool:
        """Whether few enough true voxels lie beyond the outer mask, and false ones within the inner."""
        places = np.transpose(np.unravel_index(true_voxels, shape))
        wrong = np.sum(~self.outer.holds(places)) + self.inner.inside.sum() - np.sum(self.inner.holds(places))
        return bool(wrong <= _allowed_errors(len(true_voxels), self.share))


@dataclass(frozen=True)
class Depths:
    """How deep each voxel lies in or beyond one structure. Lengths are in the unit of the spacing.

    Attributes:
        mask: the predicted one, in a box that leaves room around it.
        distances: of each voxel from its outline.
        depths: likewise, but farther where the model is surer.
    """

    mask: Mask
    distances: np.ndarray
    depths: np.ndarray

    @classmethod
    def of(cls, mask: Mask, shape: tuple[int, ...], spacing: np.ndarray, probability: np.ndarray | None) -> Self:
        """Measure the depths around a mask on a grid of this ``shape``. Any ``probability`` fills the mask's box."""
        inside, spacing = mask.inside, spacing[: len(shape)]
        inward, outward = (ndimage.distance_transform_edt(side, spacing) for side in (inside, ~inside))
        return cls(mask, *_measure(np.where(inside, inward, outward), inside, probability, _finest(shape, spacing)))

    def margins(self, depth: float, share: float) -> Margins:
        """Return the margins that reach to this depth."""
        inside = self.mask.inside
        sides = inside & (self.depths > depth), inside | (self.depths <= depth)
        bands = [self.distances[side != inside] for side in sides]
        # Twice the mean distance of the voxels between the outline and a margin is that margin's mean distance.
        inner_width, outer_width = (2 * float(band.mean()) if len(band) else 0.0 for band in bands)
        inner, outer = (replace(self.mask, inside=side) for side in sides)
        return Margins(inner, outer, inner_width, outer_width, share)


def needed_depth(
    inside: np.ndarray,
    truth: np.ndarray,
    shape: tuple[int, ...],
    spacing: np.ndarray,
    probability: np.ndarray | None,
    share: float,
) -> float:
    """Return the least depth at which the margins of a mask hold this ``share`` of the ``truth``.

    The two masks and any ``probability`` fill one box of a grid of this ``shape``. Only wrong voxels are measured.
    """
    is_wrong, allowed = inside != truth, _allowed_errors(int(np.count_nonzero(truth)), share)
    if np.count_nonzero(is_wrong) <= allowed:
        return 0.0
    spacing, is_inside = spacing[: len(shape)], inside[is_wrong]
    ball = neighbourhood(tuple(spacing.tolist()))
    padding, across = np.column_stack([ball.margin] * 2), np.empty(len(is_inside))
    voxels = np.flatnonzero(np.pad(is_wrong, padding))
    for are_own, other_side in ((is_inside, ~inside), (~is_inside, inside)):
        across[are_own] = ball.distances_to(np.pad(other_side, padding), voxels[are_own])
    # A mask that fills the grid has no other side.
    across = across.clip(max=np.linalg.norm(spacing * shape))
    at_wrong = None if probability is None else probability[is_wrong]
    return float(np.sort(_measure(across, is_inside, at_wrong, _finest(shape, spacing))[1])[-1 - allowed])


def _measure(
    across: np.ndarray, inside: np.ndarray, probability: np.ndarray | None, finest: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances from the outline and the depths of voxels that lie so far from the nearest ``across`` it."""
    # The outline runs between the voxels.
    distances = across - finest / 2
    if probability is None:
        return distances, distances
    logits = logit(probability.astype(float).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
    return distances, distances + finest * np.where(inside, logits, -logits).clip(min=0)


def _finest(shape: tuple[int, ...], spacing: np.ndarray) -> float:
    return min(step for step, size in zip(spacing, shape, strict=True) if size > 1)


def _allowed_errors(num_true_voxels: int, share: float) -> int:
    return int((1 - share) * num_true_voxels + 1e-9)

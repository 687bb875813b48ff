"""An inner and an outer mask, which lie far from the outline where the model is unsure of it.

A voxel's depth is its distance from the outline plus its logit, in voxels, on either side. The logit follows the
model's doubt. The distance keeps the margins growing where the probabilities have saturated.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.special import logit

from monai_uq.prediction.outlines import Box

# Float32 cannot tell a much smaller distance from 1.
_LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Depths:
    """One structure, within a box. Lengths are in the unit of the spacing.

    Attributes:
        mask: the predicted one.
        distances: of each voxel from its outline.
        depths: likewise, but farther where the model is surer.
    """

    box: Box
    mask: np.ndarray
    distances: np.ndarray
    depths: np.ndarray

    @classmethod
    def of(
        cls, voxels: np.ndarray, shape: tuple[int, ...], spacing: np.ndarray, probability: np.ndarray | None, box: Box
    ) -> Self:
        """``voxels`` are flat indices into a grid of ``shape``, and ``probability`` fills the box."""
        mask, spacing = mask_in_box(voxels, shape, box), spacing[: len(shape)]
        finest = min(step for step, size in zip(spacing, shape, strict=True) if size > 1)
        inside, outside = (ndimage.distance_transform_edt(side, spacing) for side in (mask, ~mask))
        # The outline runs between the voxels.
        distances = np.where(mask, inside, outside) - finest / 2
        if probability is None:
            return cls(box, mask, distances, distances)
        logits = logit(probability.astype(float).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
        return cls(box, mask, distances, distances + finest * np.where(mask, logits, -logits).clip(min=0))

    def needed_for(self, truth: np.ndarray, share: float) -> float:
        """The least depth at which the voxels that lie on the wrong side of both margins are few enough.

        They may be as many as 1 - ``share`` of the voxels of the ``truth``, which is a mask in the box.
        """
        wrong = np.sort(self.depths[self.mask != truth])[::-1]
        allowed = int((1 - share) * truth.sum() + 1e-9)
        return float(wrong[allowed]) if allowed < len(wrong) else 0.0

    def margins(self, depth: float) -> dict[str, np.ndarray]:
        """The "inner" and the "outer" mask, in the box."""
        return {"inner": self.mask & (self.depths > depth), "outer": self.mask | (self.depths <= depth)}

    def mean_widths(self, depth: float) -> dict[str, float]:
        """How far each lies from the outline: twice the mean distance of the voxels between the two."""
        bands = {side: self.distances[margin != self.mask] for side, margin in self.margins(depth).items()}
        return {side: 2 * float(band.mean()) if len(band) else 0.0 for side, band in bands.items()}


def box_around(voxels: np.ndarray, shape: tuple[int, ...], padding: np.ndarray | int) -> Box:
    """Of flat indices, with so many voxels to spare along each axis, as far as the grid reaches."""
    places = np.array(np.unravel_index(voxels, shape))
    starts, stops = (places.min(axis=1) - padding).clip(min=0), places.max(axis=1) + padding + 1
    return tuple(
        slice(int(start), int(min(stop, size))) for start, stop, size in zip(starts, stops, shape, strict=True)
    )


def mask_in_box(voxels: np.ndarray, shape: tuple[int, ...], box: Box) -> np.ndarray:
    mask = np.zeros([side.stop - side.start for side in box], dtype=bool)
    mask[tuple(axis - side.start for axis, side in zip(np.unravel_index(voxels, shape), box, strict=True))] = True
    return mask

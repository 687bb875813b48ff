"""What a scan's first channel says of its field of view, and of how each structure looks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from monai.data import MetaTensor
from nibabel.affines import apply_affine, voxel_sizes

from monai_uq.io.input_grid import affine_of
from monai_uq.prediction.maps import volumes_of
from monai_uq.prediction.voxel_sets import find_among

# Medians over so many voxels are exact enough, and cost a whole-body CT no more than a crop.
_NUM_SAMPLES = 4000
_STEP_MM = 2
_AIR_HU = -1024


@dataclass(frozen=True)
class Look:
    """How bright a structure is. Intensities are counted from black, which in a CT is air.

    Attributes:
        inside, around: the median in it, and just outside it.
        mixture: the spread of the intensities in it, over their median. It rises with every other tissue that it holds.
        scan: the 90th percentile of the whole scan.
        edge: the mean change of the intensity across its outline, over that across as long a step within it.
        bordered: the share of its outline beyond which another structure lies.
    """

    inside: float
    around: float
    mixture: float
    scan: float
    edge: float
    bordered: float


class Intensities:
    """An image (C, *spatial), read at the voxels of a label with this ``shape`` (X, Y, Z) and ``affine``."""

    def __init__(self, image: MetaTensor, shape: tuple[int, ...], affine: np.ndarray) -> None:
        self._values = volumes_of(image)[0]
        self._shape, self._spacing = shape, voxel_sizes(affine)
        self._to_image = np.linalg.solve(affine_of(image), affine)

    def field_of_view(self) -> list[list[int]]:
        """Return along each axis the first and the last index of the label that are no padding of the image."""
        if self._values.shape != self._shape or not np.allclose(self._to_image, np.eye(4), atol=1e-3):
            return [[0, size - 1] for size in self._shape]
        stacks = [np.moveaxis(self._values, axis, 0)[:, ::3, ::3] for axis in range(3)]
        return [[_count_padding(slices), len(slices) - 1 - _count_padding(slices[::-1])] for slices in stacks]

    def look_of(self, voxels: np.ndarray, is_marked: np.ndarray) -> Look | None:
        """Return how the structure at these flat indices looks, or None if the image shows nothing there.

        ``is_marked`` says of each flat index whether any structure holds it.
        """
        chosen = np.random.default_rng(0).choice(len(voxels), min(len(voxels), _NUM_SAMPLES), replace=False)
        places = np.array(np.unravel_index(voxels[np.sort(chosen)], self._shape)).T
        # No step is taken across thick slices, between which everything changes.
        axes = [axis for axis in range(3) if self._spacing[axis] <= 2 * self._spacing.min() and self._shape[axis] > 1]
        steps = np.diag(np.round(_STEP_MM / self._spacing).clip(1, 4).astype(int))[axes]
        beside = (places + np.vstack([steps, -steps])[:, None]).clip(0, np.subtract(self._shape, 1))
        flat_beside = np.ravel_multi_index(tuple(beside.reshape(-1, 3).T), self._shape)
        is_inside = find_among(voxels, flat_beside)[0]
        own, others = self._at(places), self._at(beside)
        changes, others = np.abs(others - own).ravel(), others.ravel()
        within, across = (changes[where & np.isfinite(changes)] for where in (is_inside, ~is_inside))
        black, bright = self._black_and_bright
        if not (len(within) and len(across) and bright > black):
            return None
        faintest = (bright - black) / 100
        inside, around = (max(float(np.nanmedian(part)) - black, faintest) for part in (own, others[~is_inside]))
        edge = (across.mean() + faintest / 10) / (within.mean() + faintest / 10)
        mixture = max(float(np.ptp(np.nanpercentile(own, [15, 85]))), faintest) / inside
        return Look(
            inside, around, mixture, bright - black, float(edge), float(is_marked[flat_beside[~is_inside]].mean())
        )

    def _at(self, places: np.ndarray) -> np.ndarray:
        """Return the intensities at the label's indices (..., 3), and NaN where the image was cropped away."""
        indices = np.round(apply_affine(self._to_image, places)).astype(int)
        nearest = indices.clip(0, np.subtract(self._values.shape, 1))
        values = self._values[tuple(np.moveaxis(nearest, -1, 0))].astype(np.float32)
        return np.where((indices == nearest).all(axis=-1), values, np.nan)

    @cached_property
    def _black_and_bright(self) -> tuple[float, float]:
        step = math.ceil((self._values.size / (10 * _NUM_SAMPLES)) ** (1 / 3))
        sample = self._values[::step, ::step, ::step].astype(np.float32)
        sample = sample[np.isfinite(sample)]
        # The commonest value is often a blank background, of which scans hold more or less.
        sample = sample[sample > sample.min()] if len(sample) else sample
        if not len(sample):
            return 0.0, 0.0
        low, high = np.percentile(sample, [1, 90]).tolist()
        if low > -0.05 * abs(high):
            return 0.0, high
        return (_AIR_HU if low < -50 else low), high


def _count_padding(slices: np.ndarray) -> int:
    """Count the blank slices at the start of a stack, if the image then begins at once, as no rounded head does."""
    blank = slices[0].flat[0]
    count = next((index for index, own in enumerate(slices) if (own != blank).any()), 0)
    first, widest = slices[count], max(np.count_nonzero(own != blank) for own in slices[count :: 1 + len(slices) // 8])
    # A drawn phantom has flat faces too, but few values.
    is_abrupt = count and np.count_nonzero(first != blank) >= 0.6 * widest and len(np.unique(first)) > 16
    return count if is_abrupt else 0

"""Plausible outlines: whole labels that keep each voxel's probability, and differ from each other smoothly.

A voxel is marked where a smooth Gaussian field lies below the normal quantile of its probability. The mean probability
holds the aleatoric and the epistemic variance alike, so the outlines do too.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from typing_extensions import Self

from monai_uq.base.regions import Box
from monai_uq.prediction.doubt import bounding_box
from monai_uq.uncertainty.fields import SmoothField

# A voxel that is less likely than this is in no outline. Otherwise a structure's box would be the whole scan.
NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class BoxedProbability:
    """One structure's probability, within bounds beyond which it is 0."""

    box: Box
    probability: np.ndarray

    @classmethod
    def of(cls, probability: np.ndarray) -> Self:
        box = bounding_box(probability > NEGLIGIBLE)
        return cls(box, probability[box] * (probability[box] > NEGLIGIBLE))

    def radius(self, spacing: np.ndarray) -> float:
        """Return about the radius of a ball of its size, in the unit of the spacing."""
        steps = [step for step, size in zip(spacing, self.probability.shape, strict=False) if size > 1] or [spacing[0]]
        return 0.6 * max(float(self.probability.sum()), 1) ** (1 / len(steps)) * math.prod(steps) ** (1 / len(steps))


def draw_masks(
    structures: Mapping[int, BoxedProbability],
    shape: tuple[int, ...],
    spacing: np.ndarray,
    length: float | None,
    are_exclusive: bool,
    rng: np.random.Generator,
) -> Iterator[dict[int, np.ndarray]]:
    """Yield, without end, a mask in each structure's box.

    Args:
        length: of the fields, in the unit of the spacing. None takes each structure's radius.
        are_exclusive: each structure then draws among the voxels that those before it have left.
    """
    present = {value: structure for value, structure in structures.items() if structure.probability.size}
    if not are_exclusive:
        return _overlapping_masks(present, spacing, length, rng)
    return _exclusive_masks(present, shape, spacing, length, rng)


def _exclusive_masks(
    structures: Mapping[int, BoxedProbability],
    shape: tuple[int, ...],
    spacing: np.ndarray,
    length: float | None,
    rng: np.random.Generator,
) -> Iterator[dict[int, np.ndarray]]:
    thresholds, fields, left = {}, {}, np.ones(shape, dtype=np.float32)
    for value, structure in structures.items():
        # Given that no earlier structure has the voxel. This keeps the probability of each.
        thresholds[value] = ndtri((structure.probability / left[structure.box].clip(min=1e-6)).clip(0, 1))
        left[structure.box] -= structure.probability
        field = SmoothField(structure.probability.shape, spacing.tolist(), length or structure.radius(spacing))
        fields[value] = field.stratified_draws(_sway(thresholds[value]), rng)
    del left
    while True:
        masks, taken = {}, np.zeros(shape, dtype=bool)
        for value, structure in structures.items():
            masks[value] = (next(fields[value]) < thresholds[value]) & ~taken[structure.box]
            taken[structure.box] |= masks[value]
        yield masks


def _overlapping_masks(
    structures: Mapping[int, BoxedProbability], spacing: np.ndarray, length: float | None, rng: np.random.Generator
) -> Iterator[dict[int, np.ndarray]]:
    """All share one field, so that a core stays within its whole."""
    while not structures:
        yield {}
    boxes = np.array([[(side.start, side.stop) for side in structure.box] for structure in structures.values()])
    corner, far_corner = boxes[..., 0].min(axis=0), boxes[..., 1].max(axis=0)
    length = length or float(np.median([structure.radius(spacing) for structure in structures.values()]))
    field = SmoothField((far_corner - corner).tolist(), spacing.tolist(), length)
    places = [tuple(slice(*bounds) for bounds in box - corner[:, None]) for box in boxes]
    thresholds = {value: ndtri(structure.probability.clip(0, 1)) for value, structure in structures.items()}
    sway = np.zeros(far_corner - corner, dtype=np.float32)
    for threshold, place in zip(thresholds.values(), places, strict=True):
        sway[place] += _sway(threshold)
    for drawn in field.stratified_draws(sway, rng):
        yield {value: drawn[place] < thresholds[value] for value, place in zip(structures, places, strict=True)}


def _sway(thresholds: np.ndarray) -> np.ndarray:
    """Return how much the field at each voxel changes the size. Stratified by that, outlines span all sizes."""
    return np.exp(-(thresholds**2) / 2)

"""Correcting an outline by clicks, which condition a Gaussian field that is positive inside the structure.

The field's mean is the probit of the model's probability, and grows with the distance from the outline. A click says
on which side of zero the field lies at one voxel. Nearby voxels follow, and most of all where the model is unsure.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.special import log_ndtr, ndtr, ndtri
from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Box
from monai_uq.uncertainty.cells import Cells

# The kernel is a sum of Gaussians with these lengths, in the unit of _unit_length. Each has the variance 1.
_LENGTHS = (1.4, 5.5, 14.0)
# The share of the covariance that does not depend on whether two places of the outline face the same way.
_UNDIRECTED_SHARE = 0.6
# How much the mean grows with each unit of distance from the outline.
_SLOPE = 0.55
# No probability counts as surer than this probit, so that a model's confident errors can be corrected too.
_MAX_PROBIT = 3.2
# A hard mask does not tell where it is sure, and has this probit everywhere.
_HARD_PROBIT = 1.5
# A reader clicks well inside an error. So the field must pass zero there, by this share of the way that it has come.
_OVERSHOOT = 0.35
# Beyond this distance outside, the mean falls no further, so that a click there begins a piece of its own.
_FAR = 4
# In the finest sides of a voxel. They bound a click's reach, and so its time.
_MAX_UNIT, _MAX_LENGTH = 3, 18
_MAX_CELLS = 150_000
_MAX_REPAIRS = 20


def correct_outline(
    probability: ArrayLike,
    clicks: Iterable[tuple[Sequence[int], bool]],
    spacing: Sequence[float] | np.ndarray | None = None,
    *,
    blocked: ArrayLike | None = None,
) -> np.ndarray:
    """Correct the outline of one structure, so that it obeys every click.

    Args:
        probability: the structure's probabilities or its binary mask, (*spatial) in 2D or 3D.
        clicks: pairs of a voxel's index and whether it is inside. Of two on one voxel, the later counts.
        spacing: the voxel size along each axis.
        blocked: a label map of the neighbouring structures, into which the outline grows only where it is clicked.

    Returns:
        The corrected boolean mask (*spatial).

    Example:
        >>> probability = torch.zeros(32, 32)
        >>> probability[8:16, 8:24], probability[16:20, 8:24] = 0.95, 0.4
        >>> mask = correct_outline(probability, [((18, 16), True)], spacing=(0.7, 0.7))
        >>> assert mask[16:20].sum() > 30
    """
    probability = np.asarray(probability)
    steps = _checked_spacing(spacing, probability.shape)
    voxels, is_inside = _checked_clicks(clicks, probability.shape)
    neighbours = None if blocked is None else np.asarray(blocked)
    if neighbours is not None and neighbours.shape != probability.shape:
        raise InputError(f"blocked has the shape {neighbours.shape}, but the probability has {probability.shape}.")
    mask = probability.copy(order="K") if probability.dtype == bool else probability > 0.5
    if not len(voxels):
        return mask

    box, unit = _box_and_unit(mask, voxels, steps)
    near = _checked_probability(probability[box], mask[box])
    within = voxels - [side.start for side in box]
    field = _Field.around(mask[box], steps / unit)
    surest = _HARD_PROBIT if near.dtype == bool else _MAX_PROBIT
    probits = ndtri(near[tuple(within.T)].astype(float)).clip(-surest, surest)
    weights = _condition(probits + _SLOPE * field.depth_at(within), field.covariance(within), is_inside)
    flips = field.flips(field.shift(within, weights), within, near, mask[box])

    if neighbours is not None:
        # A whole label map holds the structure itself too.
        beneath = np.sort(neighbours[box][mask[box]])
        claimed = [*neighbours[tuple(voxels[is_inside].T)], *beneath[len(beneath) // 2 :][:1]]
        flips = tuple(axis[mask[box][flips] | np.isin(neighbours[box][flips], [0, *claimed])] for axis in flips)
    mask[box][flips] ^= True
    mask[tuple(voxels.T)] = is_inside
    return mask


def reach_of_click(spacing: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return how many voxels along each axis a click can reach. A crop with that much room gives the same result."""
    steps = np.asarray(spacing, dtype=float)
    return np.ceil(3 * _MAX_LENGTH * steps.min() / steps).astype(int)


def _checked_spacing(spacing: Sequence[float] | np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) not in (2, 3):
        raise InputError(f"The probability has the shape {shape}. Give one structure's, with 2 or 3 spatial axes.")
    steps = np.ones(len(shape)) if spacing is None else np.array(spacing, dtype=float)
    if steps.shape != (len(shape),) or not (np.isfinite(steps) & (steps > 0)).all():
        raise InputError(f"The spacing is {spacing}, but must be one positive number for each axis of {shape}.")
    # The thickness of a single slice is no length within it.
    steps[np.array(shape) == 1] = steps.max()
    return steps


def _checked_probability(probability: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the probabilities, or their boolean mask if they are all 0 or 1."""
    if np.array_equal(probability, mask):
        return mask
    if not (probability.min() >= 0 and probability.max() <= 1):
        raise InputError(
            "The probability must lie between 0 and 1. Apply the sigmoid or softmax to logits, and give one "
            "structure of a label map as label == value."
        )
    return probability


def _checked_clicks(
    clicks: Iterable[tuple[Sequence[int], bool]], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the clicked voxels (N, axes) in order, each once, and whether each is inside (N,)."""
    said: dict[tuple[int, ...], bool] = {}
    for click in clicks:
        if not (isinstance(click, Sequence) and len(click) == 2 and np.ndim(click[1]) == 0 and click[1] in (0, 1)):
            raise InputError(f"{click!r} is no click. Give a list such as [((10, 12, 5), True), ((3, 8, 5), False)].")
        index, is_inside = click
        place = np.asarray(index)
        if place.shape != (len(shape),) or not ((place >= 0) & (place < shape) & (place % 1 == 0)).all():
            raise InputError(f"The click at {place.tolist()} is not the index of a voxel in the shape {shape}.")
        voxel = tuple(place.astype(int).tolist())
        said.pop(voxel, None)
        said[voxel] = bool(is_inside)
    return np.array(list(said), dtype=int), np.array(list(said.values()), dtype=bool)


def _box_and_unit(mask: np.ndarray, voxels: np.ndarray, steps: np.ndarray) -> tuple[Box, float]:
    """Return the part of the grid in which the clicks may move the outline, and the kernel's unit of length there."""
    reach = reach_of_click(steps)
    first, last = (voxels.min(axis=0) - reach).clip(min=0), np.minimum(voxels.max(axis=0) + reach, mask.shape)
    near = mask[tuple(map(slice, first, last))]
    unit = _unit_length(int(np.count_nonzero(near)), steps[np.array(mask.shape) > 1])
    box = []
    for axis, room in enumerate(np.ceil(3 * _LENGTHS[1] * unit / steps).astype(int)):
        held = np.flatnonzero(near.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
        places = np.concatenate([held + first[axis], voxels[:, axis]])
        box.append(slice(max(places.min() - room, first[axis]), min(places.max() + room + 1, last[axis])))
    return tuple(box), unit


def _unit_length(num_voxels: int, steps: np.ndarray) -> float:
    """Return one voxel for a structure with a radius of seven voxels. A larger one has longer errors, and gets more."""
    if not len(steps):
        return 1.0
    radius_in_voxels = 0.6 * (num_voxels * steps.prod()) ** (1 / len(steps)) / steps.min()
    return float(steps.min() * min(math.sqrt(max(radius_in_voxels, 3) / 7), _MAX_UNIT))


def _condition(mean: np.ndarray, covariance: np.ndarray, is_inside: np.ndarray) -> np.ndarray:
    """Return the weights (N,) of the clicks' kernels that make up the shift of the field's mean.

    Each click in turn cuts off one side of the Gaussian, which is then replaced by the one with the same moments.

    Args:
        mean, covariance: of the field at the clicks, (N,) and (N, N).
    """
    sides = np.where(is_inside, 1.0, -1.0)
    weights = np.zeros(len(mean))
    # The covariance after the clicks so far is covariance @ remaining.
    remaining = np.eye(len(mean))
    pending = np.arange(len(mean))
    for _ in range(_MAX_REPAIRS):
        for click in pending:
            row = covariance[click] @ remaining
            deviation = math.sqrt(max(row[click], 1e-9))
            lead = sides[click] * (mean[click] + covariance[click] @ weights)
            z = (lead + _OVERSHOOT * min(lead, 0)) / deviation
            hazard = math.exp(-(z**2) / 2 - log_ndtr(z)) / math.sqrt(2 * math.pi)
            weights += remaining[:, click] * sides[click] * hazard / deviation
            remaining -= np.outer(remaining[:, click], row) * min(hazard * (hazard + z), 0.99) / deviation**2
        # A later click may have undone an earlier one.
        pending = np.flatnonzero(sides * (mean + covariance @ weights) <= 0)
        if not len(pending):
            break
    return weights


@dataclass(frozen=True)
class _Field:
    """The geometry of an outline, on cells that are single voxels unless the box is large.

    Attributes:
        steps: the size of a voxel along each axis, in the kernel's unit.
        outside, inside: the distance (*cells) to the structure, and to its surroundings, in that unit.
        facing: vectors (axes + 1, *cells) of length 1, whose products tell how alike two places of the outline face.
    """

    cells: Cells
    steps: np.ndarray
    outside: np.ndarray
    inside: np.ndarray
    facing: np.ndarray

    @classmethod
    def around(cls, mask: np.ndarray, steps: np.ndarray) -> Self:
        cells = Cells.at_most(_MAX_CELLS, mask.shape, steps)
        sizes = cells.strides * steps
        outside = _distance_to(cells.pooled(mask, np.logical_or), sizes).clip(max=_FAR)
        inside = _distance_to(~cells.pooled(mask, np.logical_and), sizes)
        smooth = ndimage.gaussian_filter(inside - outside, 1.5 * sizes.min() / sizes)
        slopes = [np.gradient(smooth, sizes[axis], axis=axis) for axis, size in enumerate(smooth.shape) if size > 1]
        # On a ridge of the distance the slopes vanish, and the place faces no way.
        normals = [slope / np.sqrt(sum(part**2 for part in slopes) + 1e-6) for slope in slopes]
        facing = np.stack(
            [np.full(smooth.shape, math.sqrt(_UNDIRECTED_SHARE), dtype=np.float32)]
            + [math.sqrt(1 - _UNDIRECTED_SHARE) * normal for normal in normals]
        )
        return cls(cells, steps, outside, inside, facing / np.linalg.norm(facing, axis=0))

    @property
    def lengths(self) -> np.ndarray:
        """The lengths of the kernel's Gaussians, in its unit."""
        return np.minimum(_LENGTHS, _MAX_LENGTH * self.steps.min())

    def depth_at(self, voxels: np.ndarray) -> np.ndarray:
        """Return the signed distance (N,) of voxels (N, axes) from the outline, which is positive inside."""
        return self.cells.at(self.inside - self.outside, voxels)

    def covariance(self, voxels: np.ndarray) -> np.ndarray:
        """Return the field's covariance (N, N) between voxels (N, axes)."""
        squares = (((voxels[:, None] - voxels) * self.steps) ** 2).sum(axis=2)
        facing = self._facing_at(voxels)
        return facing.T @ facing * sum(np.exp(-squares / (2 * length**2)) for length in self.lengths)

    def shift(self, voxels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted sum (*cells) of the kernels around voxels (N, axes)."""
        # A Gaussian is a product over the axes, so the sum over clicks and lengths is one product of matrices.
        along_axes = []
        for centres, places, step in zip(self.cells.centres, voxels.T, self.steps, strict=True):
            squares = ((centres - places[:, None]) * step) ** 2
            along_axes.append(np.concatenate([np.exp(-squares / (2 * length**2)) for length in self.lengths]))
        first, *others = along_axes
        across = others[0] if len(others) == 1 else (others[0][:, :, None] * others[1][:, None]).reshape(len(first), -1)
        amounts = np.tile(self._facing_at(voxels) * weights, len(_LENGTHS))
        sums = (amounts[:, None] * first.T) @ across
        return (self.facing * sums.reshape(self.facing.shape)).sum(axis=0)

    def flips(
        self, shift: np.ndarray, clicked: np.ndarray, probability: np.ndarray, mask: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return the indices along each axis of the voxels at which the shifted mean has changed its sign.

        Args:
            shift: of the mean (*cells), by the voxels (N, axes) that were ``clicked``.
            probability, mask: (*spatial). A boolean probability is a hard mask.
        """
        # A voxel flips where the push exceeds its probit, which for a hard mask is the same everywhere.
        least, surest = (_HARD_PROBIT, _HARD_PROBIT) if probability.dtype == bool else (0, _MAX_PROBIT)
        # A separate piece that no click has touched stays as it is.
        may_be_inside = (self.outside == 0) | (shift - _SLOPE * self.outside > least)
        pieces, _ = ndimage.label(may_be_inside, np.ones((3,) * mask.ndim))
        shift = shift * np.isin(pieces, [0, *pieces[tuple((clicked // self.cells.strides).T)]])
        flipped = [np.zeros((0, mask.ndim), dtype=int)]
        for was_inside, push in ((False, shift - _SLOPE * self.outside), (True, -shift - _SLOPE * self.inside)):
            for box, fine in self.cells.where_above(push, least):
                is_pushed = (fine > least) & (mask[box] == was_inside)
                pushes, certainty = fine[is_pushed], np.abs(probability[box][is_pushed] - 0.5) + 0.5
                is_pushed[is_pushed] = (pushes > surest) | (ndtr(pushes) > certainty)
                flipped.append(np.argwhere(is_pushed) + [side.start for side in box])
        return tuple(np.concatenate(flipped).T)

    def _facing_at(self, voxels: np.ndarray) -> np.ndarray:
        return np.stack([self.cells.at(part, voxels) for part in self.facing])


def _distance_to(target: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the distance from each cell to the edge of the target. It is 0 within it, and if there is none."""
    if not target.any():
        return np.zeros(target.shape, dtype=np.float32)
    return (ndimage.distance_transform_edt(~target, sizes) - sizes.min() / 2).clip(min=0).astype(np.float32)

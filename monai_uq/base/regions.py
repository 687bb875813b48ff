"""A region of a scan, be it a structure, a union of structures or a lesion, and a model's doubt about it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from monai_uq.base.choices import Score
from monai_uq.base.voxel_runs import VoxelRuns

# The bounds of a part of a grid, along each axis.
Box = tuple[slice, ...]
# For each label value, the flat indices of its voxels in rising order.
Voxels = dict[int, np.ndarray]


@dataclass(frozen=True)
class Doubt:
    """What a model's samples say of one region. A figure that the model cannot give is NaN.

    Attributes:
        spread: the doubt about its size, in the unit of that size. A calibration scales it into an interval.
        soft_dice: the Dice that the model itself expects.
        agreement: the Dice between two samples. Two that both mark nothing agree fully.
        scores: the raw scores of which a confidence can be made, by name.
        mean_probability, peak_probability: over a lesion's voxels.
        probability_around: the mean over the voxels just outside a lesion.
        soft_size: its summed probability, in the unit of its size.
    """

    spread: float = math.nan
    soft_dice: float = math.nan
    agreement: float = math.nan
    scores: Mapping[Score, float] = field(default_factory=dict)
    mean_probability: float = math.nan
    soft_size: float = math.nan
    peak_probability: float = math.nan
    probability_around: float = math.nan


@dataclass(frozen=True)
class Place:
    """Where a lesion lies in the maps that are written.

    Attributes:
        number: its value in the map of lesions, from 1. No other piece of the case has it.
        index: its own voxel (i, j, k) that is nearest to its centre.
        ras_mm: that voxel in the world, or None if the scan's file does not say where it lies.
    """

    number: int
    index: Sequence[int]
    ras_mm: Sequence[float] | None


@dataclass(frozen=True, eq=False)
class Region:
    """Structure, union of structures or lesion that is measured.

    Attributes:
        kind: a "candidate" is a piece that the model finds plausible, but that lies below the threshold.
        name: such as "liver". A lesion has that of its structure.
        values: its label value, or those of a union's parts.
        voxels: its flat indices (N,) on the grid of the prediction's maps, in rising order.
        size: in ml, in mm² for a 2D image, or in pixels where the file gives no voxel size.
        doubt: None if the model gives only one hard mask.
        place: of a lesion or a candidate.
    """

    kind: Literal["structure", "union", "lesion", "candidate"]
    name: str
    values: tuple[int, ...]
    voxels: np.ndarray = field(repr=False)
    size: float = 0.0
    doubt: Doubt | None = field(default=None, repr=False)
    place: Place | None = field(default=None, repr=False)

    @property
    def id(self) -> str:
        """Its label in tables and calibrations: "1" for a structure, "1+2" for a union, and "1.3" for a lesion."""
        return "+".join(map(str, self.values)) + (f".{self.place.number}" if self.place else "")

    @property
    def value(self) -> int:
        """The label value of a structure or a lesion."""
        return self.values[0]

    @property
    def printable_name(self) -> str:
        """Its name on one line, so that it cannot break out of a field of a file's header."""
        return " ".join("".join(letter if letter.isprintable() else " " for letter in self.name).split())

    @property
    def is_found(self) -> bool:
        return self.size > 0 and self.kind != "candidate"

    @property
    def soft_size(self) -> float:
        """Its summed probability, which a region that is not found may have too. Without one, that is its size."""
        return self.doubt.soft_size if self.doubt and not math.isnan(self.doubt.soft_size) else self.size


@dataclass(frozen=True)
class Mask:
    """The voxels of one label ``value`` as an array: those that are ``inside`` a ``box`` of the grid."""

    value: int
    box: Box
    inside: np.ndarray

    @classmethod
    def of_voxels(cls, value: int, voxels: np.ndarray, shape: Sequence[int], box: Box | None = None) -> Self:
        """Return the mask of rising flat indices into a grid of that ``shape``, by default within their own bounds."""
        box = box or box_of(voxels, shape)
        corner, size = np.transpose([(side.start, side.stop - side.start) for side in box])
        inside = VoxelRuns.of(voxels, shape).in_box(corner, size) if len(voxels) else np.zeros(size, dtype=bool)
        return cls(value, box, inside)

    @property
    def corner(self) -> np.ndarray:
        return np.array([side.start for side in self.box])

    def voxels(self, shape: Sequence[int]) -> np.ndarray:
        """Return its flat indices into the whole grid."""
        return np.ravel_multi_index(tuple((np.argwhere(self.inside) + self.corner).T), shape)

    def holds(self, indices: np.ndarray) -> np.ndarray:
        """Return whether it holds each of the voxels at these indices (N, 3)."""
        within = indices - self.corner
        is_held = ((within >= 0) & (within < self.inside.shape)).all(axis=1)
        is_held[is_held] = self.inside[tuple(within[is_held].T)]
        return is_held


def box_of(voxels: np.ndarray, shape: Sequence[int], padding: np.ndarray | int = 0) -> Box:
    """Return the bounds of flat indices, with so many voxels to spare as the grid allows. They may hold nothing."""
    if not len(voxels):
        return tuple(slice(0, 0) for _ in shape)
    runs = VoxelRuns.of(voxels, shape)
    return box_around([runs.firsts.min(axis=1), runs.lasts.max(axis=1)], padding, shape)


def box_around(voxels: ArrayLike, padding: ArrayLike, shape: Sequence[int]) -> Box:
    """Return the bounds of voxels (N, axes), with as much ``padding`` along each axis as the grid allows."""
    starts, stops = np.min(voxels, axis=0) - padding, np.max(voxels, axis=0) + np.add(padding, 1)
    return tuple(map(slice, starts.clip(min=0).tolist(), np.minimum(stops, shape).tolist()))


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Return the flat indices that any of several sets holds, in rising order."""
    voxels = np.concatenate([np.zeros(0, dtype=np.int64), *parts])
    if (voxels[1:] > voxels[:-1]).all():
        return voxels
    # Many times as fast as np.unique, which hashes them. This kind of sort merges parts that are in order already.
    voxels.sort(kind="stable")
    return voxels[np.append(True, voxels[1:] > voxels[:-1])]

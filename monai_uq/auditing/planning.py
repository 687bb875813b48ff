"""Choosing a second opinion's grid, network and schedule from a few scans of its cohort."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from monai.data import MetaTensor
from typing_extensions import Self

from monai_uq.base.regions import Mask, Voxels
from monai_uq.io.input_grid import input_grid
from monai_uq.models.opinion.plan import OpinionPlan
from monai_uq.models.opinion.working_grid import WorkingGrid, thick_axis

# A structure keeps its shape while its volume over its surface is this many voxels.
_VOXELS_DEEP = 3
# The most voxels of a slice and of a volume on the working grid. With many structures, a volume has fewer.
_MAX_PIXELS, _MAX_VOXELS, _FEW_STRUCTURES = 1024**2, 8 * 10**6, 8
# No other scan than a CT has air far below zero.
_AIR_BELOW = -500
# Of a 2D and of a 3D network.
STEPS = {2: 1500, 3: 800}


@dataclass(frozen=True)
class Glance:
    """What the plan needs of one scan. All triples are along (slices, rows, columns), in mm or pixels.

    Attributes:
        is_stack: whether it has thick slices, or only one.
        depths: by label value, a structure's volume over its surface; in a stack, that within the slices.
    """

    spacing: np.ndarray
    shape: np.ndarray
    is_stack: bool
    in_hounsfield: list[bool]
    depths: dict[int, float]

    @classmethod
    def of(cls, image: MetaTensor, masks: Voxels) -> Self:
        grid = input_grid(image)
        axes, is_stack = list(WorkingGrid.of(grid).axes), thick_axis(grid) is not None
        spacing, depths = grid.spacing_or_pixels, {}
        for value, voxels in masks.items():
            if len(voxels):
                inside = np.pad(Mask.of_voxels(value, voxels, grid.shape).inside, 1)
                faces = [np.count_nonzero(np.diff(inside, axis=axis)) / spacing[axis] for axis in axes[is_stack:]]
                depths[value] = len(voxels) / sum(faces)
        in_hounsfield = [_is_ct(channel.numpy()) for channel in image.as_tensor()]
        return cls(spacing[axes], np.array(grid.shape)[axes], is_stack, in_hounsfield, depths)


@dataclass(frozen=True)
class Schedule:
    """The training of one network: so many ``steps`` on batches of patches (slices, rows, columns).

    Attributes:
        fits_atlas: whether the network is first told where each structure usually lies.
    """

    steps: int
    batch_size: int
    patch_size: list[int]
    fits_atlas: bool


def make_plan(glances: Sequence[Glance], num_structures: int) -> tuple[OpinionPlan, Schedule]:
    """Return the coarsest grid that keeps the thinner structures and fits in memory, and how to train on it."""
    dims = 2 if np.mean([glance.is_stack for glance in glances]) >= 0.5 else 3
    native = np.median([glance.spacing for glance in glances], axis=0)[-dims:]
    extent = np.median([glance.spacing * glance.shape for glance in glances], axis=0)[-dims:]
    depths = [depth for glance in glances for depth in glance.depths.values()]
    spacing = native.clip(min=np.quantile(depths or [0], 0.25) / _VOXELS_DEEP)
    crowding = max(num_structures / _FEW_STRUCTURES, 1)
    while math.prod(extent / spacing) > (_MAX_PIXELS if dims == 2 else _MAX_VOXELS / crowding**0.75):
        spacing = spacing.clip(min=1.05 * spacing.min())
    channels = [glance.in_hounsfield for glance in glances]
    has_slices = np.median([glance.shape[0] for glance in glances]) > 1
    plan = OpinionPlan(
        spacing.round(4).tolist(),
        max(channels, key=channels.count),
        num_neighbours=int(dims == 2 and has_slices),
        features=[16, 32, 48, 64] if crowding < 2 else [32, 48, 64, 96],
    )
    sides = (np.ceil(extent / spacing / 8) * 8).clip(16, 80 if dims == 2 else 40).astype(int).tolist()
    batch_size, patch_size = (8, [1, *sides]) if dims == 2 else (2, sides)
    return plan, Schedule(round(STEPS[dims] * crowding**0.25), batch_size, patch_size, crowding > 1)


def _is_ct(channel: np.ndarray) -> bool:
    """Return whether the values are Hounsfield units. Scanners pad their field with values below that of air."""
    some = channel.ravel()[:: max(channel.size // 100_000, 1)]
    return bool(np.mean((some < _AIR_BELOW) & (some > -1100)) > 0.02 and np.mean(np.abs(some) < 150) > 0.05)

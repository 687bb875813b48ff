"""The training patches of a second opinion, cut from scans in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from monai_uq.models.opinion.network import as_blocks
from monai_uq.models.opinion.plan import OpinionPlan, places_along
from monai_uq.prediction.voxel_sets import group_by_value

_SHARE_ON_STRUCTURES = 0.7
_CENTRES_A_CLASS = 200
# The largest turn within the slices in radians, and the largest change of size.
_TURN, _ZOOM = 0.3, 0.2
# The loss takes some of a batch's voxels where so many classes would make it cost more than the network.
_MAX_LOGITS = 2**20


@dataclass(frozen=True)
class Example:
    """One scan on the working grid: its ``slices`` (N, C, rows, columns), and its ``classes`` (N, rows, columns)."""

    slices: torch.Tensor
    classes: torch.Tensor

    @cached_property
    def centres(self) -> dict[int, np.ndarray]:
        """For each class that it holds, the indices (N, 3) of some of its voxels."""
        groups = group_by_value(self.classes.numpy())
        some = {index: voxels[:: math.ceil(len(voxels) / _CENTRES_A_CLASS)] for index, voxels in groups.items()}
        return {index: np.transpose(np.unravel_index(voxels, self.classes.shape)) for index, voxels in some.items()}

    def places_of(self, index: int) -> torch.Tensor:
        """Return where some voxels (N, 3) of a class lie in the field of view. Without that class, N is 0."""
        return places_along(
            torch.tensor(self.centres.get(index, np.zeros((0, 3)))), torch.tensor(self.classes.shape)
        ).float()


class Batch(NamedTuple):
    """The network's ``inputs``, the indices of the ``blocks`` to score, and the ``classes`` (1, 1, voxels) in those.

    Attributes:
        owners: for each of those blocks, the index of its example.
    """

    inputs: torch.Tensor
    blocks: torch.Tensor
    classes: torch.Tensor
    owners: np.ndarray


@dataclass(frozen=True)
class PatchBatches:
    """Endless random batches.

    Most patches lie on a structure, of which the small ones are drawn as often as the large. They are turned and
    zoomed within the slices, and never mirrored, so that the network can tell left from right.

    Attributes:
        patch_size: (slices, rows, columns), with one slice for a 2D network.
        chances: returns the chance of each example, which may change from batch to batch.
    """

    examples: Sequence[Example]
    plan: OpinionPlan
    num_classes: int
    patch_size: Sequence[int]
    batch_size: int
    chances: Callable[[], np.ndarray]
    rng: np.random.Generator

    def __iter__(self) -> Iterator[Batch]:
        while True:
            drawn = self.rng.choice(len(self.examples), self.batch_size, p=self.chances())
            inputs, classes = zip(*(self._patch(self.examples[index]) for index in drawn), strict=True)
            batch = torch.cat(classes) if self.plan.spatial_dims == 2 else torch.stack(classes)
            blocks = self._blocks_to_score(batch.long())
            in_blocks = as_blocks(batch)
            owners = drawn.repeat(len(in_blocks) // self.batch_size)[blocks]
            yield Batch(torch.cat(inputs), blocks, in_blocks[blocks].long().view(1, 1, -1), owners)

    def _blocks_to_score(self, classes: torch.Tensor) -> torch.Tensor:
        """Return all blocks of a batch (B, *spatial) or, with many classes, some that favour the small structures."""
        dims = self.plan.spatial_dims
        of_blocks = classes[(slice(None), *[slice(None, None, 2)] * dims)]
        count = _MAX_LOGITS // (self.num_classes * 2**dims)
        if count >= of_blocks.numel():
            return torch.arange(of_blocks.numel())
        rarity = np.bincount(of_blocks.ravel()).clip(min=1)[of_blocks.numpy()] ** -0.75
        # Both sides of an outline are favoured alike, or the network would learn to draw it too wide.
        chances = ndimage.maximum_filter(rarity, (1, *[3] * dims)).ravel()
        return torch.from_numpy(np.argpartition(self.rng.exponential(1 / chances), count)[:count])

    def _patch(self, example: Example) -> tuple[torch.Tensor, torch.Tensor]:
        shape, depth, margin = example.classes.shape, self.patch_size[0], self.plan.num_neighbours
        centre = self._centre(example)
        first = round(centre[0] - (depth - 1) / 2)
        rows, columns = self._turned_plane(centre[1:], shape[1:])
        # grid_sample takes the column first.
        plane = torch.stack([columns, rows], dim=-1)[None]
        slices = _sampled(example.slices, first - margin, depth + 2 * margin, plane, "bilinear")
        classes = _sampled(example.classes[:, None], first, depth, plane, "nearest")[:, 0]
        gains, offsets = (torch.from_numpy(self.rng.normal(0, 0.15, (slices.shape[1], 1, 1))).float() for _ in range(2))
        heights = places_along(torch.arange(first, first + depth), shape[0])[:, None, None]
        places = torch.stack(torch.broadcast_tensors(heights, rows, columns), dim=1)
        return self.plan.network_input(slices * gains.exp() + offsets * (slices != 0), places), classes

    def _centre(self, example: Example) -> np.ndarray:
        """Return the indices of a patch's middle, such that the patch lies within the scan as far as it can."""
        shape, half = np.array(example.classes.shape), (np.array(self.patch_size) - 1) / 2
        if example.centres and self.rng.random() < _SHARE_ON_STRUCTURES:
            voxel = self.rng.choice(example.centres[self.rng.choice(list(example.centres))])
            centre = voxel + self.rng.uniform(-0.6, 0.6, 3) * half
        else:
            centre = self.rng.uniform(-0.5, shape - 0.5)
        inset = np.minimum(0.8 * half, (shape - 1) / 2 - 0.2 * half).clip(min=0)
        return centre.clip(inset, shape - 1 - inset)

    def _turned_plane(self, centre: np.ndarray, shape: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return where each pixel of a patch lies along the scan's rows and columns, from -1 to 1."""
        angle, zoom = self.rng.uniform(-_TURN, _TURN), math.exp(self.rng.uniform(-_ZOOM, _ZOOM))
        down, across = (zoom * (torch.arange(side) - (side - 1) / 2) for side in self.patch_size[1:])
        rows = centre[0] + math.cos(angle) * down[:, None] - math.sin(angle) * across
        columns = centre[1] + math.sin(angle) * down[:, None] + math.cos(angle) * across
        return places_along(rows, shape[0]), places_along(columns, shape[1])


def _sampled(slices: torch.Tensor, first: int, count: int, plane: torch.Tensor, mode: str) -> torch.Tensor:
    """Return so many slices (count, C, ...) at the places of ``plane``, with zeros beyond the scan."""
    held = slices[max(first, 0) : first + count].float()
    values = functional.grid_sample(held.flatten(0, 1)[None], plane, mode, align_corners=False)
    before = max(-first, 0)
    return functional.pad(
        values.view(*held.shape[:2], *plane.shape[1:3]), (*[0] * 6, before, count - before - len(held))
    )

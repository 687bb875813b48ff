"""Masks within boxes of a grid, so that an edit costs what its surroundings hold and not what the scan does."""

from collections.abc import Iterable, Sequence

import numpy as np

from monai_uq.base.regions import Box, Mask

# The indices (i, j, k) on the grid of a case's label.
Voxel = tuple[int, int, int]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def corner_of(box: Box) -> np.ndarray:
    return np.array([side.start for side in box])


def bounds_of(boxes: Iterable[Box]) -> Box:
    """Return the smallest box that holds several. That of none is empty."""
    sides = list(zip(*boxes, strict=True)) or [(slice(0, 0),)] * 3
    return tuple(slice(min(one.start for one in side), max(one.stop for one in side)) for side in sides)


def overlap_of(first: Box, second: Box) -> Box | None:
    sides = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)]
    return tuple(sides) if min(shape_of(tuple(sides))) > 0 else None


def within(box: Box, outer: Box) -> Box:
    """Return where a box lies in an array that covers ``outer``."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def inside_of(masks: Iterable[Mask], box: Box) -> np.ndarray:
    """Return for each voxel of a box whether any of the masks holds it. It has the order in memory of a NIfTI file."""
    inside = np.zeros(shape_of(box), dtype=bool, order="F")
    for mask in masks:
        if shared := overlap_of(mask.box, box):
            inside[within(shared, box)] |= mask.inside[within(shared, mask.box)]
    return inside


def tight_mask(value: int, box: Box, inside: np.ndarray) -> Mask | None:
    """Return the voxels that are ``inside`` a box as a mask within their own bounds, or None if there are none."""
    slices, in_any_slice = np.flatnonzero(inside.any(axis=(0, 1))), np.asarray(inside.any(axis=2))
    if not len(slices):
        return None
    held = [np.flatnonzero(in_any_slice.any(axis=1)), np.flatnonzero(in_any_slice.any(axis=0)), slices]
    part = tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in held)
    placed = tuple(slice(a.start + b.start, a.stop + b.start) for a, b in zip(part, box, strict=True))
    return Mask(value, placed, np.asfortranarray(inside[part]))


def holds(masks: Iterable[Mask], voxel: Sequence[int]) -> bool:
    return bool(inside_of(masks, tuple(slice(index, index + 1) for index in voxel)).any())


def middle_of(mask: Mask) -> list[int]:
    """Return the voxel of the mask that is nearest to the middle of its largest slice."""
    index = int(mask.inside.sum(axis=(0, 1)).argmax())
    pixels = np.argwhere(mask.inside[:, :, index])
    nearest = pixels[np.linalg.norm(pixels - pixels.mean(axis=0), axis=1).argmin()]
    return (mask.corner + np.append(nearest, index)).tolist()

"""A case's label as the reader changes it, with the rules for structures that touch, nest or overlap."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from monai_uq.base.regions import Box, Mask, box_around
from monai_uq.viewer.boxes import Voxel, bounds_of, corner_of, holds, inside_of, overlap_of, tight_mask, within

# A change to a label: for each value that it touches, the voxels that gain or lose it. Made twice, it is undone.
Flips = list[Mask]


@dataclass(frozen=True)
class Label:
    """One version of a case's label. A change makes another, which shares the masks that stay.

    Attributes:
        masks: at most one for each label value.
        shape: (X, Y, Z) of the grid.
        may_overlap: whether a voxel can have several values.
        nested: the label values in each structure that spans several, as an nnU-Net's region does.
    """

    masks: list[Mask]
    shape: tuple[int, ...]
    may_overlap: bool
    nested: Mapping[int, Sequence[int]]

    def values_of(self, structure: int) -> Sequence[int]:
        return self.nested.get(structure, [structure])

    def masks_of(self, structure: int) -> list[Mask]:
        return [mask for mask in self.masks if mask.value in self.values_of(structure)]

    def neighbours_of(self, structure: int) -> list[Mask]:
        """Return the masks whose voxels a structure cannot share. It may grow within a region that encloses it."""
        free = {*self.values_of(structure), *self._enclosing(structure)}
        return [] if self.may_overlap else [mask for mask in self.masks if mask.value not in free]

    def nearest(self, structures: Collection[int], voxel: Voxel, spacing: np.ndarray) -> int | None:
        """Return the smallest of the structures that hold a voxel, else the nearest, or None if all are empty."""
        masks = [mask for mask in self.masks if mask.value in structures]
        reach = spacing.min() / 2
        while masks:
            box, distances = box_around([voxel], (reach / spacing).astype(int), self.shape), {}
            for mask in (mask for mask in masks if overlap_of(mask.box, box)):
                offsets = (np.argwhere(inside_of([mask], box)) + corner_of(box) - voxel) * spacing
                distances[mask.value] = np.linalg.norm(offsets, axis=1).min(initial=np.inf), mask.inside.size
            # One in the box's corner may be further than one just beyond its side.
            if distances and min(distances.values())[0] <= reach:
                return min(distances, key=distances.__getitem__)
            reach *= 2
        return None

    def obeys(self, structure: int, voxel: Voxel, is_inside: bool) -> bool:
        return holds(self.masks_of(structure), voxel) == is_inside

    def flips_to(self, structure: int, box: Box, wanted: np.ndarray) -> Flips:
        """Return the change after which a structure has the ``wanted`` voxels of a box.

        It takes them from whatever has them. What it gives up is background, or part of the region around it.
        """
        changed = tight_mask(structure, box, wanted ^ inside_of(self.masks_of(structure), box))
        if changed is None:
            return []
        added = changed.inside & wanted[within(changed.box, box)]
        removed, flips = changed.inside & ~added, {}
        for mask in (mask for mask in self.masks if overlap_of(mask.box, changed.box)):
            if mask.value in self.values_of(structure):
                flips[mask.value] = removed & inside_of([mask], changed.box)
            elif not self.may_overlap:
                flips[mask.value] = added & inside_of([mask], changed.box)
        gains = {structure: added} | dict.fromkeys(self._enclosing(structure)[:1], removed)
        for value, gained in gains.items():
            flips[value] = flips.get(value, False) | gained
        return _masks(tight_mask(value, changed.box, inside) for value, inside in flips.items())

    def flips_from(self, earlier: "Label") -> Flips:
        """Return the change between two versions."""
        before, after = ({mask.value: mask for mask in label.masks} for label in (earlier, self))
        changed = (value for value in {*before, *after} if before.get(value) is not after.get(value))
        return _masks(_either_but_not_both(before.get(value), after.get(value)) for value in changed)

    def flipped(self, flips: Iterable[Mask]) -> Self:
        masks: dict[int, Mask | None] = {mask.value: mask for mask in self.masks}
        for flip in flips:
            masks[flip.value] = _either_but_not_both(masks.get(flip.value), flip)
        return replace(self, masks=_masks(masks.values()))

    def cut_to(self, box: Box) -> Self:
        """Return the part of the label that lies in a box, on the same grid."""
        parts = ((mask, shared) for mask in self.masks if (shared := overlap_of(mask.box, box)))
        return replace(
            self, masks=[Mask(mask.value, part, mask.inside[within(part, mask.box)]) for mask, part in parts]
        )

    def _enclosing(self, structure: int) -> list[int]:
        """Return the regions that hold all of a structure, the innermost first."""
        outer = [region for region, values in self.nested.items() if set(values) > set(self.values_of(structure))]
        return sorted(outer, key=lambda region: len(self.nested[region]))


def _masks(masks: Iterable[Mask | None]) -> list[Mask]:
    return sorted(filter(None, masks), key=lambda mask: mask.value)


def _either_but_not_both(first: Mask | None, second: Mask | None) -> Mask | None:
    if first is None or second is None:
        return first or second
    box = bounds_of([first.box, second.box])
    inside = inside_of([first], box)
    inside[within(second.box, box)] ^= second.inside
    return tight_mask(first.value, box, inside)

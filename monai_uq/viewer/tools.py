"""The editor's plain tools. Each returns the change that it makes to a label."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.ndimage import label as number_pieces
from skimage.draw import line

from monai_uq.base.regions import Mask, box_around
from monai_uq.viewer.boxes import Voxel, bounds_of, corner_of, holds, inside_of, shape_of
from monai_uq.viewer.label import Flips, Label


def stroke_of(
    voxels: Sequence[Voxel], radius: float, axis: int, is_ball: bool, spacing: np.ndarray, shape: Sequence[int]
) -> Mask:
    """Return the voxels whose middles a disc or a ball covers as it moves through ``voxels``, all of one slice.

    Args:
        radius: in the unit of ``spacing``.
        axis: of the grid, across that slice.
    """
    reach = (radius / spacing + 1e-6).astype(int)
    reach[axis] *= is_ball
    box = box_around(voxels, reach, shape)
    is_off_path = np.ones(np.delete(shape_of(box), axis), dtype=bool)
    path = np.delete(voxels - corner_of(box), axis, axis=1)
    for start, end in pairwise([path[0], *path]):
        is_off_path[line(*start, *end)] = False
    in_slice = distance_transform_edt(is_off_path, np.delete(spacing, axis))
    across = (np.arange(box[axis].start, box[axis].stop) - voxels[0][axis]) * spacing[axis]
    inside = in_slice[..., None] ** 2 <= (radius + 1e-6 * spacing.min()) ** 2 - across**2
    return Mask(0, box, np.moveaxis(inside, -1, axis))


def paint(label: Label, structure: int, stroke: Mask, start: Voxel) -> Flips:
    """Add a stroke to a structure. Of its neighbours, only the one in which the stroke starts is painted over."""
    spared = [mask for mask in label.neighbours_of(structure) if not holds([mask], start)]
    added = stroke.inside & ~inside_of(spared, stroke.box)
    return label.flips_to(structure, stroke.box, inside_of(label.masks_of(structure), stroke.box) | added)


def erase(label: Label, structures: Iterable[int], stroke: Mask) -> Flips:
    """Take a stroke out of each of the structures."""
    after = before = label.cut_to(stroke.box)
    for structure in structures:
        kept = inside_of(after.masks_of(structure), stroke.box) & ~stroke.inside
        after = after.flipped(after.flips_to(structure, stroke.box, kept))
    return after.flips_from(before)


def remove_pieces(label: Label, structure: int, seeds: Mask, spared: Iterable[Mask] = ()) -> Flips:
    """Remove the pieces of a structure that hold any of the ``seeds``, in all slices and up to ``spared`` voxels."""
    masks = label.masks_of(structure)
    if not masks:
        return []
    pieces = _pieces_at(seeds, masks, spared)
    return label.flips_to(structure, pieces.box, inside_of(masks, pieces.box) & ~pieces.inside)


def relabel_piece(label: Label, source: int, target: int, seed: Mask) -> Flips:
    """Give the piece of the ``source`` structure that holds the ``seed`` to the ``target``, in all slices."""
    piece = _pieces_at(seed, label.masks_of(source))
    without = label.flipped(
        label.flips_to(source, piece.box, inside_of(label.masks_of(source), piece.box) & ~piece.inside)
    )
    wanted = inside_of(without.masks_of(target), piece.box) | piece.inside
    return without.flipped(without.flips_to(target, piece.box, wanted)).flips_from(label)


def take(label: Label, structures: Iterable[int] | None, masks: list[Mask]) -> Flips:
    """Give the structures, or with None the whole case, the voxels that they have in another label's ``masks``."""
    after, other = label, replace(label, masks=masks)
    for structure in structures or ():
        box = bounds_of(mask.box for mask in (*after.masks_of(structure), *other.masks_of(structure)))
        after = after.flipped(after.flips_to(structure, box, inside_of(other.masks_of(structure), box)))
    return (other if structures is None else after).flips_from(label)


def count_new_pieces(label: Label, flips: Flips) -> int:
    """Return how many separate pieces a change has given to the ``label`` that share no voxel with an earlier one."""
    flip_of, count = {flip.value: flip for flip in flips}, 0
    for mask in (mask for mask in label.masks if mask.value in flip_of):
        numbers, num_pieces = number_pieces(mask.inside, np.ones((3, 3, 3)))
        count += num_pieces - len(np.unique(numbers[mask.inside & ~inside_of([flip_of[mask.value]], mask.box)]))
    return count


def _pieces_at(seeds: Mask, masks: Sequence[Mask], spared: Iterable[Mask] = ()) -> Mask:
    """Return the pieces of some masks that hold any seed. Voxels that touch at a corner are joined, as in a lesion."""
    box = bounds_of(mask.box for mask in masks)
    # Transposed, for the order in memory.
    numbers, count = number_pieces((inside_of(masks, box) & ~inside_of(spared, box)).T, np.ones((3, 3, 3)))
    has_seed = np.zeros(count + 1, dtype=bool)
    has_seed[numbers[inside_of([seeds], box).T]], has_seed[0] = True, False
    return Mask(seeds.value, box, has_seed[numbers].T)

"""Labels as masks in their bounding boxes, so that a hundred structures stay small and quick to outline."""

import hashlib
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import find_objects

from monai_uq.base.regions import Mask


def masks_of(label: np.ndarray, values: Sequence[int] = ()) -> list[Mask]:
    """Return the masks in (X, Y, Z, 1) of values, or in (X, Y, Z, C) whose last channels are those of ``values``."""
    if label.dtype.kind not in "iu":
        label = label.round().astype(np.int32)
    if label.shape[3] == 1:
        return _split(label[..., 0])
    values = values or range(1, label.shape[3] + 1)
    channels = np.moveaxis(label, 3, 0)[-len(values) :]
    return [
        Mask(value, mask.box, mask.inside)
        for value, channel in zip(values, channels, strict=False)
        for mask in _split((channel != 0).view(np.uint8))
    ]


def count_voxels(masks: Sequence[Mask], shape: Sequence[int]) -> int:
    """Return the number of voxels of a grid of that ``shape`` that lie in any of the masks, which may overlap."""
    if len(masks) == 1:
        return int(np.count_nonzero(masks[0].inside))
    inside = np.zeros(shape, dtype=bool)
    for mask in masks:
        inside[mask.box] |= mask.inside
    return int(np.count_nonzero(inside))


def digest_of(masks: Sequence[Mask]) -> str:
    """Return a digest that is equal for the same voxels, whatever file they came from."""
    digest = hashlib.sha256()
    for mask in sorted(masks, key=lambda mask: mask.value):
        digest.update(np.array([mask.value, *mask.corner, *mask.inside.shape], dtype="<i8").tobytes())
        digest.update(np.packbits(mask.inside.T).tobytes())
    return digest.hexdigest()[:16]


def changed_values(masks: Sequence[Mask], earlier: Sequence[Mask]) -> set[int]:
    """Return the label values whose voxels differ between two lists of masks with tight boxes."""
    now, before = ({mask.value: mask for mask in own} for own in (masks, earlier))
    shared = now.keys() & before.keys()
    return (now.keys() ^ before.keys()) | {value for value in shared if not _is_equal(now[value], before[value])}


def as_label(masks: Sequence[Mask], shape: Sequence[int]) -> np.ndarray:
    """Return label values (X, Y, Z) in a NIfTI file's order. Where masks overlap, the later one stays."""
    is_small = max((mask.value for mask in masks), default=0) <= np.iinfo(np.uint8).max
    label = np.zeros(shape, dtype=np.uint8 if is_small else np.int32, order="F")
    for mask in masks:
        np.copyto(label[mask.box], mask.value, where=mask.inside)
    return label


def without_overlaps(masks: Sequence[Mask], shape: Sequence[int]) -> list[Mask]:
    """Return masks in which a voxel belongs to the smallest that held it, as a tumour's does within its organ."""
    return _split(as_label(sorted(masks, key=lambda mask: -np.count_nonzero(mask.inside)), shape))


def tight(mask: Mask) -> Mask:
    """Return the mask within the bounds of its voxels. An empty one has an array of size 0."""
    inside = mask.inside.astype(bool, copy=False)
    if inside.size and all(np.moveaxis(inside, axis, 0)[end].any() for axis in range(3) for end in (0, -1)):
        return mask if inside is mask.inside else Mask(mask.value, mask.box, inside)
    boxes = find_objects(inside.T.view(np.uint8)) if inside.size else []
    if not boxes:
        return Mask(mask.value, (slice(0, 0),) * 3, np.zeros((0, 0, 0), dtype=bool))
    within = boxes[0][::-1]
    box = tuple(
        slice(outer.start + own.start, outer.start + own.stop) for outer, own in zip(mask.box, within, strict=True)
    )
    return Mask(mask.value, box, inside[within].copy(order="F"))


def _is_equal(first: Mask, second: Mask) -> bool:
    return first.box == second.box and (first.inside is second.inside or np.array_equal(first.inside, second.inside))


def _split(label: np.ndarray) -> list[Mask]:
    # Transposed, a NIfTI file's voxels are visited in the order in which they lie in memory.
    boxes = find_objects(label.T)
    return [Mask(value, box[::-1], label[box[::-1]] == value) for value, box in enumerate(boxes, start=1) if box]

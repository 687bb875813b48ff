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


def _split(label: np.ndarray) -> list[Mask]:
    # Transposed, a NIfTI file's voxels are visited in the order in which they lie in memory.
    boxes = find_objects(label.T)
    return [Mask(value, box[::-1], label[box[::-1]] == value) for value, box in enumerate(boxes, start=1) if box]

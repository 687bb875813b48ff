"""Labels as masks in their bounding boxes, so that a hundred structures stay small and quick to outline."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.ndimage import find_objects

from monai_uq.report.encoding import outline_rings, ring_path
from monai_uq.report.planes import Plane


@dataclass(frozen=True)
class Mask:
    """The voxels of one label ``value``: those that are ``inside`` a ``box`` of the grid."""

    value: int
    box: tuple[slice, ...]
    inside: np.ndarray

    @classmethod
    def of_voxels(cls, value: int, flat_indices: np.ndarray, shape: Sequence[int]) -> Self:
        voxels = np.array(np.unravel_index(flat_indices, shape))
        low, high = voxels.min(axis=1), voxels.max(axis=1) + 1
        inside = np.zeros(high - low, dtype=bool)
        inside[tuple(voxels - low[:, None])] = True
        return cls(value, tuple(map(slice, low.tolist(), high.tolist())), inside)

    @property
    def corner(self) -> np.ndarray:
        return np.array([side.start for side in self.box])

    def holds(self, voxels: np.ndarray) -> np.ndarray:
        """For each of the voxel indices (N, 3)."""
        within = voxels - self.corner
        is_held = ((within >= 0) & (within < self.inside.shape)).all(axis=1)
        is_held[is_held] = self.inside[tuple(within[is_held].T)]
        return is_held

    def outline(self, plane: Plane) -> str:
        """An SVG path in the plane's pixels. Empty where the plane misses the mask."""
        across = self.box[plane.axis]
        if not across.start <= plane.index < across.stop:
            return ""
        paths = []
        for ring in outline_rings(self.inside.transpose(plane.axis, *plane.axes)[plane.index - across.start]):
            voxels = np.zeros((len(ring), 3))
            voxels[:, plane.axes] = ring
            paths.append(ring_path(plane.in_pixels(voxels + self.corner)))
        return "".join(paths)


def masks_of(label: np.ndarray, values: Sequence[int] = ()) -> list[Mask]:
    """Of (X, Y, Z, 1) with a value a voxel, or of (X, Y, Z, C) whose last channels are the masks of ``values``."""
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


def digest_of(masks: Sequence[Mask]) -> str:
    """Equal for the same voxels, whatever file they came from."""
    digest = hashlib.sha256()
    for mask in sorted(masks, key=lambda mask: mask.value):
        digest.update(np.array([mask.value, *mask.corner, *mask.inside.shape], dtype="<i8").tobytes())
        digest.update(np.packbits(mask.inside.T).tobytes())
    return digest.hexdigest()[:16]


def _split(label: np.ndarray) -> list[Mask]:
    # Transposed, a NIfTI file's voxels are visited in the order in which they lie in memory.
    boxes = find_objects(label.T)
    return [Mask(value, box[::-1], label[box[::-1]] == value) for value, box in enumerate(boxes, start=1) if box]

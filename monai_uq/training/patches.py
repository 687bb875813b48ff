"""Patches for training on small lesions."""

from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np
import torch
from monai.data import Dataset
from monai.utils import look_up_option

from monai_uq.base.errors import InputError
from monai_uq.upstream.untyped import Item, Made

Near = Literal["voxels", "box"]


class LesionPatchDataset(Dataset):
    """Patches at positions drawn once: in each case half near its lesions, and half anywhere in the scanned tissue.

    Items are "image" (C, *patch_size) and "label" (1, *patch_size). A case with no lesion gives only the second kind.

    Args:
        volumes: preprocessed cases with "image" and "label", none smaller than a patch. They are kept in memory.
        patch_size: in voxels.
        positions_per_case: number of patches of each case.
        near: "voxels" puts a lesion voxel somewhere in the patch. "box" puts a point of the lesions' bounding
            box there, as Kwon et al. do.
        transform: applied to each patch.
        seed: fixes the positions.
    """

    def __init__(
        self,
        volumes: Sequence[Item],
        patch_size: Sequence[int],
        positions_per_case: int,
        near: Near = "voxels",
        transform: Callable | None = None,
        seed: int | None = 0,
    ) -> None:
        super().__init__([], transform)
        rng, size = np.random.default_rng(seed), np.array(patch_size)
        near = look_up_option(near, get_args(Near))
        patches, holds_lesion = [], []
        for index in range(len(volumes)):
            volume = volumes[index]
            image, label = (volume[key].as_subclass(torch.Tensor) for key in ("image", "label"))
            lesion, label = label[0].numpy() != 0, label.to(torch.uint8)
            for corner in _draw_corners(image.numpy().any(axis=0), lesion, size, positions_per_case, near, rng):
                box = tuple(map(slice, corner, corner + size))
                patches.append((image, label, box))
                holds_lesion.append(lesion[box].any())
        self.data = patches
        self.holds_lesion = np.array(holds_lesion)

    def _transform(self, index: int) -> Made:
        image, label, box = self.data[index]
        return self.transform(
            {"image": image[(slice(None), *box)].clone(), "label": label[(slice(None), *box)].float()}
        )

    def balanced_sampler(self, lesion_fraction: float, num_samples: int) -> torch.utils.data.Sampler:
        """Return a sampler of ``num_samples`` patches an epoch, of which this fraction hold lesion."""
        share = self.holds_lesion.mean()
        if share == 0:
            raise InputError("No training case has a lesion. Check the label files, or choose another fold.")
        weights = np.where(self.holds_lesion, lesion_fraction / share, (1 - lesion_fraction) / max(1 - share, 1e-9))
        return torch.utils.data.WeightedRandomSampler(weights.tolist(), num_samples)


def _draw_corners(
    tissue: np.ndarray, lesion: np.ndarray, size: np.ndarray, count: int, near: Near, rng: np.random.Generator
) -> np.ndarray:
    def draw_voxels(mask: np.ndarray, count: int) -> np.ndarray:
        return np.stack(np.unravel_index(rng.choice(np.flatnonzero(mask), count), mask.shape), axis=1)

    num_near = count // 2 if lesion.any() else 0
    corners = draw_voxels(tissue, count - num_near) - size // 2
    if num_near:
        voxels = np.argwhere(lesion)
        if near == "box":
            points = rng.integers(voxels.min(axis=0), voxels.max(axis=0) + 1, (num_near, len(size)))
        else:
            points = draw_voxels(lesion, num_near)
        corners = np.concatenate([corners, points - rng.integers(size // 8, size - size // 8, points.shape)])
    return corners.clip(0, np.array(lesion.shape) - size)

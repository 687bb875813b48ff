"""Mending what an image's metadata says of the grid on which it was loaded. Some of MONAI's own steps get it wrong."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor, PILReader
from monai.transforms import LoadImage, LoadImaged, ResampleToMatch, ResampleToMatchd
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.io.images import read_image, source_of
from monai_uq.io.pictures import is_picture
from monai_uq.prediction.own_steps import run_step
from monai_uq.upstream.loaders import readers_of

GRID_KEYS = ("spatial_shape", "original_affine")
_MISLEADING_OPTIONS = {"reverse_indexing": True, "affine_lps_to_ras": False, "index_order": "C"}


def mend_loaded_grid(steps: Sequence[Callable], image: MetaTensor, keys: Sequence[Hashable]) -> bool:
    """Mend the image's metadata in place, and return whether the loader puts a picture's rows along the first axis.

    Args:
        keys: under which each step sees the image.
    """
    source, meta = source_of(image), image.meta
    loaders = [
        (step, key)
        for step, key in zip(steps, keys, strict=True)
        if isinstance(step, LoadImage) or (isinstance(step, LoadImaged) and key in step.keys)
    ]
    if loaders and not is_picture(source):
        _refuse_misleading_reader(loaders[0][0], source)
    if not (loaders and Path(source).is_file()):
        return False

    def load() -> MetaTensor:
        return ensure_tuple(run_step(loaders[0][0], source, loaders[0][1]), wrap_array=True)[0]

    if any(isinstance(step, ResampleToMatch | ResampleToMatchd) for step in steps):
        # It takes over the other image's metadata.
        meta |= {name: value for name, value in load().meta.items() if name in GRID_KEYS}
    if source.lower().endswith((".npy", ".npz")) and len(meta["spatial_shape"]) == image.dim():
        # The reader cannot know that the array has its channels first.
        is_channel_first = load().dim() == image.dim() and meta["spatial_shape"][0] == len(image)
        meta["spatial_shape"] = meta["spatial_shape"][int(is_channel_first) :]
    return is_picture(source) and _has_rows_first(load(), image)


def _refuse_misleading_reader(loader: LoadImage | LoadImaged, source: str) -> None:
    # Reversed axes are the default for pictures alone.
    for reader in (reader for reader in readers_of(loader) if not isinstance(reader, PILReader)):
        for option, value in _MISLEADING_OPTIONS.items():
            if getattr(reader, option, None) == value:
                raise InputError(
                    f"{source}: with {option}={value!r}, the {type(reader).__name__} gives an affine that does not "
                    "describe its voxels in RAS, so the maps would be misplaced. Leave that option out. If the network "
                    "needs other axes, add Transposed or Orientationd."
                )


def _has_rows_first(as_loaded: MetaTensor, image: MetaTensor) -> bool:
    """Return whether a picture was loaded rows first. Its size is still noted columns first, which is mended here."""
    stored, loaded = read_image(source_of(image)).as_tensor()[0, :, :, 0], as_loaded.as_tensor().float().squeeze()
    if loaded.dim() == 3:
        loaded = loaded[0] if sorted(loaded.shape[1:]) == sorted(stored.shape) else loaded[..., 0]
    if loaded.shape != stored.shape:
        image.meta["spatial_shape"] = np.array(loaded.shape)
        return True
    if stored.shape[0] != stored.shape[1]:
        return False
    # The reader may have changed the values, as from colour to grey.
    correlations = torch.corrcoef(torch.stack([picture.flatten() for picture in (loaded, stored, stored.T)]))[0].abs()
    return bool(correlations[2] > correlations[1])

"""Reading a 2D image or mask as a viewer shows it."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor
from PIL import Image

from monai_uq.base.errors import InputError
from monai_uq.io.images import read_channels, read_image
from monai_uq.io.pictures import WHITE, is_picture

_NOT_PLAIN_COLOURS = ("P", "PA", "LA", "RGBA", "CMYK", "YCbCr")
# A palette of labels has them at its start.
_MAX_PALETTE_LABEL = 32


def read_plane(paths: Sequence[PathLike]) -> MetaTensor:
    """(C, X, Y) as a viewer shows it: without transparency, and with one channel if all its colours are equal."""
    image = read_channels(paths)
    if image.shape[3] != 1:
        raise InputError(f"{paths[0]}: is a volume, but this model takes 2D images. Save its slices one by one.")
    values = image.as_tensor()[..., 0]
    if len(paths) == 1 and is_picture(paths[0]):
        with Image.open(paths[0]) as picture:
            if picture.mode in _NOT_PLAIN_COLOURS:
                values = torch.tensor(np.asarray(picture.convert("RGB"), dtype=np.float32).T).contiguous()
        values = values[:1] if (values == values[0]).all() else values
    return MetaTensor(values, meta=image.meta | {"spatial_shape": np.array(values.shape[1:])})


def read_mask_picture(path: PathLike) -> MetaTensor:
    """Its label values (1, X, Y, 1): grey levels or a palette's indices, or white for what is drawn on it."""
    stored = read_image(path)
    with Image.open(path) as picture:
        has_palette = picture.mode == "P"
        if len(stored) == 1 and not has_palette:
            return stored
        shown = torch.tensor(np.asarray(picture.convert("RGBA"), dtype=np.float32).T)[..., None]
    values, colours, is_opaque = stored.as_tensor(), shown[:3], shown[3] > 127
    if has_palette:
        is_white, is_black = (colours == WHITE).all(dim=0), (colours == 0).all(dim=0)
        # A program that reduces a black-and-white mask to a palette puts the two anywhere in it.
        are_labels = not values[0, is_black].any() and all(
            0 < k < _MAX_PALETTE_LABEL for k in values[0, is_white].unique()
        )
        values = colours[:1] if (is_white | is_black).all() and not are_labels else values
    else:
        paints = colours[:, is_opaque].unique(dim=1) if is_opaque.any() else colours[:, is_opaque]
        is_grey = bool((paints == paints[0]).all())
        if not is_opaque.all() and paints.shape[1] == 1 and not (is_grey and paints.any()):
            # One paint on a transparent layer.
            colours = torch.full_like(colours, WHITE)
        elif not is_grey:
            raise InputError(f"{path}: is in colour. Save it with one whole number a pixel, in grey or with a palette.")
        values = colours[:1] * is_opaque
    return MetaTensor(values, meta=dict(stored.meta))

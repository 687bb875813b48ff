"""Reading a 2D image or mask as a viewer shows it."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.io.formats import ImageInMemory, PathLike
from monai_uq.io.images import read_channels, read_image
from monai_uq.io.pictures import WHITE, has_palette, is_picture, read_colours

# White in a picture of 16 bits a colour.
_DEEP_WHITE = 65535
# A palette of labels has them at its start.
_MAX_PALETTE_LABEL = 32


def read_plane(paths: Sequence[PathLike]) -> MetaTensor:
    """Read an image (C, X, Y) as a viewer shows it: without transparency, and in one channel if it is grey."""
    image = read_channels(paths)
    if image.shape[3] != 1:
        raise InputError(
            f"{paths[0]}: is a volume, but this model takes 2D images. Save the slices that are like those which it "
            "was trained on, or pass weights that were trained on volumes as --checkpoint."
        )
    values = image.as_tensor()[..., 0]
    if len(paths) == 1 and is_picture(paths[0]):
        if not isinstance(paths[0], ImageInMemory) and (len(values) > 1 or has_palette(paths[0])):
            values = _channels_first(read_colours(paths[0])[0])
        values = values[:1] if (values == values[0]).all() else values
    return MetaTensor(values, meta=image.meta | {"spatial_shape": np.array(values.shape[1:])})


def read_mask_picture(path: PathLike) -> MetaTensor:
    """Read a picture's label values (1, X, Y, 1): grey levels, a palette's indices, or white for what is drawn."""
    stored = read_image(path)
    is_indexed = has_palette(path)
    if len(stored) == 1 and not is_indexed:
        return stored
    shown, opacity = read_colours(path)
    values, colours, is_opaque = stored.as_tensor(), _channels_first(shown)[..., None], torch.tensor(opacity)[..., None]
    if is_indexed:
        is_white, is_black = (colours == WHITE).all(dim=0), (colours == 0).all(dim=0)
        # A program that reduces a black-and-white mask to a palette puts the two anywhere in it.
        are_labels = not values[0, is_black].any() and all(
            0 < k < _MAX_PALETTE_LABEL for k in values[0, is_white].unique()
        )
        values = colours[:1] if (is_white | is_black).all() and not are_labels else values
    else:
        colours = colours.where(colours != _DEEP_WHITE, WHITE)
        paints = colours[:, is_opaque].unique(dim=1) if is_opaque.any() else colours[:, is_opaque]
        is_grey = bool((paints == paints[0]).all())
        if not is_opaque.all() and paints.shape[1] == 1 and not (is_grey and paints.any()):
            # One paint on a transparent layer.
            colours = torch.full_like(colours, WHITE)
        elif not is_grey:
            raise InputError(f"{path}: is in colour. Save it with one whole number a pixel, in grey or with a palette.")
        values = colours[:1] * is_opaque
    return MetaTensor(values, meta=dict(stored.meta))


def _channels_first(colours: np.ndarray) -> torch.Tensor:
    return torch.tensor(colours.astype(np.float32)).movedim(-1, 0).contiguous()

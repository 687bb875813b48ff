"""Reading a 2D image, from a picture or from a volume of one slice."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor
from PIL import Image

from monai_uq.base.errors import InputError
from monai_uq.io.images import read_channels
from monai_uq.io.pictures import is_picture

_NOT_PLAIN_COLOURS = ("P", "PA", "LA", "RGBA", "CMYK", "YCbCr")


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

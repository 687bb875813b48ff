"""An image in memory, which the readers take in place of a file."""

from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.formats import ImageHeader, ImageInMemory, select_volume
from monai_uq.io.input_grid import affine_of, input_grid, loaded_affine

_UNMEASURED = {
    0: "has no voxel size. Give a MetaTensor with its affine. An identity matrix counts as none, so if the voxels "
    "really are 1 mm wide, give it an origin other than 0.",
    2: "is a 2D image, without a slice thickness. Give a volume (C, X, Y, Z).",
    3: "",
}


def file_of(tensor: MetaTensor) -> Path | None:
    """Return the file that an image was loaded from, if it still lies on that file's grid."""
    name, shape = tensor.meta.get("filename_or_obj"), np.ravel(tensor.meta.get("spatial_shape", ())).tolist()
    is_unmoved = shape == list(tensor.shape[1:]) and np.allclose(affine_of(tensor), loaded_affine(tensor))
    return Path(name) if is_unmoved and isinstance(name, str | Path) and name and Path(name).exists() else None


def open_tensor(tensor: MetaTensor, name: str) -> ImageInMemory:
    """Return an image (C, *spatial) with a header on its own grid. Messages call it by its file, or else ``name``."""
    name = str(file_of(tensor) or name)
    # A volume that has lost its channel would pass for a 2D image with one for each slice.
    lacks_channel = np.ravel(tensor.meta.get("spatial_shape", ())).tolist() == list(tensor.shape)
    if tensor.is_batch or tensor.dim() not in (3, 4) or lacks_channel or len(tensor) > min(tensor.shape[1:3]):
        raise InputError(
            f"{name}: has the shape {tuple(tensor.shape)}, but must be one image (C, X, Y, Z) or (C, X, Y). Put its "
            "channels first, as with image[None] or LoadImage(ensure_channel_first=True)."
        )
    stored = input_grid(tensor)
    # Its reader may have ignored the unit in the file's header.
    affine = stored.affine @ np.linalg.solve(loaded_affine(tensor), affine_of(tensor))
    has_place = "original_affine" in tensor.meta or not np.array_equal(affine, np.eye(4))
    measured_axes, shape = min(stored.measured_axes, tensor.dim() - 1) * has_place, (*tensor.shape[1:], 1)[:3]
    grid = Grid(shape, affine, stored.to_viewer @ affine, measured_axes, stored.is_oriented and has_place)

    def read(volume: int | None) -> np.ndarray:
        values = tensor.as_tensor().detach().to("cpu", None if tensor.is_complex() else torch.float32)
        return select_volume(values.reshape(-1, *shape).movedim(0, -1).numpy(), volume)

    return ImageInMemory(name, ImageHeader(grid, len(tensor), read, unmeasured=_UNMEASURED[measured_axes]))

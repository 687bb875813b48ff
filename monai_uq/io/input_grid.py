"""The grid of the file that an image came from, whichever reader loaded it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.inferers.carrier import UNPLACED_KEY
from monai_uq.io.images import (
    MEASURED_AXES_KEY,
    ORIENTED_KEY,
    VIEWER_AFFINE_KEY,
    as_matrix,
    has_image_ending,
    open_image,
)
from monai_uq.io.limits import is_plausible_spacing
from monai_uq.io.pictures import is_picture


def input_grid(image: MetaTensor) -> Grid:
    """Return the grid that an image (C, *spatial), or a map with its metadata, had before any preprocessing.

    MONAI's readers ignore a header's units, and invent a voxel size and an orientation where it has none. So the
    header is read again here.
    """
    meta, source = image.meta, str(image.meta.get("filename_or_obj", ""))
    sizes = [int(size) for size in meta.get("spatial_shape", image.shape[1:])]
    loaded = Grid((*sizes, 1, 1)[:3], loaded_affine(image), loaded_affine(image), 3 if len(sizes) > 2 else 2)
    if VIEWER_AFFINE_KEY in meta:
        is_oriented = bool(meta.get(ORIENTED_KEY, True))
        return replace(loaded, viewer_affine=as_matrix(meta[VIEWER_AFFINE_KEY]), is_oriented=is_oriented)
    unmeasured = replace(loaded, measured_axes=0, is_oriented=False)
    if MEASURED_AXES_KEY in meta:
        return replace(unmeasured, measured_axes=int(meta[MEASURED_AXES_KEY]))
    if meta.get(UNPLACED_KEY) or is_picture(source):
        return unmeasured
    if has_image_ending(source) and Path(source).is_file():
        with suppress(InputError):
            grid = open_image(source).grid
            if grid.shape != loaded.shape:
                return loaded if np.allclose(grid.spacing, loaded.spacing, rtol=1e-3) else unmeasured
            return grid if is_plausible_spacing(grid.spacing) else replace(grid, measured_axes=0)
    # A reader gives this matrix to a file that has none, such as a NumPy array's. ITK's differs by its signs.
    is_invented = np.array_equal(np.abs(loaded.affine), np.eye(4))
    if source and is_invented and not _is_measured_dicom(Path(source)):
        return unmeasured
    return loaded if len(sizes) > 2 or not is_invented else unmeasured


def loaded_affine(image: MetaTensor) -> np.ndarray:
    """Return the 4 x 4 matrix that an image's reader gave it, before the preprocessing changed ``image.affine``."""
    # MONAI's reader of pictures records none.
    unrecorded = np.eye(4) if "spatial_shape" in image.meta else image.affine
    return as_matrix(image.meta.get("original_affine", unrecorded))


def affine_of(tensor: MetaTensor) -> np.ndarray:
    """Return a tensor's present affine as a 4 x 4 matrix, even if it is 2D."""
    return as_matrix(tensor.affine)


def _is_measured_dicom(path: Path) -> bool:
    try:
        return open_image(path).grid.measured_axes == 3
    except InputError:
        return False

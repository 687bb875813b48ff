"""FreeSurfer's MGH and MGZ files."""

import math
from pathlib import Path

import nibabel as nib
import numpy as np

from monai_uq.base.grid import Grid
from monai_uq.io.formats import ImageHeader, select_volume


def open_freesurfer(path: Path) -> ImageHeader:
    """Return the header of a file in the scanner's coordinates, in which FreeSurfer's conformed volumes lie too."""
    image = nib.MGHImage.from_filename(path, mmap=False)
    sizes, affine = tuple(map(int, image.shape)), image.affine.astype(np.float64)

    def read(volume: int | None) -> np.ndarray:
        array = np.asarray(image.dataobj)
        # The format is big-endian, which torch does not take.
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        return select_volume(array.reshape(*sizes[:3], -1, order="F"), volume)

    return ImageHeader(Grid(sizes[:3], affine, affine, 3, True), math.prod(sizes[3:]), read)

"""Label maps in the formats that viewers use."""

from pathlib import Path
from typing import Any

import nibabel as nib
import nrrd
import numpy as np
from monai.data import MetaTensor

from monai_uq.io.images import is_nifti
from monai_uq.io.input_grid import input_grid
from monai_uq.io.itk_formats import read_nrrd_header
from monai_uq.io.map_files import to_nifti

LABEL_ENDINGS = (".nrrd", ".nii.gz", ".nii")
# In the header, so that a file of bands is known for one even if it comes back without its segments' names.
_BANDS_MARK = "uq_bands"


def write_label(label: MetaTensor, path: Path, are_bands: bool = False) -> None:
    """Write whole numbers (1, X, Y, Z) with the geometry of their metadata, as NIfTI or NRRD, to a temporary file."""
    if is_nifti(path):
        image = to_nifti(label)
        image.header["intent_name"] = _BANDS_MARK * are_bands
        nib.save(image, path)
    else:
        lps = np.diag([-1, -1, 1, 1]) @ input_grid(label).to_viewer @ np.asarray(label.affine)
        header = {"space": "left-posterior-superior", "space directions": lps[:3, :3].T, "space origin": lps[:3, 3]}
        header |= {"kinds": ["domain"] * 3} | ({"content": _BANDS_MARK} if are_bands else {})
        values = label.numpy()[0]
        nrrd.write(str(path), values.astype(np.min_scalar_type(values.max())), header)


def holds_bands(path: str) -> bool:
    """Whether :func:`write_label` wrote this file for bands."""
    if is_nifti(path):
        header: Any = nib.load(path).header
        return header["intent_name"].item() == _BANDS_MARK.encode()
    return read_nrrd_header(path).get("content") == _BANDS_MARK

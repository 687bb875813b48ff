"""Writing a label map in the format that a viewer asks for."""

import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from monai.data import MetaTensor

from monai_uq.data.images import is_nifti
from monai_uq.data.runs import map_path
from monai_uq.errors import InputError
from monai_uq.transforms.saving import SaveMapsd


def write_label(label: MetaTensor, path: Path) -> None:
    """Write whole numbers (1, X, Y, Z) with the geometry of their metadata, as NIfTI or NRRD."""
    if is_nifti(path):
        with tempfile.TemporaryDirectory() as folder:
            SaveMapsd("seg", folder)({"case": "case", "seg": label})
            nib.save(nib.load(map_path(folder, "case", "seg")), path)
    elif path.suffix == ".nrrd":
        import nrrd

        lps = np.diag([-1, -1, 1, 1]) @ np.asarray(label.affine)
        header = {"space": "left-posterior-superior", "space directions": lps[:3, :3].T, "space origin": lps[:3, 3]}
        values = label.numpy()[0]
        nrrd.write(str(path), values.astype(np.min_scalar_type(values.max())), header | {"kinds": ["domain"] * 3})
    else:
        raise InputError(f"result_extension is {''.join(path.suffixes)!r}, but must be .nrrd, .nii.gz or .nii.")

"""Label maps in the formats that viewers use. pynrrd comes with MONAI Label."""

import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from monai.data import MetaTensor
from nibabel.affines import from_matvec

from monai_uq.base.errors import InputError
from monai_uq.io.images import is_nifti, read_image
from monai_uq.io.runs import map_path
from monai_uq.transforms.saving import SaveMapsd

LABEL_ENDINGS = (".nrrd", ".nii.gz", ".nii")
_TO_RAS = {"left-posterior-superior": [-1, -1, 1, 1], "right-anterior-superior": [1, 1, 1, 1]}
# In the header, so that a file of bands is known for one even if it comes back without its segments' names.
_BANDS_MARK = "uq_bands"


def write_label(label: MetaTensor, path: Path, are_bands: bool = False) -> None:
    """Write whole numbers (1, X, Y, Z) with the geometry of their metadata, as NIfTI or NRRD."""
    if is_nifti(path):
        with tempfile.TemporaryDirectory() as folder:
            SaveMapsd("seg", folder)({"case": "case", "seg": label})
            image: Any = nib.load(map_path(folder, "case", "seg"))
            image.header["intent_name"] = _BANDS_MARK * are_bands
            nib.save(image, path)
    else:
        import nrrd

        lps = np.diag(_TO_RAS["left-posterior-superior"]) @ np.asarray(label.affine)
        header = {"space": "left-posterior-superior", "space directions": lps[:3, :3].T, "space origin": lps[:3, 3]}
        header |= {"kinds": ["domain"] * 3} | ({"content": _BANDS_MARK} if are_bands else {})
        values = label.numpy()[0]
        nrrd.write(str(path), values.astype(np.min_scalar_type(values.max())), header)


def read_label(path: str) -> MetaTensor:
    """(L, X, Y, Z). Slicer's ``.seg.nrrd`` puts segments that overlap into several layers."""
    label = None
    try:
        if (header := read_header(path)).get("dimension") == 4:
            import nrrd

            to_ras = _TO_RAS[header["space"]]
            affine = np.diag(to_ras) @ from_matvec(header["space directions"][1:].T, header["space origin"])
            label = MetaTensor(nrrd.read(path)[0].astype(np.float32), affine=affine)
    except Exception as error:  # pynrrd and zlib each have their own.
        raise InputError(f"{path}: cannot be read as a segmentation ({error!r}). Export it again.") from error
    return read_image(path) if label is None else label


def read_header(path: str) -> Mapping[str, Any]:
    """The fields of a NRRD file's header. Empty for other formats."""
    if not path.lower().endswith(".nrrd"):
        return {}
    import nrrd

    # Slicer writes its segments' names in UTF-8, of which pynrrd drops all that is not ASCII.
    with Path(path).open("rb") as file:
        lines = [line.decode("utf-8", "replace") for line in itertools.takewhile(bytes.strip, file)]
    return dict(nrrd.read_header(lines)) | dict(line.strip().split(":=", 1) for line in lines if ":=" in line)


def holds_bands(path: str) -> bool:
    """Whether :func:`write_label` wrote this file for bands."""
    if is_nifti(path):
        header: Any = nib.load(path).header
        return header["intent_name"].item() == _BANDS_MARK.encode()
    return read_header(path).get("content") == _BANDS_MARK

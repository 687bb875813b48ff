"""Images and label maps as the viewers have them."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import nrrd
import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import str2bool
from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.io.formats import NRRD_ENDINGS, is_nifti
from monai_uq.io.images import VIEWER_AFFINE_KEY, blank_image, source_of
from monai_uq.io.input_grid import input_grid
from monai_uq.io.itk_formats import read_nrrd_header
from monai_uq.io.map_files import to_nifti
from monai_uq.io.nifti import read_nifti_header
from monai_uq.io.pictures import is_picture, write_picture
from monai_uq.upstream.untyped import LabelJson

LABEL_ENDINGS = (".nrrd", ".nii.gz", ".nii")
# In the header, so that a file of bands is known for one even if it comes back without its segments' names.
_BANDS_MARK = "uq_bands"
_DTYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "float64")


def blank_study(path: str) -> MetaTensor:
    """Return zeros (1, X, Y, Z) on an image's grid. A picture gets the place in space that ITK gives it in a viewer."""
    image = blank_image(path)
    if not is_picture(path):
        return image
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(path)
    try:
        reader.ReadImageInformation()
    except RuntimeError as error:
        raise InputError(f"{path}: is a picture that the viewers cannot open. Save it as PNG.") from error
    across, down = reader.GetSpacing()[:2]
    affine = np.diag([-across, -down, 1, 1])
    placed = {"affine": torch.from_numpy(affine), "original_affine": affine, VIEWER_AFFINE_KEY: affine}
    return MetaTensor(image.as_tensor(), meta=image.meta | placed)


def write_label(
    label: MetaTensor, path: Path, are_bands: bool = False, dtype: np.dtype | None = None, compress: bool = True
) -> None:
    """Write whole numbers (1, X, Y, Z) with the geometry of their metadata to a temporary file.

    Args:
        path: of a NIfTI or NRRD file or, for the label of a picture, a PNG file.
        dtype: by default the smallest that holds the values.
        compress: of a NRRD file. That of a NIfTI file follows from its ending.
    """
    values = label.numpy()[0]
    stored_as = dtype or np.min_scalar_type(int(values.max()))
    if is_picture(path):
        write_picture(values[..., 0], path, like=source_of(label))
    elif is_nifti(path):
        image = to_nifti(label)
        image.header["intent_name"] = _BANDS_MARK * are_bands
        image.set_data_dtype(stored_as)
        nib.save(image, path)
    else:
        lps = np.diag([-1, -1, 1, 1]) @ input_grid(label).to_viewer @ np.asarray(label.affine)
        header = {"space": "left-posterior-superior", "space directions": lps[:3, :3].T, "space origin": lps[:3, 3]}
        header |= {"kinds": ["domain"] * 3, "encoding": "gzip" if compress else "raw"}
        nrrd.write(str(path), values.astype(stored_as), header | ({"content": _BANDS_MARK} if are_bands else {}))


def holds_bands(path: str) -> bool:
    """Return whether :func:`write_label` wrote this file for bands."""
    if is_nifti(path):
        return read_nifti_header(path)["intent_name"].item() == _BANDS_MARK.encode()
    return path.lower().endswith(NRRD_ENDINGS) and read_nrrd_header(path).get("content") == _BANDS_MARK


def file_stamp(path: str) -> list[int] | None:
    """Return the size and time of a file, which change when it is replaced."""
    if not Path(path).is_file():
        return None
    status = Path(path).stat()
    return [status.st_size, status.st_mtime_ns]


@dataclass(frozen=True)
class ResultFormat:
    """OHIF takes the bytes of a reply for the type that it asked for, and reads no header, so each is obeyed."""

    ending: str
    dtype: np.dtype
    compress: bool

    @classmethod
    def of_request(cls, request: LabelJson, num_segments: int) -> Self:
        """Read "result_extension", "result_dtype" and "result_compress", each of which may be missing or null."""
        asked = request.get("result_compress")
        try:
            compress = asked is None or str2bool(str(asked))
        except ValueError as error:
            raise InputError(f"result_compress is {asked!r}, but must be true or false.") from error
        ending = request.get("result_extension") or (".nii.gz" if compress else ".nii")
        if ending not in LABEL_ENDINGS:
            raise InputError(f"result_extension is {ending!r}, but must be one of: {', '.join(LABEL_ENDINGS)}.")
        name = request.get("result_dtype") or np.min_scalar_type(num_segments).name
        if name not in _DTYPES:
            raise InputError(f"result_dtype is {name!r}, but must be one of: {', '.join(_DTYPES)}.")
        dtype = np.dtype(name)
        if dtype.kind != "f" and num_segments > np.iinfo(dtype).max:
            raise InputError(f"result_dtype is {name}, which cannot number {num_segments} segments. Ask for uint16.")
        return cls(ending, dtype, compress)

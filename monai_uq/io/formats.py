"""NIfTI, NRRD and MetaImage files, opened so that the header can be judged before any voxel is read."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import nibabel as nib
import numpy as np
from isal import igzip
from monai.config import PathLike
from monai.data.utils import orientation_ras_lps
from nibabel.affines import from_matvec, voxel_sizes
from nibabel.arrayproxy import ArrayProxy

from monai_uq.base.errors import InputError

NIFTI_ENDINGS = (".nii.gz", ".nii")
_ITK_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
IMAGE_ENDINGS = (*NIFTI_ENDINGS, *_ITK_READERS)


@dataclass(frozen=True)
class ImageHeader:
    """What an image declares.

    Attributes:
        shape: (X, Y, Z).
        affine: voxel-to-RAS matrix in mm.
        volumes: how many lie on that grid.
        read: gives one of them, or with None all, as (X, Y, Z, volumes).
        in_time: whether they are known to be phases, and so are not channels.
        doubt: what had to be assumed about the geometry, and how to settle it.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    volumes: int
    read: Callable[[int | None], np.ndarray]
    in_time: bool = False
    doubt: str = ""


@contextmanager
def naming_damage(path: PathLike) -> Iterator[None]:
    """Each reader and each kind of damage has an error type of its own. Make them one, which names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"{path}: cannot be read as an image ({cause}). Export or download it again.") from error


def read_nifti_header(path: PathLike) -> Any:
    """The header as it is stored, without its extensions."""
    with _nifti_stream(path) as stream:
        start = stream.read(nib.Nifti2Header.sizeof_hdr)
    for kind in (nib.Nifti1Header, nib.Nifti2Header):
        if kind.may_contain_header(start):
            return kind(start[: kind.sizeof_hdr], check=False)
    raise InputError(f"{path}: cannot be read as an image (it has no NIfTI header). Export or download it again.")


def open_nifti(path: Path) -> ImageHeader:
    header = read_nifti_header(path)
    if unit := {1: "metres", 3: "microns"}.get(int(header["xyzt_units"]) % 8):
        raise InputError(f"{path}: gives its voxel size in {unit}. Save it in mm, or mend the header's xyzt_units.")
    sizes = (*header.get_data_shape(), 1, 1)
    if not header["sform_code"] and not header["pixdim"][1:4][np.array(sizes[:3]) > 1].all():
        raise InputError(f"{path}: has a voxel size of 0. Mend its header, which must give the voxel size in mm.")
    header.check_fix()
    shape = sizes[:3]

    def read(volume: int | None) -> np.ndarray:
        with _nifti_stream(path) as stream:
            array = np.asarray(ArrayProxy(stream, header, mmap=False))
            stream.read(1)  # Only at its end does gzip compare the checksum.
        return _select(array.reshape(*shape, -1, order="F"), volume)

    affine, doubt = _nifti_affine(header)
    return ImageHeader(shape, affine, math.prod(sizes[3:]), read, doubt=doubt)


def open_itk(path: Path) -> ImageHeader:
    import itk

    # Left to choose by the file's ending, ITK knows only lower case.
    io = getattr(itk, _ITK_READERS[path.suffix.lower()]).New()
    io.SetFileName(str(path))
    io.ReadImageInformation()
    axes = range(io.GetNumberOfDimensions())
    sizes = (*map(io.GetDimensions, axes), 1, 1)
    matrix, origin = np.eye(3), np.zeros(3)
    for axis in axes[:3]:
        matrix[: len(axes), axis] = np.array(io.GetDirection(axis))[:3] * io.GetSpacing(axis)
        origin[axis] = io.GetOrigin(axis)
    affine = np.asarray(orientation_ras_lps(from_matvec(matrix, origin)))
    volumes = math.prod(sizes[3:]) * io.GetNumberOfComponents()
    return ImageHeader(sizes[:3], affine, volumes, partial(_read_itk, path, io, sizes[:3]), doubt=_itk_doubt(path))


def _itk_doubt(path: Path) -> str:
    """ITK ignores units, and fills in without a word what a header leaves out."""
    with path.open("rb") as file:
        text = re.split(r"\n\r?\n|ElementDataFile", file.read(1 << 20).decode("latin-1"))[0]
    units = re.findall(r'"([^"]+)"', "".join(re.findall(r"^(?:space )?units:.*", text, re.MULTILINE)))
    if wrong := {*units} & {"m", "cm", "um", "micron", "microns", "nm"}:
        raise InputError(f"{path}: gives its voxel size in {wrong.pop()}. Save it in mm.")
    if not re.search(r"^(space directions|spacings|ElementSpacing|ElementSize)\b", text, re.MULTILINE):
        raise InputError(f"{path}: gives no voxel size. Save it with its voxel size and orientation.")
    if re.search(r"^(space: *(left|right|RAS|LAS|LPS)|TransformMatrix|Orientation|Rotation)", text, re.M | re.I):
        return ""
    return "gives no orientation, so it is taken to be LPS. Save it with its orientation."


def _read_itk(path: Path, io: Any, shape: tuple[int, ...], volume: int | None) -> np.ndarray:
    import itk

    kind = itk.VectorImage if io.GetNumberOfComponents() > 1 else itk.Image
    reader = itk.ImageFileReader[kind[itk.F, max(2, io.GetNumberOfDimensions())]].New(FileName=str(path), ImageIO=io)
    reader.Update()
    array = itk.array_from_image(reader.GetOutput()).T
    array = np.moveaxis(array, 0, -1) if kind is itk.VectorImage else array
    return _select(array.reshape(*shape, -1, order="F"), volume)


def _select(array: np.ndarray, volume: int | None) -> np.ndarray:
    return array if volume is None else array[..., volume, None]


def _nifti_stream(path: PathLike) -> IO[bytes]:
    return igzip.open(path) if str(path).lower().endswith(".gz") else Path(path).open("rb")


def _nifti_affine(header: Any) -> tuple[np.ndarray, str]:
    """The sform, unless its scale contradicts pixdim: then, as in MONAI, pixdim counts."""
    affine, pixdim = header.get_best_affine().astype(np.float64), header["pixdim"][1:4]
    if not header["sform_code"] and not header["qform_code"]:
        return affine, "has neither sform nor qform, so it is taken to be LAS. Save it with its orientation."
    if np.allclose(scale := voxel_sizes(affine), pixdim, rtol=1e-3):
        return affine, ""
    if header["qform_code"]:
        return header.get_qform(), ""
    if np.allclose(pixdim, 1):  # Never set.
        return affine, ""
    doubt = "" if np.allclose(scale, 1) else "gives two voxel sizes, in sform and pixdim. The second is used: mend one."
    return affine * [*pixdim / scale.clip(min=1e-12), 1], doubt

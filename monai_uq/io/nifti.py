"""NIfTI files."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.arrays import BLOCK_VOXELS
from monai_uq.io.formats import LPS_TO_RAS, ImageHeader, PathLike, in_millimetres, select_volume

_UNIT_MM = {1: 1000.0, 3: 0.001}
_SCANNER_FORM = 1
_MAX_EXTENSION_BYTES = 1 << 26


def read_nifti_header(path: PathLike) -> nib.Nifti1Header:
    """Return the header as it is stored, without its extensions."""
    with _stream(path) as stream:
        start = stream.read(nib.Nifti2Header.sizeof_hdr)
    for kind in (nib.Nifti1Header, nib.Nifti2Header):
        if kind.may_contain_header(start):
            return kind(start[: kind.sizeof_hdr], check=False)
    raise InputError(f"{path}: cannot be read as an image (it has no NIfTI header). Export or download it again.")


def read_nifti_extensions(path: PathLike) -> bytes:
    """Return the bytes between the header and the voxels."""
    header = read_nifti_header(path)
    with _stream(path) as stream:
        return stream.read(min(max(int(header["vox_offset"]), 0), _MAX_EXTENSION_BYTES))[header.single_vox_offset :]


def open_nifti(path: Path) -> ImageHeader:
    header = read_nifti_header(path)
    sizes = (*header.get_data_shape(), 1, 1)
    shape, unmeasured = sizes[:3], ""
    if not header["sform_code"] and not header["pixdim"][1:4][np.array(shape) > 1].all():
        unmeasured = "has a voxel size of 0. Mend its header, which must give the voxel size in mm."
    # The standard has any smaller offset mean the end of the header.
    header["vox_offset"] = max(header["vox_offset"], header.single_vox_offset)
    header.check_fix()

    def read(volume: int | None) -> np.ndarray:
        with _stream(path) as stream:
            array = np.asarray(ArrayProxy(stream, header, mmap=False))
            stream.read(1)  # Only at its end does gzip compare the checksum.
        return select_volume(array.reshape(*shape, -1, order="F"), volume)

    def blocks() -> Iterator[np.ndarray]:
        with _stream(path) as stream:
            flat = ArrayProxy(stream, header, mmap=False).reshape((math.prod(sizes),))
            for start in range(0, flat.shape[0], 4 * BLOCK_VOXELS):
                yield flat[start : start + 4 * BLOCK_VOXELS]
            stream.read(1)

    if _has_two_voxel_sizes(header):
        unmeasured = "gives two voxel sizes, one in its sform and one in pixdim. Make them agree."
    measured_axes = 0 if unmeasured else 3
    if not unmeasured and len(header.get_data_shape()) < 3:
        measured_axes, unmeasured = 2, "is a 2D image, without a slice thickness. Give a volume."
    affine, unit_mm = _affine(header), _UNIT_MM.get(int(header["xyzt_units"]) % 8, 1.0)
    affine, viewer_affine = (in_millimetres(matrix, unit_mm) for matrix in (affine, _viewer_affine(header, affine)))
    grid = Grid(shape, affine, viewer_affine, measured_axes, bool(header["sform_code"] or header["qform_code"]))
    return ImageHeader(grid, math.prod(sizes[3:]), read, unmeasured=unmeasured, blocks=blocks)


def has_right_angles(affine: np.ndarray, tolerance: float) -> bool:
    """Return whether a matrix has no shear, which a qform cannot hold."""
    directions = affine[:3, :3] / voxel_sizes(affine).clip(min=1e-12)
    return np.allclose(directions.T @ directions, np.eye(3), atol=tolerance)


def _stream(path: PathLike) -> IO[bytes]:
    return igzip.open(path) if str(path).lower().endswith(".gz") else Path(path).open("rb")


def _affine(header: nib.Nifti1Header) -> np.ndarray:
    """Return the sform, unless its scale contradicts pixdim: then, as in MONAI, pixdim counts."""
    affine, pixdim = header.get_best_affine().astype(np.float64), header["pixdim"][1:4]
    scale = voxel_sizes(affine)
    if not header["sform_code"] or np.allclose(scale, pixdim, rtol=1e-3):
        return affine
    if header["qform_code"]:
        return header.get_qform()
    if np.allclose(pixdim, 1):  # Never set.
        return affine
    return affine * [*pixdim / scale.clip(min=1e-12), 1]


def _has_two_voxel_sizes(header: nib.Nifti1Header) -> bool:
    """Return whether sform and pixdim disagree, with no qform to settle it, and neither left at 1."""
    if header["qform_code"] or not header["sform_code"]:
        return False
    scale, pixdim = voxel_sizes(header.get_sform()), header["pixdim"][1:4]
    return not (np.allclose(scale, pixdim, rtol=1e-3) or np.allclose(scale, 1) or np.allclose(pixdim, 1))


def _viewer_affine(header: nib.Nifti1Header, affine: np.ndarray) -> np.ndarray:
    """Return ITK's matrix: the qform, unless the sform is the scanner's and has no shear. With neither, it is LPS."""
    if not header["qform_code"]:
        return affine if header["sform_code"] else LPS_TO_RAS @ np.diag([*header["pixdim"][1:4], 1])
    qform = header.get_qform()
    is_scanners = header["sform_code"] == _SCANNER_FORM and has_right_angles(affine, 1e-4)
    return affine if is_scanners or np.allclose(qform, affine, atol=1e-3) else qform

"""Reading one image file, with checks, and comparing grids."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from monai.config import PathLike
from monai.data import ITKReader, MetaTensor, NibabelReader
from monai.data.utils import affine_to_spacing, correct_nifti_header_if_necessary, to_affine_nd
from monai.transforms import ResampleToMatch
from nibabel.orientations import io_orientation

from monai_uq.errors import InputError

NIFTI_ENDINGS = (".nii.gz", ".nii")
IMAGE_ENDINGS = (*NIFTI_ENDINGS, ".nrrd", ".mha", ".mhd")


def is_image_file(path: Path) -> bool:
    """Whether this is an image, and not one of the hidden ``._*`` companions that archives hold."""
    return path.is_file() and path.name.lower().endswith(IMAGE_ENDINGS) and not path.name.startswith(".")


def walk_images(root: Path) -> Iterator[Path]:
    """The images in a folder and all below it, in the order of their names. Folders of our own maps are passed over."""
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        images = list(filter(is_image_file, (Path(folder, name) for name in sorted(names))))
        if not all(map(_is_our_map, images)):
            yield from images


def _is_our_map(path: Path) -> bool:
    try:
        header: Any = nib.load(path).header
        return header["descrip"].item().startswith(b"monai_uq ")
    except Exception:  # Another format, or a damaged file that read_image will name.
        return False


def is_nifti(path: PathLike) -> bool:
    return str(path).lower().endswith(NIFTI_ENDINGS)


def image_stem(path: PathLike) -> str:
    """The file's name without its extension, dots within the name kept."""
    name = Path(path).name
    ending = next((ending for ending in IMAGE_ENDINGS if name.lower().endswith(ending)), Path(name).suffix)
    return name[: len(name) - len(ending)]


def read_image(path: PathLike) -> MetaTensor:
    """Read a NIfTI, NRRD or MetaImage file as float32 (C, X, Y, Z), with its voxel-to-RAS affine in mm."""
    if not Path(path).exists():
        raise InputError(f"{path}: no such file.")
    reader = NibabelReader() if is_nifti(path) else ITKReader()
    try:
        array, header = reader.get_data(reader.read(path))
    except Exception as error:  # Each reader and each kind of damage has an error type of its own.
        raise InputError(f"{path}: cannot be read as an image ({error}). Export or download it again.") from error
    if unit := {1: "metres", 3: "microns"}.get(int(header.get("xyzt_units", 0)) % 8):
        raise InputError(f"{path}: gives its voxel size in {unit}. Save it in mm, or mend the header's xyzt_units.")
    shape = (*(int(size) for size in header["spatial_shape"]), 1, 1)[:3]
    data = np.moveaxis(np.asarray(array, dtype=np.float32).reshape(*shape, -1), -1, 0).copy()
    if bad_voxels := np.count_nonzero(~np.isfinite(data)):
        raise InputError(f"{path}: {bad_voxels} voxels are NaN or infinite. Replace them with the background value.")
    affine = to_affine_nd(3, np.asarray(header["affine"], dtype=np.float64))
    meta = {
        "filename_or_obj": str(path),
        "original_affine": affine.copy(),
        "spatial_shape": np.array(shape),
        "original_channel_dim": -1,
    }
    return MetaTensor(torch.from_numpy(data), affine=torch.as_tensor(affine), meta=meta)


def read_ras_spacing(path: PathLike) -> np.ndarray:
    """Voxel size in mm along the axes nearest to right, anterior and superior. Of NIfTI, only the header is read."""
    try:
        image = correct_nifti_header_if_necessary(nib.load(Path(path)))
    except Exception:  # Another format, or a damaged file that read_image will name.
        image = read_image(path)
    affine = np.asarray(image.affine)
    return affine_to_spacing(affine)[np.argsort(io_orientation(affine)[:, 0])]


def same_grid(first: MetaTensor, second: MetaTensor) -> bool:
    """Whether both have one shape and their corner voxels lie within a twentieth of a voxel of each other."""
    return first.shape[1:] == second.shape[1:] and grid_offset(first.affine, second.affine, first.shape[1:]) < 0.05


def grid_offset(first: torch.Tensor, second: torch.Tensor, shape: tuple[int, ...]) -> float:
    """Largest distance along an axis, in voxels, between a grid's corners as placed by two affines."""
    rank = len(shape)
    matrices = [to_affine_nd(rank, np.asarray(affine.cpu(), dtype=np.float64)) for affine in (first, second)]
    corners = np.array([[*(np.array(corner) * shape), 1] for corner in np.ndindex(*[2] * rank)]).T
    return float(np.abs(np.linalg.solve(matrices[0], matrices[1] @ corners) - corners).max())


def describe_grid(image: MetaTensor) -> str:
    affine = np.asarray(image.affine)
    return (
        f"{'x'.join(map(str, image.shape[1:]))} voxels of {'x'.join(f'{s:.4g}' for s in affine_to_spacing(affine))} mm"
        f", {''.join(nib.aff2axcodes(affine))}, origin {affine[:3, 3].round(2).tolist()}"
    )


def onto_grid(image: MetaTensor, reference: MetaTensor, mode: str) -> torch.Tensor:
    """The values of ``image`` at the voxels of ``reference``, matched in world space; 0 where it has none."""
    if same_grid(image, reference):
        return image.as_tensor()
    marked = MetaTensor(torch.cat([image.as_tensor(), torch.ones(1, *image.shape[1:])]), affine=image.affine)
    resampled = torch.Tensor(ResampleToMatch(mode=mode, padding_mode="zeros")(marked, reference))
    if resampled[-1].mean() < 0.1:
        raise InputError(
            f"{image.meta['filename_or_obj']}: covers under a tenth of {reference.meta['filename_or_obj']} in world "
            "space. Register the sequences to each other first."
        )
    return resampled[:-1].as_subclass(torch.Tensor)

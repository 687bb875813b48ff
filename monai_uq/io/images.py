"""Reading one image, in any format and with checks, and comparing grids."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import ResampleToMatch
from nibabel.affines import voxel_sizes
from nibabel.orientations import aff2axcodes, axcodes2ornt, inv_ornt_aff, io_orientation

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.arrays import in_c_order, join_blocks, narrowest
from monai_uq.io.dicom import open_dicom
from monai_uq.io.fingerprints import FINGERPRINT_KEY, fingerprint, remember, remembered
from monai_uq.io.formats import (
    IMAGE_ENDINGS,
    SLICER_ENDING,
    UNREAD_ENDINGS,
    ImageHeader,
    ImageInMemory,
    PathLike,
    is_freesurfer,
    is_nifti,
    naming_damage,
)
from monai_uq.io.freesurfer import open_freesurfer
from monai_uq.io.itk_formats import open_itk
from monai_uq.io.limits import check_voxel_count, describe_spacing
from monai_uq.io.nifti import open_nifti
from monai_uq.io.pictures import is_picture, open_picture

VIEWER_AFFINE_KEY = "viewer_affine"
# Set on an image that is one phase of several, to its place from 0.
PHASE_KEY = "series_phase"
# Set on an image from memory, which has no file to say along how many axes its voxel size is known.
MEASURED_AXES_KEY = "measured_axes"
# Whether the file or the user has said where left, anterior and superior are.
ORIENTED_KEY = "is_oriented"


def has_image_ending(path: PathLike) -> bool:
    return str(path).lower().endswith(IMAGE_ENDINGS)


def has_unread_ending(path: PathLike) -> bool:
    return str(path).lower().endswith(UNREAD_ENDINGS)


def has_dicom_name(path: PathLike) -> bool:
    """Return whether a path is read as DICOM, whose files and folders may have any name but another format's."""
    return Path(path).is_dir() or not (has_image_ending(path) or has_unread_ending(path) or is_picture(path))


def is_image_file(path: Path) -> bool:
    """Return whether this is an image, and not one of the hidden ``._*`` companions that archives hold."""
    return path.is_file() and has_image_ending(path) and not path.name.startswith(".")


def image_stem(path: PathLike) -> str:
    """Return the file's name without its extension, dots within the name kept. A DICOM UID has no extension."""
    name, suffix = Path(path).name, Path(path).suffix
    if suffix[1:].isdecimal() or (not has_image_ending(path) and Path(path).is_dir()):
        return name
    known = (SLICER_ENDING, *IMAGE_ENDINGS, *UNREAD_ENDINGS)
    ending = next((ending for ending in known if name.lower().endswith(ending)), suffix)
    return name[: len(name) - len(ending)]


def open_image(path: PathLike) -> ImageHeader:
    """Return the header of a NIfTI, NRRD, MetaImage, MGZ or picture file, or of a DICOM series."""
    path = path if isinstance(path, ImageInMemory) else Path(path)
    with naming_damage(path):
        if isinstance(path, ImageInMemory):
            header = path.header
        elif not path.exists():
            raise InputError(f"{path}: no such file.")
        elif has_dicom_name(path):
            header = open_dicom(path)
        elif is_picture(path):
            header = open_picture(path)
        elif has_unread_ending(path):
            raise InputError(f"{path}: is in a format that is not read. Convert it to NIfTI, or move it away.")
        elif is_freesurfer(path):
            header = open_freesurfer(path)
        else:
            header = open_nifti(path) if is_nifti(path) else open_itk(path)
    shape, affine = header.grid.shape, header.grid.affine
    if min(*shape, header.volumes) < 1:
        raise InputError(f"{path}: has no voxels. Export or download it again.")
    if not np.isfinite(affine).all() or not abs(np.linalg.det(affine)) > 0.1 * header.grid.spacing.prod():
        raise InputError(
            f"{path}: its affine, {affine[:3].round(3).tolist()}, does not place it in space. Mend its header."
        )
    return header


def oriented_affine(grid: Grid, orientation: str | None) -> np.ndarray:
    """Return the grid's affine or, if its file gives no orientation, one whose axes run as ``orientation`` states."""
    if grid.is_oriented or orientation is None:
        return grid.affine
    affine = np.diag([0.0, 0, 0, 1])
    for axis, (world_axis, sign) in enumerate(parse_orientation(orientation)):
        affine[int(world_axis), axis] = sign * grid.spacing[axis]
    return affine


def parse_orientation(orientation: str) -> np.ndarray:
    """Return (3, 2): for each axis of the array, the RAS axis along which it runs, and the sign."""
    letters = str(orientation).upper()
    if len(letters) != 3 or not all(set(letters) & set(pair) for pair in ("LR", "AP", "SI")):
        raise InputError(
            f"orientation is {orientation!r}, but must say towards where each of the three axes runs, as RAS or LPS."
        )
    return axcodes2ornt(tuple(letters))


def read_image(path: PathLike, phase: int | None = None, orientation: str | None = None) -> MetaTensor:
    """Read an image, or one ``phase`` of it, as float32 (C, X, Y, Z) with its voxel-to-RAS affine in mm.

    ``orientation`` is that of a file which gives none.
    """
    return as_floats(read_compact(path, phase, orientation))


def read_compact(path: PathLike, phase: int | None = None, orientation: str | None = None) -> MetaTensor:
    """Read the same as :func:`read_image`, but as uint8 or int16 if it is such numbers, and in its file's layout.

    So the tensor is seldom contiguous.
    """
    header = open_image(path)
    grid = header.grid
    check_voxel_count(path, [*grid.shape, header.volumes] if header.volumes > 1 else grid.shape)
    if phase is None and header.in_time and header.volumes > 1:
        raise InputError(f"{path}: holds {header.volumes} phases, where one volume is needed. Keep the files of one.")
    if phase is not None and phase not in range(header.volumes):
        raise InputError(f"{path}: has no phase {phase!r}, but only 0 to {header.volumes - 1}.")
    with naming_damage(path):
        if header.blocks and phase is None:
            shape = (*grid.shape, header.volumes)
            array = join_blocks((require_real(block, path) for block in header.blocks()), math.prod(shape))
            array = array.reshape(shape, order="F")
        else:
            array = np.require(narrowest(require_real(header.read(phase), path)), requirements="W")
            # A transform that works in place must not change the user's own tensor.
            array = array.copy(order="K") if isinstance(path, ImageInMemory) else array
    if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
        count = np.count_nonzero(~np.isfinite(array))
        raise InputError(f"{path}: {count} voxels are NaN or infinite. Replace them with the background value.")
    return _placed(torch.from_numpy(array).movedim(-1, 0), grid, path, phase, orientation)


def as_floats(image: MetaTensor) -> MetaTensor:
    """Return an image (C, X, Y, Z) from :func:`read_compact` as contiguous float32."""
    return MetaTensor(torch.from_numpy(in_c_order(image.as_tensor().numpy(), np.float32)), meta=image.meta)


def read_scan(path: PathLike, phase: int | None = None) -> MetaTensor:
    """Read a case's first image as :func:`read_compact` does, with its fingerprint in its metadata."""
    image = read_compact(path, phase)
    image.meta[FINGERPRINT_KEY] = fingerprint(image)
    if not isinstance(path, ImageInMemory):
        remember(Path(path), phase, image.meta[FINGERPRINT_KEY])
    return image


def file_fingerprint(path: Path, phase: int | None = None) -> str:
    """Return the fingerprint of a file, or of one ``phase`` of it. It is read only if this process has not yet."""
    return remembered(path, phase) or read_scan(path, phase).meta[FINGERPRINT_KEY]


def require_real(values: np.ndarray, path: PathLike) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise InputError(f"{path}: holds complex numbers or colours. Save it with one real number a voxel.")
    return values


def blank_image(path: PathLike) -> MetaTensor:
    """Return zeros (1, X, Y, Z) with the grid and the metadata of an image. Only its header is read."""
    grid = open_image(path).grid
    check_voxel_count(path, grid.shape)
    return _placed(torch.zeros(()).expand(1, *grid.shape), grid, path)


def _placed(
    data: torch.Tensor, grid: Grid, path: PathLike, phase: int | None = None, orientation: str | None = None
) -> MetaTensor:
    """Return voxels (C, X, Y, Z) with the metadata of the file whose grid they lie on."""
    affine = oriented_affine(grid, orientation)
    meta = {
        "filename_or_obj": str(path),
        "original_affine": affine.copy(),
        "spatial_shape": np.array(grid.shape),
        "original_channel_dim": -1,
    }
    if phase is not None:
        meta[PHASE_KEY] = phase
    if isinstance(path, ImageInMemory):
        meta[MEASURED_AXES_KEY] = grid.measured_axes
    if grid.measured_axes == 3:
        meta[VIEWER_AFFINE_KEY] = grid.viewer_affine.copy()
        meta[ORIENTED_KEY] = grid.is_oriented or orientation is not None
    return MetaTensor(data, affine=torch.as_tensor(affine), meta=meta)


def read_channels(paths: Sequence[PathLike], phase: int | None = None) -> MetaTensor:
    """Read several files as the channels of one image (C, X, Y, Z), on the grid of the first."""
    return join_channels([as_floats(read_scan(paths[0], phase)), *(read_image(path, phase) for path in paths[1:])])


def join_channels(sequences: Sequence[MetaTensor]) -> MetaTensor:
    """Return several images as the channels of one, with the grid and the fingerprint of the first."""
    first, channels = sequences[0], [onto_grid(sequence, sequences[0], "bilinear") for sequence in sequences]
    scan = first.meta.get(FINGERPRINT_KEY) or fingerprint(first)
    return MetaTensor(torch.cat(channels) if channels[1:] else channels[0], meta={**first.meta, FINGERPRINT_KEY: scan})


def as_matrix(affine: np.ndarray | torch.Tensor, rank: int = 3) -> np.ndarray:
    """Return an affine of any size and on any device as a NumPy matrix of doubles for ``rank`` axes."""
    matrix = torch.as_tensor(affine).cpu().double().numpy()
    return matrix.copy() if matrix.shape == (rank + 1,) * 2 else np.asarray(to_affine_nd(rank, matrix))


def ras_axes(affine: np.ndarray) -> np.ndarray:
    """Return the array's axes that lie nearest to right, anterior and superior."""
    return np.argsort(io_orientation(affine)[:, 0])


def same_grid(first: MetaTensor, second: MetaTensor) -> bool:
    """Return whether two images have one shape, and their corners lie within a twentieth of a voxel of each other."""
    return first.shape[1:] == second.shape[1:] and grid_offset(first.affine, second.affine, first.shape[1:]) < 0.05


def grid_offset(first: torch.Tensor, second: torch.Tensor, shape: tuple[int, ...]) -> float:
    """Return the largest distance along an axis, in voxels, between a grid's corners as two affines place them."""
    rank = len(shape)
    matrices = [as_matrix(affine, rank) for affine in (first, second)]
    corners = np.array([[*(np.array(corner) * shape), 1] for corner in np.ndindex(*[2] * rank)]).T
    return float(np.abs(np.linalg.solve(matrices[0], matrices[1] @ corners) - corners).max())


def source_of(image: MetaTensor) -> str:
    """Return the path of the file that an image came from, or "The image" if it has none."""
    return str(image.meta.get("filename_or_obj", "The image"))


def describe_grid(image: MetaTensor) -> str:
    affine = np.asarray(image.affine)
    return (
        f"{'x'.join(map(str, image.shape[1:]))} voxels of {describe_spacing(voxel_sizes(affine))}"
        f", {''.join(aff2axcodes(affine))}, origin {affine[:3, 3].round(2).tolist()}"
    )


def turn_like(image: MetaTensor, affine: np.ndarray | torch.Tensor) -> MetaTensor:
    """Return an image (C, X, Y, Z) with its axes swapped and flipped to run most nearly along those of ``affine``."""
    own = as_matrix(image.affine)
    turn = io_orientation(np.linalg.solve(as_matrix(affine), own))
    if (turn == [[0, 1], [1, 1], [2, 1]]).all():
        return image
    flipped = image.as_tensor().flip((1 + np.flatnonzero(turn[:, 1] < 0)).tolist())
    values = flipped.permute(0, *(1 + turn[:, 0].argsort()).tolist()).contiguous()
    turned = torch.from_numpy(own @ inv_ornt_aff(turn, image.shape[1:]))
    return MetaTensor(values, meta={**image.meta, "affine": turned})


def onto_grid(image: MetaTensor, reference: MetaTensor, mode: str) -> torch.Tensor:
    """Return the values of ``image`` at the voxels of ``reference``, matched in world space; 0 where it has none."""
    if same_grid(turned := turn_like(image, reference.affine), reference):
        return turned.as_tensor()
    marked = MetaTensor(torch.cat([image.as_tensor(), torch.ones(1, *image.shape[1:])]), affine=image.affine)
    resampled = torch.Tensor(ResampleToMatch(mode=mode, padding_mode="zeros")(marked, reference))
    if resampled[-1].mean() < 0.1:
        raise InputError(
            f"{source_of(image)}: covers under a tenth of {source_of(reference)} in world "
            "space. Register the sequences to each other first."
        )
    return resampled[:-1].as_subclass(torch.Tensor)

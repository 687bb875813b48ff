"""Putting what was saved on one grid onto the voxels of its image."""

import itertools

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.formats import is_nifti
from monai_uq.io.images import VIEWER_AFFINE_KEY, describe_grid, open_image, same_grid, source_of, turn_like
from monai_uq.io.input_grid import input_grid
from monai_uq.io.pictures import is_picture


def blank_on(grid: Grid, source: PathLike) -> MetaTensor:
    """An image that stands for a file's grid."""
    meta = {"filename_or_obj": str(source), VIEWER_AFFINE_KEY: grid.viewer_affine}
    return MetaTensor(torch.zeros((), dtype=torch.uint8).expand(1, *grid.shape), torch.from_numpy(grid.affine), meta)


def blank_like(path: PathLike) -> MetaTensor:
    """The same from a file's header alone."""
    return blank_on(open_image(path).grid, path)


def in_frame_of(label: MetaTensor, image: MetaTensor) -> MetaTensor | None:
    """``label`` with the axes and affine of ``image``, if it covers the same voxels; otherwise None.

    Where a header holds two matrices, the program that saved the label may have taken either.
    """
    for label_affine, image_affine in itertools.product(_frames(label), _frames(image)):
        turned = turn_like(MetaTensor(label.as_tensor(), affine=label_affine), image_affine)
        if same_grid(turned, MetaTensor(image.as_tensor(), affine=image_affine)):
            return MetaTensor(turned.as_tensor(), meta={**label.meta, "affine": image.affine})
    return None


def place_on(stored: MetaTensor, image: MetaTensor, order: int) -> np.ndarray:
    """The values (C, X, Y, Z) at the image's voxels, matched in world space, and 0 beyond what was saved.

    Args:
        order: of the interpolation; 0 for labels.
    """
    _refuse_lost_geometry(stored, image)
    if not (is_measured(image) and is_measured(stored)):
        if stored.shape[1:] != image.shape[1:]:
            raise InputError(
                f"{source_of(stored)}: has the size {tuple(stored.shape[1:])}, but {source_of(image)} has "
                f"{tuple(image.shape[1:])}, and no voxel size says how they fit. Save it at the image's size."
            )
        return stored.numpy()
    return resample_onto(stored, image, order)


def resample_onto(stored: MetaTensor, image: MetaTensor, order: int) -> np.ndarray:
    """As :func:`place_on`, for a file whose affine can be trusted."""
    same_voxels = in_frame_of(stored, image)
    if same_voxels is not None:
        return same_voxels.numpy()
    to_stored, channels = _to_stored(stored, image), stored.numpy()
    _require_overlap(stored, image, np.linalg.inv(to_stored))
    options = {"matrix": to_stored, "output_shape": image.shape[1:]}
    if order == 0:
        return np.stack([ndimage.affine_transform(part, order=0, mode="grid-constant", **options) for part in channels])
    covered = ndimage.affine_transform(np.ones(channels.shape[1:], np.uint8), order=0, mode="grid-constant", **options)
    return np.stack(
        [ndimage.affine_transform(channel, order=order, mode="nearest", **options) * covered for channel in channels]
    )


def is_measured(image: MetaTensor) -> bool:
    """Whether its file gives a voxel size."""
    return not is_picture(source_of(image)) and bool(input_grid(image).measured_axes)


def _frames(image: MetaTensor) -> list[torch.Tensor]:
    return [image.affine, torch.as_tensor(image.meta.get(VIEWER_AFFINE_KEY, image.affine))]


def _to_stored(stored: MetaTensor, image: MetaTensor) -> np.ndarray:
    """4 x 4, from the image's voxels to the file's. Only NIfTI is also saved by programs that are not built on ITK."""
    frames = _frames(image) if is_nifti(source_of(stored)) else _frames(image)[::-1]
    matrices = [np.linalg.solve(stored.affine.cpu().numpy(), frame.cpu().numpy()) for frame in frames]
    crops = (matrix for matrix in matrices if np.allclose(matrix, matrix.round(), atol=1e-3))
    return next(crops, matrices[0])


def _refuse_lost_geometry(stored: MetaTensor, image: MetaTensor) -> None:
    """An array that was saved without its image's affine would be resampled to somewhere else."""
    affine = stored.affine.numpy()
    is_default = np.array_equal(np.abs(affine), np.eye(4)) and not np.allclose(affine, image.affine, atol=1e-3)
    if is_default and stored.shape[1:] == image.shape[1:] and in_frame_of(stored, image) is None:
        raise InputError(
            f"{source_of(stored)}: has its image's size, but an identity matrix for its affine, so it does not say "
            f"where it lies. Save it with the affine of {source_of(image)}."
        )


def _require_overlap(stored: MetaTensor, image: MetaTensor, to_image: np.ndarray) -> None:
    """Most of what it marks, or else of its grid, must lie in the image."""
    marked = np.flatnonzero(stored.numpy().max(axis=0) > 0.5)
    voxels = marked if len(marked) else np.arange(0, stored.shape[1:].numel(), 97)
    places = apply_affine(
        to_image, np.transpose(np.unravel_index(voxels[:: 1 + len(voxels) // 10_000], stored.shape[1:]))
    )
    if ((places > -1) & (places < image.shape[1:])).all(axis=1).mean() <= (0.5 if len(marked) else 0):
        raise InputError(
            f"{source_of(stored)}: lies outside its image in world space ({describe_grid(stored)}, but "
            f"{source_of(image)} has {describe_grid(image)}). Save it with the image's affine, or check its name."
        )

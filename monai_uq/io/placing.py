"""Putting what was saved on one grid onto the voxels of its image."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import apply_affine
from scipy import ndimage

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.axis_interpolation import interpolate_by_axis
from monai_uq.io.formats import PathLike, is_nifti
from monai_uq.io.images import VIEWER_AFFINE_KEY, describe_grid, open_image, same_grid, source_of, turn_like
from monai_uq.io.input_grid import input_grid
from monai_uq.io.pictures import is_picture

# In voxels. It decides a place halfway between two, which the last bit of a header would otherwise.
_TIE_BREAK = 1e-3
# A prediction that covers less of its image has not looked at it.
_MIN_COVERAGE = 0.05


def blank_on(grid: Grid, source: PathLike) -> MetaTensor:
    """Return an image that stands for a file's grid."""
    meta = {"filename_or_obj": str(source), VIEWER_AFFINE_KEY: grid.viewer_affine}
    return MetaTensor(torch.zeros((), dtype=torch.uint8).expand(1, *grid.shape), torch.from_numpy(grid.affine), meta)


def blank_like(path: PathLike) -> MetaTensor:
    """Return an image that stands for a file's grid, from its header alone."""
    return blank_on(open_image(path).grid, path)


def in_frame_of(label: MetaTensor, image: MetaTensor) -> MetaTensor | None:
    """Return ``label`` with the axes and affine of ``image`` if it covers the same voxels, or else None.

    Where a header holds two matrices, the program that saved the label may have taken either.
    """
    for label_affine, image_affine in itertools.product(_frames(label), _frames(image)):
        turned = turn_like(MetaTensor(label.as_tensor(), affine=label_affine), image_affine)
        if same_grid(turned, MetaTensor(image.as_tensor(), affine=image_affine)):
            return MetaTensor(turned.as_tensor(), meta={**label.meta, "affine": image.affine})
    return None


def place_on(stored: MetaTensor, image: MetaTensor, order: int, is_in_part: bool = False) -> np.ndarray:
    """Return the values (C, X, Y, Z) at the image's voxels, matched in world space, and 0 beyond what was saved.

    Args:
        order: of the interpolation; 0 for labels.
        is_in_part: whether these are only some of a prediction's channels, which may rightly mark nothing in the image.
    """
    _refuse_lost_geometry(stored, image)
    if not (is_measured(image) and is_measured(stored)):
        if stored.shape[1:] != image.shape[1:]:
            raise InputError(
                f"{source_of(stored)}: has the size {tuple(stored.shape[1:])}, but {source_of(image)} has "
                f"{tuple(image.shape[1:])}, and no voxel size says how they fit. Save it at the image's size."
            )
        return stored.numpy()
    if (same_voxels := in_frame_of(stored, image)) is not None:
        return same_voxels.numpy()
    shares = _covered_shares(stored, image)
    is_one_slice = min(stored.shape[1:]) == 1 < min(image.shape[1:])
    # A crop round a small structure may be one slice thick too, but is neither 2D nor as wide as the scan.
    if is_one_slice and (input_grid(stored).measured_axes < 3 or np.sort(shares)[1] > 0.9):
        raise InputError(
            f"{source_of(stored)}: is one slice ({describe_grid(stored)}), but {source_of(image)} is a volume "
            f"({describe_grid(image)}). Save the predictions of all its slices as one volume."
        )
    if is_in_part:
        return _interpolate(stored, image, order)
    placed = resample_onto(stored, image, order)
    if shares.prod() < _MIN_COVERAGE and stored.max() > 0.5 and not placed.any():
        raise _covers_too_little(stored, image)
    return placed


def require_coverage(paths: Sequence[PathLike], image: MetaTensor) -> None:
    """Refuse empty predictions that cover next to none of their image, since they do not show that it holds nothing."""
    grids = [grid for grid in map(blank_like, paths) if is_measured(grid) and is_measured(image)]
    if grids and all(_covered_shares(grid, image).prod() < _MIN_COVERAGE for grid in grids):
        raise _covers_too_little(grids[0], image)


def resample_onto(stored: MetaTensor, image: MetaTensor, order: int) -> np.ndarray:
    """Return the values at the image's voxels, as :func:`place_on` does, of a file whose affine can be trusted."""
    if (same_voxels := in_frame_of(stored, image)) is not None:
        return same_voxels.numpy()
    _require_overlap(stored, image, np.linalg.inv(_to_stored(stored, image)))
    return _interpolate(stored, image, order)


def _interpolate(stored: MetaTensor, image: MetaTensor, order: int) -> np.ndarray:
    to_stored, channels = _to_stored(stored, image), stored.numpy()
    drifts = np.abs(to_stored[:3, :3]) * image.shape[1:]
    if order == 1 and stored.is_floating_point() and (np.count_nonzero(drifts > _TIE_BREAK, axis=1) == 1).all():
        return _interpolate_parallel_axes(stored.as_tensor(), to_stored, drifts.argmax(axis=1), image.shape[1:])
    to_nearest = to_stored + _TIE_BREAK * np.outer([1, 1, 1, 0], [0, 0, 0, 1])
    nearest = {"matrix": to_nearest, "output_shape": image.shape[1:], "order": 0, "mode": "grid-constant"}
    options = {"matrix": to_stored, "output_shape": image.shape[1:]}
    if order == 0:
        return np.stack([ndimage.affine_transform(part, **nearest) for part in channels])
    covered = ndimage.affine_transform(np.ones(channels.shape[1:], np.uint8), **nearest)
    return np.stack(
        [ndimage.affine_transform(channel, order=order, mode="nearest", **options) * covered for channel in channels]
    )


def _interpolate_parallel_axes(
    channels: torch.Tensor, to_stored: np.ndarray, image_axes: np.ndarray, shape: Sequence[int]
) -> np.ndarray:
    """Interpolate linearly, ten times as fast, where each of the file's axes runs along one of the ``image_axes``."""
    positions = [row[axis] * np.arange(shape[axis]) + row[3] for row, axis in zip(to_stored, image_axes, strict=False)]
    placed = interpolate_by_axis(channels, list(map(torch.from_numpy, positions))).numpy()
    for axis, along in enumerate(positions, start=1):
        is_beyond = np.abs(along + _TIE_BREAK - (channels.shape[axis] - 1) / 2) > channels.shape[axis] / 2
        if is_beyond.any():
            placed = placed.copy(order="K") if np.may_share_memory(placed, channels.numpy()) else placed
            placed.swapaxes(0, axis)[is_beyond] = 0
    return placed.transpose(0, *(1 + image_axes.argsort()))


def is_measured(image: MetaTensor) -> bool:
    """Return whether an image's file gives a voxel size."""
    return not is_picture(source_of(image)) and bool(input_grid(image).measured_axes)


def _frames(image: MetaTensor) -> list[torch.Tensor]:
    """Return an image's two matrices: ours, and the one that ITK takes."""
    return [image.affine, torch.as_tensor(image.meta.get(VIEWER_AFFINE_KEY, image.affine))]


def _to_stored(stored: MetaTensor, image: MetaTensor) -> np.ndarray:
    """Return the matrix from the image's voxels to the file's. All formats but NIfTI are saved in ITK's world."""
    frames = _frames(image) if is_nifti(source_of(stored)) else _frames(image)[::-1]
    matrices = [np.linalg.solve(stored.affine.cpu().numpy(), frame.cpu().numpy()) for frame in frames]
    crops = (matrix for matrix in matrices if np.allclose(matrix, matrix.round(), atol=1e-3))
    return next(crops, matrices[0])


def _covered_shares(stored: MetaTensor, image: MetaTensor) -> np.ndarray:
    """Return the share (3,) of each of the image's axes that the file's grid spans."""
    if in_frame_of(stored, image) is not None:
        return np.ones(3)
    corners = np.array(list(np.ndindex(2, 2, 2))) * stored.shape[1:] - 0.5
    places = apply_affine(np.linalg.inv(_to_stored(stored, image)), corners) + 0.5
    return np.ptp((places / image.shape[1:]).clip(0, 1), axis=0)


def _covers_too_little(stored: MetaTensor, image: MetaTensor) -> InputError:
    return InputError(
        f"{source_of(stored)}: covers {_covered_shares(stored, image).prod():.1%} of its image and marks nothing there "
        f"({describe_grid(stored)}, but {source_of(image)} has {describe_grid(image)}). Check its affine and its unit. "
        "If the rest of the scan is empty too, save it on the image's grid."
    )


def _refuse_lost_geometry(stored: MetaTensor, image: MetaTensor) -> None:
    """Refuse an array that was saved without its image's affine, and would be resampled to somewhere else."""
    affine = stored.affine.numpy()
    is_default = np.array_equal(np.abs(affine), np.eye(4)) and not np.allclose(affine, image.affine, atol=1e-3)
    if not is_default or in_frame_of(stored, image) is not None:
        return
    # The matrix may be true of a crop with the image's own voxels, or of the whole image at 1 mm.
    is_crop = np.allclose(affine[:3, :3], image.affine[:3, :3], atol=1e-3)
    is_misplaced = not is_crop and is_measured(image) and _covered_shares(stored, image).prod() < 0.8
    if stored.shape[1:] == image.shape[1:] or is_misplaced:
        raise InputError(
            f"{source_of(stored)}: has an identity matrix for its affine, so it does not say where it lies. Save it "
            f"with the affine of {source_of(image)}."
        )


def _require_overlap(stored: MetaTensor, image: MetaTensor, to_image: np.ndarray) -> None:
    """Refuse a file unless most of what it marks lies in the image or, if it is empty, one grid mostly in the other."""
    marked = np.flatnonzero(stored.numpy().max(axis=0) > 0.5)
    if len(marked):
        indices = np.transpose(np.unravel_index(marked[:: 1 + len(marked) // 10_000], stored.shape[1:]))
        places = apply_affine(to_image, indices)
        share = ((places > -1) & (places < image.shape[1:])).all(axis=1).mean()
    else:
        share = max(_covered_shares(stored, image).prod(), _covered_shares(image, stored).prod())
    if share <= 0.5:
        raise InputError(
            f"{source_of(stored)}: lies outside its image in world space ({describe_grid(stored)}, but "
            f"{source_of(image)} has {describe_grid(image)}). Save it with the image's affine, or check its name."
        )

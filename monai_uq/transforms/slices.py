"""Turning a stack of slices, and resampling and cropping it within their planes."""

import zlib
from typing import get_args

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from monai.utils import look_up_option
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from torch.nn import functional

from monai_uq.base.errors import InputError
from monai_uq.inferers.short_axis import crop_slices
from monai_uq.io.images import describe_grid, turn_like
from monai_uq.io.limits import check_resampling
from monai_uq.training.shape_patches import CentreOn, middle_slices
from monai_uq.upstream.untyped import Item, NewItem

_MIN_VENTRICLE_MM = 30
_ROUNDING = 1 + 5e-7
# In RAS. Both leave a stack in LPS as it is, and their uneven parts keep a grid at 45 degrees from tying.
_TOWARDS_BASE, _TOWARDS_LEFT = np.array([1, -0.8, 0.7]), np.array([-1, -0.6, 0.1])


class OrientStackd(MapTransform):
    """Swap and flip the axes of a short-axis stack (C, X, Y, Z), so that it does not matter how it was stored.

    The slices come last and run from the apex to the base, the first axis runs to the patient's left, and the axes
    are right-handed. ``Orientationd`` cannot do this, since the heart's long axis is near none of the body's.

    Args:
        keys: MetaTensors on one grid.
    """

    def __call__(self, data: Item) -> NewItem:
        standard = _standard_axes(data[self.first_key(dict(data))].affine.cpu().numpy())
        return {**data, **{key: turn_like(data[key], standard) for key in self.key_iterator(data)}}


class SliceSpacingd(MapTransform):
    """Resample each slice of (C, X, Y, Z) to square pixels. Slices never mix, even in a sheared stack.

    Args:
        keys: MetaTensors on one grid.
        pixel_size: in mm.
    """

    def __init__(self, keys: KeysCollection, pixel_size: float) -> None:
        super().__init__(keys)
        self.pixel_size = pixel_size

    def __call__(self, data: Item) -> NewItem:
        return {**data, **{key: self._resample(data[key]) for key in self.key_iterator(data)}}

    def _resample(self, stack: MetaTensor) -> MetaTensor:
        spacing = voxel_sizes(stack.affine.cpu().numpy())
        if _slice_axis(spacing) != 2:
            raise InputError(
                f"{stack.meta['filename_or_obj']}: has {describe_grid(stack)}, so its slices do not lie along the "
                "third axis. Save the short-axis stack with the slices last, as the scanner does."
            )
        if np.allclose(spacing, 1) and stack.shape[3] < _MIN_VENTRICLE_MM:
            raise InputError(
                f"{stack.meta['filename_or_obj']}: has {describe_grid(stack)}, too thin for a ventricle, so its voxel "
                "size was probably lost. Restore it: ACDC's files keep it in pixdim, and not in nibabel's affine."
            )
        source, copies = stack.meta.get("filename_or_obj", "The stack"), len(stack) * stack.shape[3]
        check_resampling(source, stack.shape[1:3], spacing[:2], np.full(2, self.pixel_size), copies)
        zoom = spacing[:2] / self.pixel_size
        # Torch rounds sizes down, so the last digit of a pixel size, which differs by format, could cost a pixel.
        sizes = zoom * stack.shape[1:3]
        zoom = np.where(np.floor(sizes * _ROUNDING) > sizes, zoom * _ROUNDING, zoom)
        slices = stack.as_tensor().permute(3, 0, 1, 2)
        # Torch copies an axis that would gain less than one pixel, whatever the factor, so that takes two steps.
        gain = np.array(slices.shape[2:]) * (zoom - 1)
        for factors in [(2.0, 2.0), zoom / 2] if ((gain > 0.01) & (gain < 1)).any() else [zoom]:
            # With the factors given and not recomputed, the pixels have exactly this size, and the corner stays.
            slices = functional.interpolate(slices, scale_factor=tuple(factors), mode="bilinear", antialias=True)
        to_old = from_matvec(np.diag([*1 / zoom, 1]), [*(1 / zoom - 1) / 2, 0])
        return _on_grid(slices, stack, to_old)


class CropFieldd(Transform):
    """Cut the "image" of a labelled stack down to the task of Tóthová et al.: a square field in the middle slices.

    Args:
        field_size: in pixels.
        mid_slices: number of slices kept, from the middle of the true ventricle.
        centre_on: the true "shape", or the whole "image".
        max_shift: the field lies up to this many pixels off, by an amount that the case's name fixes.
    """

    def __init__(self, field_size: int, mid_slices: int, centre_on: CentreOn = "shape", max_shift: float = 0) -> None:
        self.field_size = field_size
        self.mid_slices = mid_slices
        self.centre_on = look_up_option(centre_on, get_args(CentreOn))
        self.max_shift = max_shift

    def __call__(self, data: Item) -> NewItem:
        image = data["image"]
        if "presence" not in data or not (data["presence"] == 1).any():
            raise InputError(
                f"{image.meta['filename_or_obj']}: has no true contours to place the field by. Use the field "
                "overlays with evaluate.json and labelled cases, or leave them out."
            )
        kept = middle_slices(data["presence"].numpy(), self.mid_slices)
        centre = (np.array(image.shape[1:3]) - 1) / 2
        if self.centre_on == "shape":
            centre = np.nanmean(apply_affine(np.linalg.inv(image.affine), data["vertices"][kept]), axis=(0, 1))[:2]
        shift = np.random.default_rng(zlib.crc32(data["case"].encode())).uniform(-1, 1, 2) * self.max_shift
        slices, corner = crop_slices(image.as_tensor().permute(3, 0, 1, 2)[kept], centre + shift, self.field_size)
        return {**data, "image": _on_grid(slices, image, from_matvec(np.eye(3), np.array([*corner, kept[0]])))}


def _slice_axis(spacing: np.ndarray) -> int:
    """Return the axis of clearly thicker voxels, or else the third."""
    return int(spacing.argmax()) if spacing.max() > 1.5 * np.median(spacing) else 2


def _standard_axes(affine: np.ndarray) -> np.ndarray:
    """Return ``affine`` with its columns in the order and directions of :class:`OrientStackd`."""
    spacing = voxel_sizes(affine)
    in_plane = list((affine[:3, :3] / spacing).T)
    across = in_plane.pop(_slice_axis(spacing))
    first, second = sorted(in_plane, key=lambda axis: -abs(axis @ _TOWARDS_LEFT))
    first, across = first * np.copysign(1, first @ _TOWARDS_LEFT), across * np.copysign(1, across @ _TOWARDS_BASE)
    return from_matvec(np.column_stack([first, second * np.sign(np.linalg.det([first, second, across])), across]))


def _on_grid(slices: torch.Tensor, source: MetaTensor, to_source: np.ndarray) -> MetaTensor:
    meta = {**source.meta, "affine": source.affine @ torch.from_numpy(to_source).double()}
    return MetaTensor(slices.permute(1, 2, 3, 0).contiguous(), meta=meta)

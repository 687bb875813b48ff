"""From the network's grid back to the input's, without undoing anything that was done to the intensities."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from functools import cached_property

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import (
    Compose,
    InvertibleTransform,
    NormalizeIntensity,
    NormalizeIntensityd,
    Spacing,
    Spacingd,
    SpatialResample,
)
from monai.utils import TraceKeys

from monai_uq.base.errors import InputError
from monai_uq.io.images import grid_offset, source_of, turn_like
from monai_uq.io.input_grid import affine_of, loaded_affine
from monai_uq.io.pictures import ROWS_FIRST_KEY
from monai_uq.prediction.axis_resampling import AxisByAxis
from monai_uq.prediction.loaded_grid import mend_loaded_grid
from monai_uq.prediction.maps import INVERTED_KEY, MapKind, is_out_of_memory, tagged
from monai_uq.prediction.own_steps import (
    Movement,
    explain_lost_metadata,
    find_moving_steps,
    inverse_of,
    is_loader,
    keys_along,
    name_step,
    run_step,
)
from monai_uq.upstream.untyped import Item

_GEOMETRY_MODULES = ("monai.transforms.spatial", "monai.transforms.croppad")
_PROBE_VALUE = 0.37
# Resampling in double precision takes 70 bytes a voxel. Single precision places a voxel to within 0.0002 of its size.
_MAX_VOXELS_IN_DOUBLE = 1 << 23


class HistoryError(InputError):
    """The image's recorded steps do not lead back to its file. Its affine may still."""


class WayBack:
    """The way back of one image, through the steps that its preprocessing has recorded.

    Args:
        preprocessing: the very object that preprocessed it.
        item: holds the preprocessed image, not batched, under ``key``.
    """

    def __init__(self, preprocessing: Callable | None, item: Item, key: Hashable = "image") -> None:
        self.image, self.key, self.steps = item[key], key, steps_of(preprocessing)
        if not isinstance(self.image, MetaTensor) and any(map(is_loader, self.steps)):
            raise explain_lost_metadata(self.steps, item.get("case", f"The item's {key!r}"))
        if not isinstance(self.image, MetaTensor) or self.image.is_batch:
            raise InputError(f"{key!r} must be one preprocessed MetaTensor. Decollate the batch first.")
        self._keys = keys_along(self.steps, key)
        self.has_rows_first = mend_loaded_grid(self.steps, self.image, self._keys)
        self.moving_steps = find_moving_steps(self.steps, item, key)

    def require_complete(self) -> None:
        """Refuse now if the way does not end on the file's grid."""
        _ = self.coverage

    @cached_property
    def coverage(self) -> MetaTensor:
        """Return a map (1, *input's spatial) that is 1 where the network has seen the input, and 0 where not."""
        ones = torch.ones(1, *self.image.shape[1:])
        moved = self.resample(ones)
        if bool((moved.as_tensor() == 1).all()):
            # As is usual. One value then does for the whole scan.
            return MetaTensor(torch.ones(()).expand(moved.shape)).copy_meta_from(moved)
        return moved

    @cached_property
    def changes_nothing(self) -> bool:
        """Return whether the network's grid is the input's."""
        has_moved = self.moving_steps or self.coverage.shape[1:] != self.image.shape[1:] or self.coverage.min() < 1
        return not has_moved and np.allclose(affine_of(self.coverage), affine_of(self.image), atol=1e-6, rtol=0)

    @cached_property
    def interpolates(self) -> bool:
        """Return False if the network's voxels are the input's, though they may be flipped, transposed or cropped."""
        to_input = np.linalg.solve(affine_of(self.coverage), affine_of(self.image))
        is_whole = np.allclose(to_input, to_input.round(), atol=1e-4, rtol=0)
        return bool(self.moving_steps) or not (is_whole and np.abs(to_input[:3, :3].round()).sum() == 3)

    def positions(self) -> Iterator[torch.Tensor]:
        """Yield, for each axis of the network's grid, where each voxel (*input's spatial) lies along it.

        The indices themselves are moved, since MONAI's modes shift the grid in several ways.
        """
        axes = [torch.arange(size, dtype=torch.float32) for size in self.image.shape[1:]]
        for indices in torch.meshgrid(*axes, indexing="ij"):
            moved = self.resample(indices[None].contiguous()).as_tensor()[0]
            yield moved.div_(self.coverage.as_tensor()[0].clamp(min=1e-6))

    @cached_property
    def input_voxels_in_one(self) -> float:
        """Return how many of the input's voxels make one of the network's, measured by moving the image's middle."""
        middle = torch.zeros(1, *self.image.shape[1:])
        middle[(slice(None), *(slice(size // 4, size - size // 4) for size in middle.shape[1:]))] = 1
        return float(self.resample(middle).as_tensor().sum(dtype=torch.float64) / middle.sum(dtype=torch.float64))

    def move(self, map_: torch.Tensor, kind: MapKind) -> MetaTensor:
        """Return a map (K, *spatial) on the input's grid. Space that was cropped away becomes certain background."""
        values = map_.as_subclass(torch.Tensor)
        if kind in ("softmax", "sigmoid") and (values.min() < 0 or values.max() > 1 + 1e-3):
            raise InputError(f"A {kind} map must hold probabilities, not logits. Apply the activation first.")
        if kind == "label":
            nearest = self.nearest_voxels
            indices = nearest.as_tensor()[0].to(values.device)
            return tagged(values.flatten(1)[:, indices.clamp(min=0)] * (indices >= 0), nearest, kind)
        # Inverses fill with 0. Leaving the background out and restoring it as the remainder fills it with 1.
        moved = self.resample(values[1:] if kind == "softmax" else values)
        values = moved.as_tensor()
        if kind == "softmax":
            values = torch.cat([1 - values.sum(dim=0, keepdim=True), values])
        return tagged(values.clamp(0, 1 if kind in ("softmax", "sigmoid") else None), moved, kind)

    @cached_property
    def nearest_voxels(self) -> MetaTensor:
        """Return the flat index of the network's nearest voxel (1, *input's spatial), or -1 where cropped away."""
        shape, coverage = self.image.shape[1:], self.coverage.as_tensor()[0]
        flat = torch.zeros(coverage.shape, dtype=torch.int32 if shape.numel() < 2**31 else torch.long)
        for size, position in zip(shape, self.positions(), strict=True):
            flat.mul_(size).add_(position.round_().clamp_(0, size - 1).to(flat.dtype))
        return tagged(flat.masked_fill_(coverage < 0.5, -1)[None], self.coverage, "label")

    def resample(self, values: torch.Tensor) -> MetaTensor:
        """Return any values (C, *spatial) on the input's grid, interpolated linearly, and 0 where it was cropped."""
        moved = self._resample(values.float())
        moved.meta |= {INVERTED_KEY: True, ROWS_FIRST_KEY: self.has_rows_first}
        return moved

    def _resample(self, values: torch.Tensor) -> MetaTensor:
        moving = MetaTensor(values).copy_meta_from(self.image)
        moving.applied_operations = [_with_linear_mode(operation) for operation in self.image.applied_operations]
        for position, step in reversed(list(enumerate(self.steps))):
            try:
                moving = self._undo(step, position, moving)
            except (RuntimeError, IndexError, ValueError) as error:
                if isinstance(error, InputError) or is_out_of_memory(error):
                    raise
                raise HistoryError(
                    f"{source_of(moving)}: {name_step(step, position)} cannot be undone ({error}). Give "
                    "the very object that preprocessed the image. ToTensord erases its history: use EnsureTyped."
                ) from error
        if moving.meta.get("as_closest_canonical"):
            # The reader has turned it, and keeps no record of that but the affine.
            turned = turn_like(moving, loaded_affine(moving))
            moving = MetaTensor(turned.as_tensor(), meta=moving.meta | {"affine": turned.affine})
        _place_on_original_grid(moving)
        return moving

    def _undo(self, step: Callable, position: int, moving: MetaTensor) -> MetaTensor:
        key = self._keys[position]
        if self.moving_steps.get(position) is Movement.RECORDED_IN_THE_AFFINE:
            raise HistoryError(
                f"{source_of(moving)}: {name_step(step, position)} moves the voxels and has no inverse, so the maps "
                "cannot be put back. Make MONAI's spatial transforms steps of their own."
            )
        if position in self.moving_steps:
            inverse = inverse_of(step, key)
            assert inverse
            if not _keeps_values(inverse(self._constant_like(moving))):
                raise InputError(
                    f"{source_of(moving)}: the inverse of {name_step(step, position)} changes both the places and the "
                    "values, which would spoil the maps. Split it into two steps."
                )
            return _require_metadata(inverse(moving))
        if not isinstance(step, InvertibleTransform) or key not in getattr(step, "keys", [key]):
            return moving
        if type(step).__module__.startswith(_GEOMETRY_MODULES):
            with AxisByAxis() if type(step) in (Spacing, Spacingd) else nullcontext():
                return _require_metadata(run_step(step.inverse, moving, key))
        # Any other step may move voxels or change values. A constant image shows which.
        probe = self._constant_like(moving)
        probed = run_step(step.inverse, probe, key)
        if not isinstance(step, NormalizeIntensity | NormalizeIntensityd) and _keeps_values(probed):
            return _require_metadata(run_step(step.inverse, moving, key))
        moving.applied_operations = (probed if isinstance(probed, MetaTensor) else probe).applied_operations
        return moving

    def _constant_like(self, moving: MetaTensor) -> MetaTensor:
        probe = MetaTensor(torch.full((len(self.image), *moving.shape[1:]), _PROBE_VALUE)).copy_meta_from(moving)
        probe.applied_operations = deepcopy(moving.applied_operations)
        return probe


class WayBackByAffine(WayBack):
    """The way back of an image whose history is lost: from its affine to the file's, as ``SaveImaged`` goes."""

    def _resample(self, values: torch.Tensor) -> MetaTensor:
        meta = self.image.meta
        grid = {"dst_affine": meta["original_affine"], "spatial_size": [int(size) for size in meta["spatial_shape"]]}
        moved, coverage = (
            SpatialResample(padding_mode=padding)(MetaTensor(part, meta=dict(meta)), **grid).as_subclass(torch.Tensor)
            for part, padding in ((values, "border"), (torch.ones_like(values[:1]), "zeros"))
        )
        placed = MetaTensor(moved * (coverage > 0.01), meta=dict(meta))
        placed.affine = torch.as_tensor(grid["dst_affine"]).double()
        return placed


class WayBackByBox(WayBack):
    """The way back of an image that was cropped to a box of its file and then resized.

    Args:
        image: (C, *spatial) on the network's grid, with its affine and the file's metadata.
        box: in the file's voxels.
        nearest_axis: an axis of thick slices, along which nothing is interpolated.
    """

    def __init__(
        self, image: MetaTensor, box: tuple[slice, ...] | None = None, nearest_axis: int | None = None
    ) -> None:
        super().__init__(None, {"image": image})
        self.box = box or tuple(slice(0, size) for size in image.shape[1:])
        self.nearest_axis = nearest_axis

    def _resample(self, values: torch.Tensor) -> MetaTensor:
        size = [side.stop - side.start for side in self.box]
        smooth = [values.shape[1 + axis] if axis == self.nearest_axis else side for axis, side in enumerate(size)]
        for target, mode in ((smooth, "trilinear"), (size, "nearest-exact")):
            if list(values.shape[1:]) != target:
                values = torch.nn.functional.interpolate(values[None], target, mode=mode)[0]
        meta = self.image.meta
        whole = values.new_zeros(len(values), *map(int, meta["spatial_shape"]))
        whole[(slice(None), *self.box)] = values
        return MetaTensor(whole, meta={**meta, "affine": torch.as_tensor(meta["original_affine"]).double()})


def steps_of(transform: Callable | None) -> list[Callable]:
    if type(transform) is Compose:
        return list(transform.flatten().transforms)
    return [] if transform is None else [transform]


def _require_metadata(inverted: object) -> MetaTensor:
    if not isinstance(inverted, MetaTensor):
        raise ValueError(f"its inverse gives a {type(inverted).__name__}, which has no metadata")
    return inverted


def _keeps_values(inverted_probe: object) -> bool:
    return isinstance(inverted_probe, MetaTensor) and bool(abs(inverted_probe.max() - _PROBE_VALUE) < 1e-5)


def _with_linear_mode(operation: Mapping) -> dict:
    """Return a copy of a recorded operation whose inverse neither overshoots nor smears the map's edge outwards."""
    info = {
        key: _with_linear_mode(value) if isinstance(value, Mapping) and TraceKeys.CLASS_NAME in value else value
        for key, value in operation.get(TraceKeys.EXTRA_INFO, {}).items()
    }
    if "mode" in info and "padding_mode" in info:
        info["mode"] = "bilinear"
        # Spacing covers the whole image, but its rounded shape can end just short of the last voxel.
        info["padding_mode"] = "border" if operation[TraceKeys.CLASS_NAME] == "SpatialResample" else "zeros"
        if "dtype" in info and math.prod(operation[TraceKeys.ORIG_SIZE]) > _MAX_VOXELS_IN_DOUBLE:
            info["dtype"] = "float32"
    elif "mode" in info and "align_corners" in info:
        info["mode"] = "bilinear"
    return {**operation, TraceKeys.EXTRA_INFO: info}


def _place_on_original_grid(map_: MetaTensor) -> None:
    """Check that the map is back where the image was loaded, and remove the rounding errors from its affine."""
    shape = tuple(map_.shape[1:])
    loaded_shape = tuple(int(size) for size in map_.meta.get("spatial_shape", shape))
    loaded_affine = torch.as_tensor(map_.meta.get("original_affine", map_.affine))
    # A single slice may have lost its last axis.
    if loaded_shape not in (shape, (*shape, 1)) or grid_offset(loaded_affine, map_.affine, shape) > 0.05:
        raise HistoryError(
            f"{source_of(map_)}: undoing the preprocessing gives a grid of {shape} that is not the file's own, "
            f"{loaded_shape}. Give the whole preprocessing, and use only invertible spatial steps in it."
        )
    map_.affine = loaded_affine.double()

"""Bringing maps back to the input's grid, without undoing anything that was done to its intensities."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from typing import Any, get_args

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import (
    Compose,
    InvertibleTransform,
    MapTransform,
    NormalizeIntensity,
    NormalizeIntensityd,
    SpatialResample,
    allow_missing_keys_mode,
)
from monai.utils import TraceKeys, ensure_tuple_rep, look_up_option

from monai_uq.base.errors import InputError
from monai_uq.io.images import grid_offset
from monai_uq.transforms.maps import KIND_KEY, SOURCE_KEY, MapKind, tagged

_GEOMETRY_MODULES = ("monai.transforms.spatial", "monai.transforms.croppad")
_PROBE_VALUE = 0.37


class InvertGeometryd(MapTransform):
    """Undo the crops, pads, flips and resampling of the preprocessing, for probabilities, variances and labels.

    Use it in place of ``Invertd``, which in MONAI 1.6.2 also undoes ``NormalizeIntensityd`` and so rescales
    any map. Labels are resampled by nearest neighbour and the rest linearly, whatever the forward mode, so
    values stay in range. Space that was cropped away becomes certain background.

    Args:
        keys: the maps, each (K, *spatial) on the grid of the preprocessed image.
        transform: the very object that preprocessed the image.
        orig_key: key of the preprocessed image.
        kinds: for each key "softmax" or "sigmoid" (probabilities), "variance" (entropies too) or "label".
            Maps from ``UnpackUncertaintyd`` and ``LabelFromProbabilityd`` know their own.
    """

    def __init__(
        self,
        keys: KeysCollection,
        transform: Callable,
        orig_key: Hashable = "image",
        kinds: MapKind | Sequence[MapKind | None] | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.orig_key = orig_key
        self.kinds = ensure_tuple_rep(kinds, len(self.keys))
        self.steps = [
            step
            for step in steps_of(transform)
            if isinstance(step, InvertibleTransform) and orig_key in getattr(step, "keys", [orig_key])
        ]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image = data[self.orig_key]
        if not isinstance(image, MetaTensor) or image.is_batch:
            raise InputError(f"{self.orig_key!r} must be one preprocessed MetaTensor. Decollate the batch first.")
        output = dict(data)
        for key, kind in self.key_iterator(data, self.kinds):
            map_ = torch.as_tensor(data[key])
            if (kind := kind or getattr(map_, "meta", {}).get(KIND_KEY)) is None:
                raise InputError(f"Say what {key!r} holds with kinds, one of {get_args(MapKind)}.")
            if map_.shape[1:] != image.shape[1:]:
                raise InputError(
                    f"{key!r} has shape {tuple(map_.shape)}, but must be channel-first on the grid of "
                    f"{self.orig_key!r}, {tuple(image.shape[1:])}. Has it been inverted already?"
                )
            output[key] = self._invert(map_.as_subclass(torch.Tensor), image, look_up_option(kind, get_args(MapKind)))
            output[key].meta[SOURCE_KEY] = getattr(map_, "meta", {}).get(SOURCE_KEY, "")
        return output

    def _invert(self, map_: torch.Tensor, image: MetaTensor, kind: MapKind) -> MetaTensor:
        if kind in ("softmax", "sigmoid") and (map_.min() < 0 or map_.max() > 1 + 1e-3):
            raise InputError(f"A {kind} map must hold probabilities, not logits. Apply the activation first.")
        if kind == "label":
            return self._invert_labels(map_, image)
        # Inverses fill with 0. Leaving the background out and restoring it as the remainder fills it with 1.
        moved = self._resample(map_[1:] if kind == "softmax" else map_, image)
        values = moved.as_tensor()
        if kind == "softmax":
            values = torch.cat([1 - values.sum(dim=0, keepdim=True), values])
        return tagged(values.clamp(0, 1 if kind in ("softmax", "sigmoid") else None), moved, kind)

    def _invert_labels(self, labels: torch.Tensor, image: MetaTensor) -> MetaTensor:
        """Move the voxels' indices and look the labels up: MONAI's nearest modes shift the grid in several ways."""
        axes = (torch.arange(size, dtype=torch.float32, device=labels.device) for size in labels.shape[1:])
        indices = torch.meshgrid(*axes, indexing="ij")
        moved = self._resample(torch.stack([torch.ones_like(indices[0]), *indices]), image)
        coverage, *positions = moved.as_tensor()
        nearest = [(position / coverage.clamp(min=0.5)).round().long() for position in positions]
        return tagged(labels[:, *nearest] * (coverage >= 0.5), moved, "label")

    def _resample(self, values: torch.Tensor, image: MetaTensor) -> MetaTensor:
        moving = MetaTensor(values.float()).copy_meta_from(image)
        moving.applied_operations = [_with_linear_mode(operation) for operation in image.applied_operations]
        for step in reversed(self.steps):
            moving = self._undo(step, moving, len(image))
        _place_on_original_grid(moving)
        return moving

    def _undo(self, step: InvertibleTransform, moving: MetaTensor, image_channels: int) -> MetaTensor:
        if type(step).__module__.startswith(_GEOMETRY_MODULES):
            return self._inverse(step, moving)
        # Any other step may move voxels or change values. A constant image shows which.
        probe = MetaTensor(torch.full((image_channels, *moving.shape[1:]), _PROBE_VALUE)).copy_meta_from(moving)
        probe.applied_operations = deepcopy(moving.applied_operations)
        probed = self._inverse(step, probe)
        if not isinstance(probed, MetaTensor):
            probed = probe
        elif not isinstance(step, NormalizeIntensity | NormalizeIntensityd) and abs(probed.max() - _PROBE_VALUE) < 1e-5:
            return self._inverse(step, moving)
        moving.applied_operations = probed.applied_operations
        return moving

    def _inverse(self, step: InvertibleTransform, tensor: MetaTensor) -> Any:
        try:
            if not isinstance(step, MapTransform | Compose):
                return step.inverse(tensor)
            with allow_missing_keys_mode(step):
                return step.inverse({self.orig_key: tensor})[self.orig_key]
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(
                f"{_source(tensor)}: {type(step).__name__} cannot be undone ({error}). As transform, pass the very "
                "object that preprocessed the image. ToTensord erases the image's history: use EnsureTyped."
            ) from error


class InvertByAffined(InvertGeometryd):
    """For an image whose history is lost: resample from its affine to the file's, as ``SaveImaged`` does."""

    def _resample(self, values: torch.Tensor, image: MetaTensor) -> MetaTensor:
        grid = {
            "dst_affine": image.meta["original_affine"],
            "spatial_size": [int(n) for n in image.meta["spatial_shape"]],
        }
        moved, coverage = (
            SpatialResample(padding_mode=padding)(MetaTensor(it, meta=dict(image.meta)), **grid)
            for it, padding in ((values.float(), "border"), (torch.ones_like(values[:1]).float(), "zeros"))
        )
        moved = MetaTensor(
            moved.as_subclass(torch.Tensor) * (coverage.as_subclass(torch.Tensor) > 0.01), meta=dict(image.meta)
        )
        moved.affine = torch.as_tensor(grid["dst_affine"]).double()
        return moved


def steps_of(transform: Callable | None) -> list[Any]:
    if type(transform) is Compose:
        return list(transform.flatten().transforms)
    return [] if transform is None else [transform]


def _with_linear_mode(operation: Mapping) -> dict:
    """A copy of a recorded operation whose inverse neither overshoots nor smears the map's edge outwards."""
    info = {
        key: _with_linear_mode(value) if isinstance(value, Mapping) and TraceKeys.CLASS_NAME in value else value
        for key, value in operation.get(TraceKeys.EXTRA_INFO, {}).items()
    }
    if "mode" in info and "padding_mode" in info:
        info["mode"] = "bilinear"
        # Spacing covers the whole image, but its rounded shape can end just short of the last voxel.
        info["padding_mode"] = "border" if operation[TraceKeys.CLASS_NAME] == "SpatialResample" else "zeros"
    elif "mode" in info and "align_corners" in info:
        info["mode"] = "bilinear"
    return {**operation, TraceKeys.EXTRA_INFO: info}


def _place_on_original_grid(map_: MetaTensor) -> None:
    """Check that the map is back where the image was loaded, and remove the rounding errors from its affine."""
    shape = tuple(map_.shape[1:])
    loaded_shape = tuple(int(size) for size in map_.meta.get("spatial_shape", shape))
    loaded_affine = torch.as_tensor(map_.meta.get("original_affine", map_.affine))
    if shape != loaded_shape or grid_offset(loaded_affine, map_.affine, shape) > 0.05:
        raise InputError(
            f"{_source(map_)}: undoing the preprocessing gives a grid of {shape} that is not the file's own, "
            f"{loaded_shape}. Pass the whole preprocessing as transform, and use only invertible spatial steps in it."
        )
    map_.affine = loaded_affine.double()


def _source(tensor: MetaTensor) -> str:
    return str(tensor.meta.get("filename_or_obj", "The image"))

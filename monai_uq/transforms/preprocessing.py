"""The preprocessing that a bundle's weights were trained with."""

from collections.abc import Callable
from typing import Any

import torch
from monai.transforms import Compose, CropForegroundd, Orientationd, Resized, Spacingd

from monai_uq.training.weights import ModelSpec
from monai_uq.transforms.intensity import StandardizeIntensityd
from monai_uq.transforms.loading import LoadCased
from monai_uq.transforms.pictures import LoadPictured
from monai_uq.transforms.slices import OrientStackd, SliceSpacingd
from monai_uq.transforms.structures import StructureMasksd, TraceContoursd


def build_preprocessing(spec: ModelSpec, orientation: str | None = None, last_step: Callable | None = None) -> Compose:
    """Load and prepare a case as one of our bundles does for the weights of ``spec``.

    Args:
        orientation: towards where the axes run in files that do not say, such as "LAS".
        last_step: a further dictionary transform.
    """
    settings = spec.settings
    if settings.get("spatial_dims") == 2:
        first_steps = [LoadPictured(spec.channels, spec.labels), StandardizeIntensityd("image")]
        return Compose([*first_steps, *filter(None, [last_step])])
    spacing: Any = settings.get("spacing", settings.get("voxel_size"))
    if "pixel_size" in settings:
        steps = _short_axis_steps(spec)
    elif "shape_model" in settings:
        steps = [StructureMasksd(settings["structures"], spec.labels), *_organ_steps([spacing] * 3)]
    else:
        steps = _lesion_steps(settings) if "variance_head" in settings else _organ_steps(spacing)
    load = LoadCased(spec.channels, spec.labels, spacing, orientation, settings.get("structures"))
    return Compose([load, *steps, *filter(None, [last_step])])


def _organ_steps(spacing: list[float]) -> list[Callable]:
    return [_crop_zeros(), _turn_to_ras(), Spacingd("image", spacing), StandardizeIntensityd("image")]


def _lesion_steps(settings: dict[str, Any]) -> list[Callable]:
    steps: list[Callable] = [_turn_to_ras()]
    if settings["spacing"] is not None:
        steps.append(Spacingd("image", settings["spacing"]))
    if settings["spatial_size"] is not None:
        steps.append(Resized("image", settings["spatial_size"], mode="trilinear"))
    standardize = StandardizeIntensityd("image", nonzero=settings["brain_only"], clip_percent=settings["clip_percent"])
    return [*steps, standardize, _crop_zeros()]


def _short_axis_steps(spec: ModelSpec) -> list[Callable]:
    settings = spec.settings
    steps: list[Callable] = (
        [OrientStackd(["image", "label"], allow_missing_keys=True)] if settings.get("oriented") else []
    )
    return [
        *steps,
        StructureMasksd(settings["structures"], spec.labels),
        TraceContoursd(len(settings["structures"]), settings["num_vertices"]),
        SliceSpacingd("image", pixel_size=settings["pixel_size"]),
        StandardizeIntensityd("image"),
    ]


def _crop_zeros() -> Callable:
    return CropForegroundd("image", source_key="image", select_fn=torch.Tensor.bool)


def _turn_to_ras() -> Callable:
    return Orientationd("image", axcodes="RAS", labels=None)

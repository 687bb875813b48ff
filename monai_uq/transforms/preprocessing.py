"""The preprocessing that a bundle's weights were trained with."""

from collections.abc import Callable, Sequence

import torch
from monai.transforms import Compose, CropForegroundd, Orientationd, Resized, Spacingd

from monai_uq.base.errors import InputError
from monai_uq.training.recipes import (
    ContourRecipe,
    LesionPictureRecipe,
    LesionRecipe,
    MeshRecipe,
    PictureRecipe,
    UNetRecipe,
)
from monai_uq.training.weights import ModelSpec
from monai_uq.transforms.intensity import StandardizeIntensityd
from monai_uq.transforms.loading import LoadCased, LoadPictured
from monai_uq.transforms.slices import OrientStackd, SliceSpacingd
from monai_uq.transforms.structures import StructureMasksd, TraceContoursd


def build_preprocessing(spec: ModelSpec, orientation: str | None = None, last_step: Callable | None = None) -> Compose:
    """Load and prepare a case as one of our bundles does for the weights of ``spec``.

    Args:
        orientation: towards where the axes run in files that do not say, such as "LAS".
        last_step: a further dictionary transform.
    """
    recipe, standardize = spec.recipe, StandardizeIntensityd("image")

    def load(spacing: Sequence[float] | float | None = None) -> Callable:
        return LoadCased(spec.channels, spec.labels, spacing, orientation, recipe.structures)

    steps: list[Callable | None]
    match recipe:
        case PictureRecipe():
            steps = [LoadPictured(spec.channels, spec.labels), standardize]
        case UNetRecipe():
            steps = [load(recipe.spacing), _crop_zeros(), *_to_ras(recipe.spacing), standardize]
        case MeshRecipe():
            steps = [load(recipe.voxel_size), StructureMasksd(recipe.structures, spec.labels), _crop_zeros()]
            steps += [*_to_ras([recipe.voxel_size] * 3), standardize]
        case LesionPictureRecipe():
            size = recipe.spatial_size
            steps = [
                LoadPictured(spec.channels, spec.labels),
                StandardizeIntensityd("image", nonzero=recipe.brain_only, clip_percent=recipe.clip_percent),
                None if size is None else Resized("image", size, mode="bilinear", anti_aliasing=True),
            ]
        case LesionRecipe():
            steps = [
                load(recipe.spacing),
                *_to_ras(recipe.spacing),
                None if recipe.spatial_size is None else Resized("image", recipe.spatial_size, mode="trilinear"),
                StandardizeIntensityd("image", nonzero=recipe.brain_only, clip_percent=recipe.clip_percent),
                _crop_zeros(),
            ]
        case ContourRecipe():
            steps = [
                load(),
                OrientStackd(["image", "label"], allow_missing_keys=True) if recipe.oriented else None,
                StructureMasksd(recipe.structures, spec.labels),
                TraceContoursd(len(recipe.structures), recipe.num_vertices),
                SliceSpacingd("image", pixel_size=recipe.pixel_size),
                standardize,
            ]
        case _:
            raise InputError(f"{spec.bundle}: is of the kind {spec.kind!r}. Build its preprocessing in its config.")
    return Compose([step for step in (*steps, last_step) if step is not None])


def _crop_zeros() -> Callable:
    return CropForegroundd("image", source_key="image", select_fn=torch.Tensor.bool)


def _to_ras(spacing: Sequence[float] | float | None) -> list[Callable]:
    """Return the steps that turn an image to RAS, and resample it if a voxel size is given."""
    turn = Orientationd("image", axcodes="RAS", labels=None)
    return [turn] if spacing is None else [turn, Spacingd("image", spacing)]

"""The network that a bundle's weights were trained as, and the inferer that samples it."""

from collections.abc import Callable, Sequence
from typing import TypedDict

import torch
from monai.inferers import Inferer, SlidingWindowInferer
from torch import nn
from typing_extensions import Unpack

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain
from monai_uq.calibration.calibration import Calibration
from monai_uq.inferers.kendall_gal import KendallGalInferer
from monai_uq.inferers.mc_dropout import NUM_SAMPLES, MCDropoutInferer
from monai_uq.inferers.short_axis import ShortAxisInferer
from monai_uq.inferers.surface import SurfaceInferer
from monai_uq.inferers.views import Augmentation
from monai_uq.networks.dropout_unet import DropoutUNet
from monai_uq.networks.multiscale_unet import MultiscaleUNet
from monai_uq.networks.surface_nets import build_surface_network
from monai_uq.shapes.shape_model import ShapeModel
from monai_uq.training.recipes import ContourRecipe, LesionRecipe, SurfaceRecipe, UNetRecipe
from monai_uq.training.weights import ModelSpec
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.result import Reduction


def build_network(spec: ModelSpec) -> nn.Module:
    """Build the network of one of our bundles, with the channels, classes and widths of ``spec``, untrained."""
    recipe, num_channels = spec.recipe, len(spec.channels)
    spatial_dims = recipe.spatial_dims
    network: nn.Module
    match recipe:
        case SurfaceRecipe():
            network = build_surface_network(num_channels, ShapeModel(**recipe.shape_model), **recipe.network)
        case LesionRecipe():
            network = MultiscaleUNet(
                num_channels, 1, recipe.dropout, recipe.variance_head, spatial_dims, recipe.width, recipe.mirror
            )
        case UNetRecipe():
            network = DropoutUNet(spatial_dims, num_channels, len(spec.labels), recipe.features, recipe.dropout)
        case _:
            raise InputError(f"{spec.bundle}: is of the kind {spec.kind!r}. Build its network in its config.")
    return network.to(memory_format=torch.channels_last if spatial_dims == 2 else torch.channels_last_3d)  # type: ignore[call-overload]


def build_windows(
    spec: ModelSpec, roi_size: Sequence[int] | int | None = None, overlap: float | None = None, sw_batch_size: int = 1
) -> SlidingWindowInferer:
    """Return Gaussian windows. The size and overlap are by default those that the weights were validated with."""
    recipe = spec.recipe
    if isinstance(recipe, LesionRecipe) and recipe.mirror and roi_size not in (None, -1, recipe.roi_size):
        raise InputError(
            f"roi_size is {roi_size}, but these weights compare the two halves of a whole image. Leave it out."
        )
    overlap = recipe.overlap if overlap is None else overlap
    return SlidingWindowInferer(roi_size or recipe.roi_size, sw_batch_size, overlap, mode="gaussian")


class _DropoutOptions(TypedDict, total=False):
    inferer: Callable | None
    activation: Activation | None
    entropy: bool
    smooth_epistemic: bool | None
    from_logits: bool | None
    output_key: int | str | None
    augmentation: Augmentation | None
    added_dropout: float | None
    reduction: Reduction
    sample_batch_size: int | None
    tolerance: float | None
    stratified: bool


def build_inferer(
    spec: ModelSpec,
    num_samples: int | None,
    seed: int | None,
    roi_size: int | None = None,
    locate: bool = True,
    **options: Unpack[_DropoutOptions],
) -> Inferer:
    """Build the dropout sampler of one of our bundles, by default with the number of samples that is calibrated.

    Args:
        roi_size, locate: for the heart, as in ``ShortAxisInferer``.
        options: for voxels, those of ``MCDropoutInferer``.
    """
    recipe = spec.recipe
    if num_samples is None:
        num_samples = recipe.num_samples or _calibrated_num_samples(spec) or NUM_SAMPLES
    match recipe:
        case ContourRecipe():
            return ShortAxisInferer(SurfaceInferer(num_samples, seed), roi_size or recipe.roi_size, locate)
        case SurfaceRecipe():
            return SurfaceInferer(num_samples, seed)
        case LesionRecipe() if recipe.variance_head:
            return KendallGalInferer(num_samples, options.get("inferer"), "sigmoid", seed, stratified=recipe.stratified)
        case LesionRecipe():
            options |= {"activation": "sigmoid", "from_logits": True}
    # An inferer that is told no activation also pools the sigmoid of every sample.
    options.setdefault("activation", "softmax")
    options.setdefault("stratified", recipe.stratified)
    return MCDropoutInferer(num_samples, seed=seed, **options)


def _calibrated_num_samples(spec: ModelSpec) -> int:
    """Return the number of dropout samples that the weights are calibrated for, or 0."""
    calibration = Calibration.of_weights(spec.calibration)
    key = calibration.key if calibration else {}
    return from_plain(key.get("num_samples", 0), int) if key.get("source") == "dropout" else 0

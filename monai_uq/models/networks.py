"""The network that a bundle's weights were trained as."""

import torch
from torch import nn

from monai_uq.networks.dropout_unet import DropoutUNet
from monai_uq.networks.multiscale_unet import MultiscaleUNet
from monai_uq.networks.surface_nets import build_surface_network
from monai_uq.shapes.shape_model import ShapeModel
from monai_uq.training.weights import ModelSpec


def build_network(spec: ModelSpec) -> nn.Module:
    """The network of one of our bundles, with the channels, classes and widths of ``spec``, and without weights."""
    settings, num_channels = spec.settings, len(spec.channels)
    spatial_dims = settings.get("shape_model", settings).get("spatial_dims", 3)
    network: nn.Module
    if "shape_model" in settings:
        network = build_surface_network(num_channels, ShapeModel(**settings["shape_model"]), **settings["network"])
    elif "variance_head" in settings:
        network = MultiscaleUNet(num_channels, dropout=settings["dropout"], variance_head=settings["variance_head"])
    else:
        network = DropoutUNet(spatial_dims, num_channels, len(spec.labels), settings["features"], settings["dropout"])
    return network.to(memory_format=torch.channels_last if spatial_dims == 2 else torch.channels_last_3d)  # type: ignore[call-overload]

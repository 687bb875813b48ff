"""Choosing a surface network by name, and running one for training."""

from typing import Literal

import torch
from monai.utils import look_up_option
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.networks.nine_conv_net import NineConvSurfaceNet
from monai_uq.networks.template_net import TemplateSurfaceNet
from monai_uq.shapes.shape_model import ShapeModel

_BACKBONES = {"template": TemplateSurfaceNet, "nine_conv": NineConvSurfaceNet}


def build_surface_network(
    in_channels: int, shape_model: ShapeModel, backbone: Literal["template", "nine_conv"], **options: object
) -> nn.Module:
    """Build a surface network by its backbone's name.

    It is a :class:`TemplateSurfaceNet` or a :class:`NineConvSurfaceNet`, so that weights can name their own.
    """
    if backbone == "template" and "head" in options:
        raise InputError("Only the paper's network has the baselines' heads. List paper.json before their overlays.")
    return look_up_option(backbone, _BACKBONES)(in_channels, shape_model, **options)


def surface_outputs(image: torch.Tensor, network: nn.Module) -> dict[str, torch.Tensor]:
    """Training inferer that returns all the outputs that :class:`SurfaceLoss` needs."""
    return network.outputs(image) if isinstance(network, TemplateSurfaceNet) else {"surface": network(image)}

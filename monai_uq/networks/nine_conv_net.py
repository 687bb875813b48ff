"""The network of Tóthová et al. (2018): nine convolutions, three poolings and one dense layer."""

from collections.abc import Sequence
from typing import Literal

import torch
from monai.utils import look_up_option
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.networks.surface_heads import DeterministicPCAHead, DirectVertexHead, PPCASurfaceHead
from monai_uq.shapes.shape_model import ShapeModel

_HEADS = {"probabilistic": PPCASurfaceHead, "deterministic": DeterministicPCAHead, "direct": DirectVertexHead}
_POOL_AFTER = (0, 2, 5)


class NineConvSurfaceNet(nn.Module):
    """Nine-layer contour network of Tóthová et al.

    It maps a square 2D image of a fixed size to a head's output, in pixels from the image's centre.

    The paper gives no widths, kernels or places of the poolings; these are ours. The head is the dense layer.

    Args:
        in_channels: number of channels of the image.
        shape_model: from ``ShapeModel.fit``.
        image_size: in pixels.
        head: "probabilistic", or one of the baselines "deterministic" and "direct".
        widths: numbers of channels of the nine 3x3 convolutions. A pooling follows the first, third and sixth.
        first_stride: 2 makes a large field four times cheaper.
        head_options: for ``PPCASurfaceHead``; the baselines have none, and ignore them.
    """

    def __init__(
        self,
        in_channels: int,
        shape_model: ShapeModel,
        image_size: int,
        head: Literal["probabilistic", "deterministic", "direct"] = "probabilistic",
        widths: Sequence[int] = (16, 16, 16, 32, 32, 32, 32, 32, 32),
        first_stride: int = 1,
        **head_options: float | bool | None,
    ) -> None:
        super().__init__()
        if len(widths) != 9:
            raise InputError(f"widths has {len(widths)} entries, but the network has nine convolutions.")
        layers: list[nn.Module] = []
        for index, (before, after) in enumerate(zip((in_channels, *widths), widths, strict=False)):
            conv = nn.Conv2d(before, after, 3, stride=first_stride if index == 0 else 1, padding=1)
            nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
            layers += [conv, nn.ReLU(inplace=True)]
            if index in _POOL_AFTER:
                layers.append(nn.MaxPool2d(2))
        self.backbone = nn.Sequential(*layers)
        self.image_size = image_size
        self.in_features = widths[-1] * (-(-image_size // first_stride) // 8) ** 2
        kind = look_up_option(head, _HEADS)
        self.head = kind(self.in_features, shape_model, **head_options if kind is PPCASurfaceHead else {})

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        if image.shape[2] != self.image_size or image.shape[3] != self.image_size:
            raise InputError(f"This network takes squares of {self.image_size} pixels. Crop the image to that size.")
        # Without this, one step of an adaptive optimiser moves the output in proportion to the number of features.
        return self.head(self.backbone(image) * self.in_features**-0.5)

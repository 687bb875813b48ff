"""A small U-Net made for Monte Carlo dropout."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from monai.networks.blocks import Convolution
from monai.networks.layers import Conv, Dropout
from torch import nn


def conv_stage(spatial_dims: int, in_channels: int, out_channels: int, stride: int, dropout: float) -> nn.Sequential:
    """Return two convolutions with batch norm and ReLU, then channel-wise dropout if its rate is above 0."""
    layers: list[nn.Module] = [
        Convolution(
            spatial_dims, channels, out_channels, step, act=("relu", {"inplace": True}), norm="batch", bias=False
        )
        for channels, step in ((in_channels, stride), (out_channels, 1))
    ]
    if dropout > 0:
        layers.append(Dropout[Dropout.DROPOUT, spatial_dims](dropout))
    return nn.Sequential(*layers)


class _UpStage(nn.Module):
    def __init__(self, spatial_dims: int, in_channels: int, out_channels: int, dropout: float) -> None:
        super().__init__()
        self.upsample = Conv[Conv.CONVTRANS, spatial_dims](in_channels, out_channels, 2, stride=2)
        self.convolve = conv_stage(spatial_dims, 2 * out_channels, out_channels, 1, dropout)

    def forward(self, coarse: torch.Tensor, skip: torch.Tensor) -> torch.Tensor:
        fine = self.upsample(coarse)
        for axis in range(2, skip.dim()):
            if fine.shape[axis] != skip.shape[axis]:
                fine = fine.narrow(axis, 0, skip.shape[axis])
        return self.convolve(torch.cat([fine, skip], dim=1))


class DropoutUNet(nn.Module):
    """U-Net with channel-wise dropout, for images of any size.

    It maps (B, C, *spatial) to logits (B, K, *spatial).

    Dropout removes whole channels, below full resolution only: masks cost almost nothing, and a
    sample differs from the next by a coherent change of outline, not by speckle. Batch norm keeps
    a voxel's prediction independent of the statistics of its window.

    Args:
        spatial_dims: 2 or 3.
        in_channels: C.
        out_channels: K.
        features: width of each level. Each level halves the resolution.
        dropout: probability of dropping a channel.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        features: Sequence[int] = (16, 32, 64, 128),
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.first = conv_stage(spatial_dims, in_channels, features[0], 1, 0)
        levels = list(pairwise(features))
        self.down = nn.ModuleList(conv_stage(spatial_dims, fine, coarse, 2, dropout) for fine, coarse in levels)
        self.up = nn.ModuleList(
            _UpStage(spatial_dims, coarse, fine, dropout if level > 0 else 0)
            for level, (fine, coarse) in reversed(list(enumerate(levels)))
        )
        self.out = Conv[Conv.CONV, spatial_dims](features[0], out_channels, 1)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.first(image)
        skips: list[torch.Tensor] = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        for up in self.up:
            features = up(features, skips.pop())
        return self.out(features)

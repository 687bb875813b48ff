"""The multiscale 3D U-Net of Kwon et al. (2018)."""

import torch
from torch import nn
from torch.nn import functional

from monai_uq.networks.kendall_gal import KendallGalHead


class MultiscaleUNet(nn.Module):
    """Map (B, C, X, Y, Z) of any size to logits (B, K, X, Y, Z). It has 292,705 parameters for C = 4 and K = 1.

    Two small U-Nets, one on the input and one on the input at half resolution, feed a shared trunk.
    docs/stroke-paper.md lists where this departs from the authors' network.

    Args:
        in_channels: C.
        out_channels: K. One channel is meant for a sigmoid.
        dropout: rate of the ten element-wise dropout layers.
        variance_head: end in a :class:`KendallGalHead`, with 2K output channels, as the paper's baseline does.
    """

    def __init__(
        self, in_channels: int = 4, out_channels: int = 1, dropout: float = 0.5, variance_head: bool = False
    ) -> None:
        super().__init__()
        self.native = _Branch(in_channels, dropout)
        self.context = _Branch(in_channels, dropout)
        self.trunk = nn.Sequential(
            _block(96, 48, 1), _block(48, 48, 3), nn.Dropout(dropout), _block(48, 32, 3), nn.Dropout(dropout)
        )
        self.head = (
            KendallGalHead(3, 32, out_channels, (1, 3, 3))
            if variance_head
            else nn.Conv3d(32, out_channels, 3, padding=1)
        )
        for conv in self.modules():
            if isinstance(conv, nn.Conv3d) and conv.bias is not None:
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
                nn.init.zeros_(conv.bias)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        context = self.context(functional.avg_pool3d(_pad_to_even(image), 2))
        return self.head(self.trunk(_join(context, self.native(image))))


class _Branch(nn.Module):
    def __init__(self, in_channels: int, dropout: float) -> None:
        super().__init__()
        self.top = nn.Sequential(_block(in_channels, 16, 3), _block(16, 16, 1))
        self.middle = nn.Sequential(
            nn.MaxPool3d(2, ceil_mode=True), nn.Dropout(dropout), _block(16, 32, 3), _block(32, 32, 1)
        )
        self.bottom = nn.Sequential(
            nn.MaxPool3d(2, ceil_mode=True),
            nn.Dropout(dropout),
            _block(32, 48, 3),
            _block(48, 48, 1),
            nn.Dropout(dropout),
        )
        self.up = nn.Sequential(_block(80, 32, 1), _block(32, 32, 3), nn.Dropout(dropout))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        top = self.top(image)
        middle = self.middle(top)
        return _join(self.up(_join(self.bottom(middle), middle)), top)


def _block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    conv = nn.Conv3d(in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    return nn.Sequential(conv, nn.ELU(inplace=True), nn.BatchNorm3d(out_channels, eps=1e-3))


def _pad_to_even(image: torch.Tensor) -> torch.Tensor:
    padding = [0, image.shape[4] % 2, 0, image.shape[3] % 2, 0, image.shape[2] % 2]
    return functional.pad(image, padding, mode="replicate") if sum(padding) > 0 else image


def _join(coarse: torch.Tensor, fine: torch.Tensor) -> torch.Tensor:
    """Repeat each coarse voxel twice along each axis, and stack the result on ``fine``."""
    repeated = functional.interpolate(coarse, scale_factor=2.0, mode="nearest")
    return torch.cat([repeated[:, :, : fine.shape[2], : fine.shape[3], : fine.shape[4]], fine], dim=1)

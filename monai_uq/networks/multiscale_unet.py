"""The multiscale U-Net of Kwon et al. (2018), in 3D as they have it, or in 2D."""

import torch
from monai.networks.layers import Conv, Norm, Pool
from torch import nn
from torch.nn import functional

from monai_uq.networks.kendall_gal import KendallGalHead


class MultiscaleUNet(nn.Module):
    """Two-scale U-Net of Kwon et al.

    It maps (B, C, *spatial) of any size to logits (B, K, *spatial), and by default has the paper's 292,705 parameters.

    Two small U-Nets, one on the input and one on the input at half resolution, feed a shared trunk.
    The README of the bundle stroke_lesion_uq lists where this departs from the authors' network.

    Args:
        in_channels: C.
        out_channels: K. One channel is meant for a sigmoid.
        dropout: rate of the ten element-wise dropout layers.
        variance_head: end in a :class:`KendallGalHead`, with 2K output channels, as the paper's baseline does.
        spatial_dims: 2 or 3.
        width: the channels of the first layer. All other layers have a multiple of it.
        mirror: also show the network its input mirrored along the first spatial axis, so that it can compare the
            hemispheres. The input must then be a whole image with the midline in its middle, and never a patch.
    """

    def __init__(
        self,
        in_channels: int = 4,
        out_channels: int = 1,
        dropout: float = 0.5,
        variance_head: bool = False,
        spatial_dims: int = 3,
        width: int = 16,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        self.mirror = mirror
        seen_channels = 2 * in_channels if mirror else in_channels
        self.halve = Pool[Pool.AVG, spatial_dims](2)
        self.native = _Branch(spatial_dims, seen_channels, width, dropout)
        self.context = _Branch(spatial_dims, seen_channels, width, dropout)
        self.trunk = nn.Sequential(
            _block(spatial_dims, 6 * width, 3 * width, 1),
            _block(spatial_dims, 3 * width, 3 * width, 3),
            nn.Dropout(dropout),
            _block(spatial_dims, 3 * width, 2 * width, 3),
            nn.Dropout(dropout),
        )
        self.head = (
            KendallGalHead(spatial_dims, 2 * width, out_channels, (1, 3, 3)[-spatial_dims:])
            if variance_head
            else Conv[Conv.CONV, spatial_dims](2 * width, out_channels, 3, padding=1)
        )
        for conv in self.modules():
            if isinstance(conv, nn.Conv2d | nn.Conv3d) and conv.bias is not None:
                nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
                nn.init.zeros_(conv.bias)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        if self.mirror:
            image = torch.cat([image, image.flip(2)], dim=1)
        context = self.context(self.halve(_pad_to_even(image)))
        return self.head(self.trunk(_join(context, self.native(image))))


class _Branch(nn.Module):
    def __init__(self, spatial_dims: int, in_channels: int, width: int, dropout: float) -> None:
        super().__init__()
        max_pool = Pool[Pool.MAX, spatial_dims]
        self.top = nn.Sequential(_block(spatial_dims, in_channels, width, 3), _block(spatial_dims, width, width, 1))
        self.middle = nn.Sequential(
            max_pool(2, ceil_mode=True),
            nn.Dropout(dropout),
            _block(spatial_dims, width, 2 * width, 3),
            _block(spatial_dims, 2 * width, 2 * width, 1),
        )
        self.bottom = nn.Sequential(
            max_pool(2, ceil_mode=True),
            nn.Dropout(dropout),
            _block(spatial_dims, 2 * width, 3 * width, 3),
            _block(spatial_dims, 3 * width, 3 * width, 1),
            nn.Dropout(dropout),
        )
        self.up = nn.Sequential(
            _block(spatial_dims, 5 * width, 2 * width, 1),
            _block(spatial_dims, 2 * width, 2 * width, 3),
            nn.Dropout(dropout),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        top = self.top(image)
        middle = self.middle(top)
        return _join(self.up(_join(self.bottom(middle), middle)), top)


def _block(spatial_dims: int, in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    conv = Conv[Conv.CONV, spatial_dims](in_channels, out_channels, kernel_size, padding=kernel_size // 2)
    return nn.Sequential(conv, nn.ELU(inplace=True), Norm[Norm.BATCH, spatial_dims](out_channels, eps=1e-3))


def _pad_to_even(image: torch.Tensor) -> torch.Tensor:
    padding: list[int] = []
    for size in image.shape[2:]:
        padding = [0, size % 2] + padding  # noqa: RUF005 (TorchScript has no unpacking)
    return functional.pad(image, padding, mode="replicate") if sum(padding) > 0 else image


def _join(coarse: torch.Tensor, fine: torch.Tensor) -> torch.Tensor:
    """Repeat each coarse voxel twice along each axis, and stack the result on ``fine``."""
    repeated = functional.interpolate(coarse, scale_factor=2.0, mode="nearest")
    for axis in range(2, fine.dim()):
        if repeated.shape[axis] != fine.shape[axis]:
            repeated = repeated.narrow(axis, 0, fine.shape[axis])
    return torch.cat([repeated, fine], dim=1)

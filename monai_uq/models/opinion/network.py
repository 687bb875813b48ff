"""The network of a second opinion, which is made to train on a processor in a minute or two."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from monai.networks.layers import Conv
from torch import nn

from monai_uq.models.opinion.atlas import Atlas
from monai_uq.networks.dropout_unet import DropoutUNet
from monai_uq.upstream.bfloat16 import cpu_bfloat16
from monai_uq.upstream.processor import has_bfloat16


class HalfSizeUNet(nn.Module):
    """A U-Net that works on blocks of 2 x 2 (x 2) voxels, and gives each voxel of a block its own logits.

    That costs a quarter of a U-Net on the voxels in 2D, and an eighth in 3D.

    Args:
        spatial_dims: 2 or 3.
        features: the width of each level.
    """

    def __init__(self, spatial_dims: int, in_channels: int, num_classes: int, features: Sequence[int]) -> None:
        super().__init__()
        self.spatial_dims, self.num_classes, width = spatial_dims, num_classes, features[0]
        self.to_blocks = Conv[Conv.CONV, spatial_dims](in_channels, width, 2, stride=2)
        self.unet = DropoutUNet(spatial_dims, width, width, features, dropout=0)
        self.unet.out = nn.Identity()
        self.atlas = Atlas(num_classes)
        self.of_block = nn.Linear(width, num_classes)
        self.of_voxels = nn.Linear(width, 2**spatial_dims * num_classes, bias=False)
        with torch.no_grad():
            self.of_voxels.weight.zero_()
            # Most voxels are background. A network that must first learn that often loses a small structure for good.
            self.of_block.bias[0] = math.log(5 * num_classes)

    def block_features(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the features (blocks, F) and the places (blocks, 3) of a batch, in the order of :func:`as_blocks`.

        Args:
            image: (B, C, *spatial) with even sides, whose last three channels say where each voxel lies.
        """
        layout = torch.channels_last if self.spatial_dims == 2 else torch.channels_last_3d
        features = self.unet(self.to_blocks(image.contiguous(memory_format=layout)))
        first, last = (
            image[(slice(None), slice(-3, None), *[slice(start, None, 2)] * self.spatial_dims)] for start in (0, 1)
        )
        return features.movedim(1, -1).flatten(0, -2), ((first + last) / 2).movedim(1, -1).flatten(0, -2)

    def logits(self, features: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Return (voxels, classes) of some blocks' features and places."""
        # What the voxels of a block share is learnt from all of them, and so faster.
        shared = self.of_block(features) + self.atlas(places)
        of_voxels = self.of_voxels(features).view(len(features), -1, self.num_classes)
        return (shared[:, None] + of_voxels).view(-1, self.num_classes)

    def forward(self, image: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
        """Return the logits (1, classes, voxels) in the ``blocks`` with these indices, as a loss takes them."""
        with cpu_bfloat16() if image.is_cpu and has_bfloat16() else nullcontext():
            features, places = self.block_features(image)
            return self.logits(features[blocks], places[blocks]).T[None]


def as_blocks(values: torch.Tensor) -> torch.Tensor:
    """Rearrange a batch (B, *spatial) with even sides as (blocks, voxels of a block)."""
    dims = values.dim() - 1
    split = values.reshape(len(values), *(part for side in values.shape[1:] for part in (side // 2, 2)))
    return split.permute(0, *range(1, 2 * dims, 2), *range(2, 2 * dims + 1, 2)).reshape(-1, 2**dims)


def from_blocks(values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Undo :func:`as_blocks` for a batch of this ``shape``."""
    dims = len(shape) - 1
    split = values.reshape(shape[0], *(side // 2 for side in shape[1:]), *[2] * dims)
    return split.permute(0, *(axis + step for axis in range(1, dims + 1) for step in (0, dims))).reshape(*shape)

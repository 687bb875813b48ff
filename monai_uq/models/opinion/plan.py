"""How a second opinion sees the scans of its cohort."""

from dataclasses import dataclass

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.io.images import source_of
from monai_uq.io.input_grid import input_grid
from monai_uq.models.opinion.network import HalfSizeUNet
from monai_uq.models.opinion.working_grid import WorkingGrid

# In Hounsfield units, the middle and the half width of the window in which soft tissues differ.
_SOFT_TISSUE = (40, 150)
_CLIPPED_PERCENT = 0.5


@dataclass(frozen=True)
class OpinionPlan:
    """The choices that follow from a cohort. They are stored with the weights.

    Attributes:
        spacing: of the working grid in mm or pixels: two values if the network takes slices, and three for volumes.
        in_hounsfield: for each channel of the scans, whether it is a CT. Any other is standardised in each scan.
        num_neighbours: the slices on each side that the network sees with a slice.
        features: the width of each level of the network.
    """

    spacing: list[float]
    in_hounsfield: list[bool]
    num_neighbours: int
    features: list[int]

    @property
    def spatial_dims(self) -> int:
        return len(self.spacing)

    def network(self, num_structures: int) -> HalfSizeUNet:
        """Return an untrained network."""
        num_inputs = len(self.in_hounsfield) * (1 + 2 * self.num_neighbours) + 3
        return HalfSizeUNet(self.spatial_dims, num_inputs, num_structures + 1, self.features)

    def prepare(self, image: MetaTensor) -> tuple[WorkingGrid, torch.Tensor]:
        """Return the working grid of an image (C, X, Y, Z), and its normalised values (slices, C, rows, columns)."""
        grid, values, needed = (
            WorkingGrid.of(input_grid(image), self.spacing),
            image.as_tensor(),
            len(self.in_hounsfield),
        )
        if {len(values), needed} == {1, 3} and input_grid(image).shape[2] == 1:
            # One data set often holds both grey and coloured pictures.
            values = values.mean(dim=0, keepdim=True).expand(needed, -1, -1, -1)
        if len(values) != needed:
            raise InputError(
                f"{source_of(image)}: has {len(values)} channel(s), but the second opinion takes {needed}. Give every "
                "case the same sequences."
            )
        slices = grid.take_image(values)
        for channel, is_ct in zip(slices.unbind(1), self.in_hounsfield, strict=True):
            channel.copy_(((channel - _SOFT_TISSUE[0]) / _SOFT_TISSUE[1]).asinh() if is_ct else _standardized(channel))
        return grid, slices

    def network_input(self, slices: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Return a batch for the network: the slices with their neighbours, or the one volume that they form.

        Args:
            slices: (N, C, rows, columns), with ``num_neighbours`` more at each end.
            places: (N, 3, rows, columns), where each voxel lies in the field of view, from -1 to 1.
        """
        shifted = [slices[start : start + len(places)] for start in range(1 + 2 * self.num_neighbours)]
        batch = torch.cat([*shifted, places], dim=1)
        return batch if self.spatial_dims == 2 else batch.movedim(0, 1)[None]


def places_along(indices: torch.Tensor, size: int | torch.Tensor) -> torch.Tensor:
    """Return where voxels lie along an axis of this size, whose field of view runs from -1 to 1."""
    return (2 * indices + 1) / size - 1


def _standardized(channel: torch.Tensor) -> torch.Tensor:
    clipped = channel.clamp(*np.percentile(channel.numpy(), [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT]))
    return (clipped - clipped.mean()) / (float(clipped.std(correction=0)) or 1)

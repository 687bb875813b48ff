"""Validating a surface network by the overlap of its filled shapes."""

from collections.abc import Mapping

import numpy as np
import torch
from ignite.metrics import Metric
from torch import nn

from monai_uq.metrics.overlap import dice, mean_of_defined
from monai_uq.networks.surface_heads import find_surface_head
from monai_uq.shapes.contours import fill_contour
from monai_uq.shapes.meshes import fill_mesh


class FilledDice(Metric):
    """Mean Dice of each structure's filled mean shape, over the patches of a ``ShapePatchDataset`` that hold it."""

    required_output_keys = ("pred", "label")

    def __init__(self, network: nn.Module) -> None:
        self.head = find_surface_head(network)
        super().__init__()

    def reset(self) -> None:
        self.dices: list[float] = []

    def update(self, output: tuple[torch.Tensor, Mapping[str, torch.Tensor]]) -> None:
        prediction, truth = output
        present, cells = truth["presence"] == 1, self.head.shape_model.cells.cpu().numpy()
        shapes = self.head.distribution(prediction).mean[present].cpu().numpy()
        for vertices, masks in zip(shapes, truth["masks"][present].cpu().numpy() > 0.5, strict=True):
            size = masks.shape[1:]
            for part, mask in zip(np.split(vertices + (np.array(size) - 1) / 2, len(masks)), masks, strict=True):
                self.dices.append(
                    dice(fill_mesh(part, cells, size) if len(size) == 3 else fill_contour(part, size), mask)
                )

    def compute(self) -> float:
        return mean_of_defined(self.dices)

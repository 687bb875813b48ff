"""A predicted case beside its true labels, in the forms that the measures take."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from monai_uq.base.errors import InputError
from monai_uq.inferers.windows import plain
from monai_uq.metrics.overlap import dice, mean_of_defined
from monai_uq.metrics.probabilities import counted_voxels
from monai_uq.prediction.lesions import voxel_ml
from monai_uq.transforms.maps import KIND_KEY

# Voxels farther than this from any foreground are certain and right, and would flatter every measure.
MARGIN = 2


class LabelledItem:
    """Of an item with "prob", and "label" as class indices (1, *spatial) on the same grid."""

    def __init__(self, item: Mapping[str, Any]) -> None:
        self.item, self.activation = item, item["prob"].meta[KIND_KEY]
        self.probabilities, self.truth = plain(item["prob"]).cpu(), plain(item["label"]).cpu().long()
        overlapping = self.activation == "sigmoid" and len(self.probabilities) > 1
        if overlapping or self.truth.shape != (1, *self.probabilities.shape[1:]):
            raise InputError(
                f"{item.get('case', 'The case')}: has {self.activation} maps of shape "
                f"{tuple(self.probabilities.shape)} and a label of {tuple(self.truth.shape)}. Scores need one class "
                "index a voxel, on the grid of the maps."
            )
        self.classes = range(1, max(len(self.probabilities), 2))

    @cached_property
    def predicted(self) -> torch.Tensor:
        values = self.probabilities
        return (values > 0.5).long() if len(values) == 1 else values.max(dim=0, keepdim=True).indices

    @cached_property
    def near(self) -> tuple[torch.Tensor, torch.Tensor]:
        return counted_voxels(self.probabilities, self.truth, self.activation, MARGIN)

    @property
    def mean_dice(self) -> float:
        return mean_of_defined(dice(self.predicted.numpy() == k, self.truth.numpy() == k) for k in self.classes)

    @property
    def labels_and_variance(self) -> torch.Tensor:
        total = plain(self.item["aleatoric"] + self.item["epistemic"]).sum(dim=0, keepdim=True).cpu()
        return torch.cat([self.predicted, total])

    @property
    def labels_and_doubt(self) -> torch.Tensor:
        """The doubt is 0 where the likeliest class is certain, and 1 where it has no more than even odds."""
        lead = self.probabilities.amax(dim=0, keepdim=True).clamp(min=0.5 * (len(self.probabilities) > 1))
        return torch.cat([self.predicted, 4 * lead * (1 - lead)])

    @property
    def volumes(self) -> dict[int, list[float]]:
        """For each label: the predicted volume, the two ends of its interval, and the truth, in ml."""
        counts = np.bincount(self.truth.flatten().numpy(), minlength=self.classes.stop)[1:]
        truths, row = counts * voxel_ml(self.item["prob"].affine.cpu().numpy()), self.item["row"]
        return {
            value: [*(row[f"volume_ml_{value}{end}"] for end in ("", "_low", "_high")), float(truth)]
            for value, truth in zip(self.item["spreads_ml"], truths, strict=True)
        }

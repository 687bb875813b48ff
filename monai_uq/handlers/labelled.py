"""A predicted case beside its true labels, in the forms that the measures take."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from scipy.ndimage import affine_transform

from monai_uq.base.errors import InputError
from monai_uq.inferers.windows import plain
from monai_uq.io.input_grid import affine_of
from monai_uq.metrics.error_detection import near_foreground
from monai_uq.metrics.overlap import dice, mean_of_defined
from monai_uq.metrics.probabilities import counted_voxels
from monai_uq.prediction.maps import KIND_KEY, REDUCTION_KEY, VALUES_KEY, label_of
from monai_uq.prediction.sampled import SAMPLED_KEY
from monai_uq.transforms.measures import LABEL_KEY
from monai_uq.uncertainty.moments import total_variance

# Voxels farther than this from any foreground are certain and right, and would flatter every measure.
MARGIN = 2


class Volume(NamedTuple):
    """A structure's predicted size, the ends of its interval, and its true size, in the unit of the table."""

    predicted: float
    low: float
    high: float
    truth: float


class LabelledItem:
    """Of an item with "prob", and "label" as class indices (1, *spatial). All is on the grid of "prob"."""

    def __init__(self, item: Mapping[Any, Any]) -> None:
        self.item, self.activation = item, item["prob"].meta[KIND_KEY]
        self.probabilities = plain(item["prob"]).cpu()
        if self.activation == "sigmoid" and len(self.probabilities) > 1:
            raise InputError(
                f"{item.get('case', 'The case')}: has {len(self.probabilities)} sigmoid channels, which may overlap. "
                "Scores need one class index a voxel."
            )
        self.classes = range(1, max(len(self.probabilities), 2))
        self.truth = true_classes(item, item["prob"], self.classes.stop)

    @cached_property
    def predicted(self) -> torch.Tensor:
        """Class indices (1, *spatial) of the label that the user gets."""
        if LABEL_KEY in self.item:
            return onto_maps(self.item[LABEL_KEY].outlines(), self.item["prob"]).long()
        label: Any = self.item.get("seg")
        if VALUES_KEY not in getattr(label, "meta", {}):
            label = label_of(self.item["prob"])
        values = onto_maps(label, self.item["prob"]).long().contiguous()
        return torch.bucketize(values, torch.tensor(label.meta[VALUES_KEY]))

    @cached_property
    def near(self) -> tuple[torch.Tensor, torch.Tensor]:
        return counted_voxels(self.probabilities, self.truth, self.activation, MARGIN)

    @property
    def truth_near_foreground(self) -> torch.Tensor:
        """The truth, but -1 beyond the margin of the predicted and the true foreground."""
        return self.truth.where(
            torch.from_numpy(near_foreground((self.predicted + self.truth)[0].numpy() > 0, MARGIN)), -1
        )

    @property
    def mean_dice(self) -> float:
        return mean_of_defined(dice(self.predicted.numpy() == k, self.truth.numpy() == k) for k in self.classes)

    @property
    def labels_and_variance(self) -> torch.Tensor:
        total = plain(self.item["aleatoric"] + self.item["epistemic"]).sum(dim=0, keepdim=True).cpu()
        return torch.cat([self.predicted, total])

    @property
    def labels_and_doubt(self) -> torch.Tensor:
        """The doubt is the total variance over the most that it can be. That of logits has no bound but its own."""
        labels, variance = self.labels_and_variance.split(1)
        meta, count = self.item["aleatoric"].meta, len(self.probabilities)
        even_odds = torch.full((1, count, 1), 1 / max(count, 2))
        most = total_variance(even_odds, self.activation, meta.get(REDUCTION_KEY, "summary")).sum()
        if meta[KIND_KEY] == "logit_variance":
            most = variance.max().clamp(min=1e-12)
        return torch.cat([labels, (variance / most).clamp(max=1)])

    @property
    def volumes(self) -> dict[int, Volume]:
        """By label value."""
        label, row = self.item[LABEL_KEY], self.item["row"]
        counts = np.bincount(self.truth.flatten().numpy(), minlength=self.classes.stop)[1:]
        truths = counts * label.voxel_size_of(self.item["prob"])
        return {
            value: Volume(*(row[f"{label.grid.size_name}_{value}{end}"] for end in ("", "_low", "_high")), float(truth))  # type: ignore[call-arg]
            for value, truth in zip(self.item["spreads"], truths, strict=True)
        }


def true_classes(item: Mapping[Any, Any], maps: MetaTensor, num_classes: int) -> torch.Tensor:
    """The item's "label" as whole class indices (1, *spatial), on the grid of ``maps``."""
    label = item["label"]
    values = plain(torch.as_tensor(label)).float()
    is_one_hot = len(values) == num_classes and values.dim() == maps.dim()
    is_whole = bool(((values - values.round()).abs() < 0.01).all())
    if (
        values.dim() != maps.dim()
        or not (len(values) == 1 or is_one_hot)
        or not is_whole
        or values.max() >= num_classes
    ):
        raise InputError(
            f"{item.get('case', 'The case')}: its label has the shape {tuple(values.shape)} and values up to "
            f"{values.max():g}, but scores need one class index a voxel, from 0 to {num_classes - 1}. Put its channel "
            'first, and resample it with mode="nearest".'
        )
    classes = onto_maps(label, maps, item).float()
    return classes.argmax(dim=0, keepdim=True) if is_one_hot else classes.round().long()


def onto_maps(label: torch.Tensor, maps: MetaTensor, item: Mapping[Any, Any] | None = None) -> torch.Tensor:
    """A label's values at the voxels of ``maps``, matched in world space, by nearest neighbour."""
    values, shape = plain(torch.as_tensor(label)).cpu(), maps.shape[1:]
    sampled = (item or {}).get(SAMPLED_KEY)
    if item is not None and sampled is not None and "spatial_shape" not in getattr(label, "meta", {}):
        # It never knew its place, so it is taken to have gone through the preprocessing with the image.
        if values.shape[1:] == sampled.probabilities.shape[1:] and np.allclose(affine_of(MetaTensor(label)), np.eye(4)):
            label = MetaTensor(values, affine=sampled.probabilities.affine)
        elif not isinstance(label, MetaTensor) and values.shape[1:] == shape:
            return values
    if not isinstance(label, MetaTensor):
        if values.shape[1:] != shape:
            raise InputError(
                f"A label of the size {tuple(values.shape[1:])} has no affine, and the maps are {tuple(shape)}."
            )
        return values
    to_label = np.linalg.solve(affine_of(label), affine_of(maps))
    if values.shape[1:] == shape and np.allclose(to_label, np.eye(4), atol=0.01 / max(shape)):
        return values
    axes = [*range(len(shape)), 3]
    moved = [
        affine_transform(channel, to_label[np.ix_(axes, axes)], output_shape=shape, order=0, mode="grid-constant")
        for channel in values.float().numpy()
    ]
    if values.any() and not np.any(moved):
        raise InputError(
            f"{maps.meta.get('filename_or_obj', 'The case')}: its label lies elsewhere in world space. Give the label "
            "the image's affine, and the same spatial preprocessing or none."
        )
    return torch.from_numpy(np.stack(moved))

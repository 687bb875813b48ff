"""Maps that say in their metadata what they hold."""

from collections.abc import Sequence
from typing import Literal, TypeVar, get_args

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import KIND_KEY

# What a map holds decides how it is resampled and what fills cropped space. Entropies count as variances.
MapKind = Literal["softmax", "sigmoid", "variance", "logit_variance", "label", "disagreement", "samples_spent"]
# Of the variances: "summary", "trace" or "diagonal".
REDUCTION_KEY = "map_reduction"
# Set once a map is back on the input's grid.
INVERTED_KEY = "map_inverted"
# Of a label that we made: the value of each class, background included.
VALUES_KEY = "map_values"
CPU = torch.device("cpu")

AnyTensor = TypeVar("AnyTensor", bound=torch.Tensor)


def on_device(map_: AnyTensor, device: torch.device) -> AnyTensor:
    """Return the map on this device. One that is there already is spared the copy that MONAI makes of its metadata."""
    return map_ if map_.device == device else map_.to(device)  # type: ignore[return-value]


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether a GPU's memory has run out, also if a ``Compose`` has wrapped that in an error of its own."""
    return error is not None and (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error.__cause__))


def tagged(values: torch.Tensor, like: torch.Tensor, kind: MapKind) -> MetaTensor:
    """Return ``values`` with the metadata of ``like``, marked as a map of this kind."""
    output = MetaTensor(values)
    if isinstance(like, MetaTensor):
        output.copy_meta_from(like)
    output.meta[KIND_KEY] = kind
    return output


def volumes_of(tensor: torch.Tensor) -> np.ndarray:
    """Return the values (C, X, Y, Z) of an image or a map, also of a 2D one. Whole numbers keep their type."""
    values = without_metadata(tensor).detach()
    values = values.float() if values.is_floating_point() else values
    return values.numpy().reshape((*values.shape, 1, 1)[:4])


def kind_of_map(name: str, of_variances: MapKind = "variance") -> MapKind:
    """Return the kind of an inferer's map other than its mean. One that is no variance is named after its kind."""
    return next((kind for kind in get_args(MapKind) if kind == name), of_variances)


def label_of(
    probabilities: torch.Tensor, label_values: Sequence[int] | None = None, threshold: float = 0.5
) -> MetaTensor:
    """Return the likeliest class (1, *spatial) of a softmax (K, *spatial), or a mask for each sigmoid channel."""
    values = without_metadata(probabilities)
    if len(values) == 1 or getattr(probabilities, "meta", {}).get(KIND_KEY) == "sigmoid":
        classes, num_classes = (values > threshold).long(), 2
    else:
        classes, num_classes = values.max(dim=0, keepdim=True).indices, len(values)
    if label_values is not None:
        if len(label_values) != num_classes:
            raise InputError(f"label_values has {len(label_values)} values for {num_classes} classes.")
        classes = torch.tensor(label_values, device=classes.device)[classes]
    label = tagged(classes, probabilities, "label")
    label.meta[VALUES_KEY] = tuple(range(num_classes) if label_values is None else label_values)
    return label

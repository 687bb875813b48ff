"""Carrying maps from an inferer to a transform, in the metadata of the one tensor that engines pass on."""

import json
from collections.abc import Mapping

import torch
from monai.data import MetaTensor, list_data_collate

from monai_uq.uncertainty.result import UncertaintyResult

CARRIED_KEY = "uncertainty"
# Marks a prediction whose input was a plain tensor, so that its affine is only a default.
UNPLACED_KEY = "unplaced"


def with_meta_of(inputs: torch.Tensor, output: torch.Tensor) -> MetaTensor:
    """Return ``output`` (B, ...) with the geometry and history of ``inputs``, in a form that can be decollated."""
    # A lone image given a batch axis by hand keeps its unbatched metadata, as it would through a network.
    if isinstance(inputs, MetaTensor) and (inputs.is_batch or len(inputs) == 1):
        return MetaTensor(output).copy_meta_from(inputs)
    item = MetaTensor(torch.empty(0))
    if isinstance(inputs, MetaTensor):
        item.copy_meta_from(inputs)
    else:
        item.meta[UNPLACED_KEY] = True
    return MetaTensor(output).copy_meta_from(list_data_collate([item] * len(inputs)))


def carried_to_cpu(prediction: MetaTensor | Mapping[str, object]) -> MetaTensor | dict[str, object]:
    """Return an inferer's output on the CPU, with any maps that it carries."""
    if isinstance(prediction, Mapping):
        return {name: part.cpu() if torch.is_tensor(part) else part for name, part in prediction.items()}
    moved = MetaTensor(prediction.as_tensor().cpu()).copy_meta_from(prediction)
    moved.meta[CARRIED_KEY] = carried_to_cpu(moved.meta[CARRIED_KEY])
    return moved


def carry(result: UncertaintyResult, prediction: MetaTensor, sampling: Mapping[str, object]) -> MetaTensor:
    """Store ``result`` and its ``sampling`` in the metadata of ``prediction``, where decollation splits it by case."""
    words = {name: getattr(result, name) for name in ("activation", "variance_of", "source", "reduction")}
    prediction.meta[CARRIED_KEY] = result.tensors() | words | {"sampling": json.dumps(sampling)}
    return prediction

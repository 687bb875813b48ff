"""The result of a decollated item that has gone through our transforms, one step at a time."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.prediction.confidence import Measuring
from monai_uq.prediction.final_label import FinalLabel, is_label
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.maps import INVERTED_KEY, VALUES_KEY, label_of
from monai_uq.prediction.sampled import SAMPLED_KEY
from monai_uq.prediction.truth import truth_from_classes
from monai_uq.prediction.voxels import MAPS
from monai_uq.workflow.result import CaseResult
from monai_uq.workflow.voxel_result import VoxelResult

RESULT_KEY = "case_result"
# Set where later steps may still change the label or the maps: how to measure the item again.
MEASURE_KEY = "measured_by"


def prediction_of(item: Mapping[Hashable, Any], labels: Mapping[int, str] | Iterable[int] | None) -> SampledPrediction:
    """With the item's maps, and its label under "seg", or else under "pred", or else the likeliest class of "prob".

    Args:
        labels: the data set's label values, background included, with or without their names.
    """
    if SAMPLED_KEY not in item:
        raise InputError("The measures need the maps as they were sampled. Place UnpackUncertaintyd first.")
    sampled = item[SAMPLED_KEY]
    is_inverted = sampled.way_back is not None
    maps = {
        name: item[name] for name in MAPS if name in item and bool(item[name].meta.get(INVERTED_KEY)) == is_inverted
    }
    names = dict(labels) if isinstance(labels, Mapping) else {value: f"label {value}" for value in labels or ()}
    given = next((item[key] for key in ("seg", "pred") if is_label(item.get(key))), None)
    values = label_of(item["prob"]) if given is None else given
    structure_values = sorted(names)[1:]
    if names and len(structure_values) != sampled.num_structures:
        raise InputError(
            f"label_values names {len(structure_values)} structure(s), but the maps hold {sampled.num_structures}."
        )
    label = FinalLabel(values, sampled, structure_values=structure_values)
    are_indices = getattr(values, "meta", {}).get(VALUES_KEY) == tuple(range(len(names)))
    if len(label.values) == 1 and names and (are_indices or not set(np.unique(label.values).tolist()) <= set(names)):
        # They are class indices, which the table gives under the data set's values.
        label.values = np.array(sorted(names))[label.values.clip(max=len(names) - 1)]
    return SampledPrediction(item.get("image", item["prob"]), sampled, label, names, maps=maps)


def measure_item(
    item: Mapping[Hashable, Any],
    labels: Mapping[int, str] | Iterable[int] | None = None,
    calibration: SegmentationCalibration | None = None,
    measuring: Measuring | None = None,
) -> VoxelResult:
    """Its maps stay as they are: in a chain, the temperature is a step of its own."""
    case = {name: item[name] for name in ("case", "patient") if name in item}
    prediction, fit = prediction_of(item, labels), calibration or SegmentationCalibration()
    return VoxelResult(case, prediction, fit, measuring or Measuring(), applies_temperature=False)


def result_of(item: Mapping[Hashable, Any], labels: Mapping[int, str] | Iterable[int] | None = None) -> CaseResult:
    """Of an item at the end of its postprocessing, with the truth if it has a "label" of class indices.

    Args:
        labels: names and values for an item that no step has measured with any.
    """
    if MEASURE_KEY in item:
        result: Any = item[MEASURE_KEY].measure(item, labels)
    else:
        result = item[RESULT_KEY] if RESULT_KEY in item else measure_item(item, labels)
    if isinstance(result, VoxelResult) and not result.truths and hasattr(item.get("label"), "shape"):
        result.truths = [truth_from_classes(item["label"], result.prediction, item.get("case", "The case"))]
    return result

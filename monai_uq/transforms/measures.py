"""A case's confidence and volumes, and its calibrated probabilities, as steps of a chain."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from monai.transforms import Transform

from monai_uq.base.choices import Score
from monai_uq.base.settings import is_on
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.calibration.temperature import scale_maps
from monai_uq.io.input_grid import input_grid
from monai_uq.prediction.confidence import Measuring
from monai_uq.prediction.maps import INVERTED_KEY
from monai_uq.prediction.sampled import SAMPLED_KEY
from monai_uq.prediction.voxels import MAPS
from monai_uq.transforms.items import MEASURE_KEY, RESULT_KEY, measure_item
from monai_uq.workflow.voxel_result import VoxelResult

_SPREADS_KEY = "spreads"


class MeasureCased(Transform):
    """Add "row", the case's confidence and its volumes with intervals, as in ``cases.csv``.

    It measures the label under "seg", or else under "pred" if that has been made one, or else the likeliest class of
    "prob". The doubt comes from :class:`UnpackUncertaintyd`. Place it before :class:`ScaleTemperatured`.

    Args:
        label_values: the data set's label values, background included, with or without their names. By default the
            class indices, and for sigmoid channels 1, 2 and so on.
        calibration: a ``ModelSpec``'s ``calibration["segmentation"]``. None marks the intervals as uncalibrated.
        score: what the confidence is made of: "pairwise_dice", or "variance" or "entropy" followed by
            "_per_boundary" or "_per_foreground".
        ignore_empty: leave the structures that may be absent, and that no sample has marked, out of the confidence.
        lesions: also add "lesions", a row for each separate piece of each structure.
        always_present: the label values that every scan holds, whose confidence is 0 if they are not found. By
            default all those of a softmax with 2 to 16 structures, or with any number if their names are given.
    """

    def __init__(
        self,
        label_values: Iterable[int] | None = None,
        calibration: Mapping[str, Any] | None = None,
        score: Score = "pairwise_dice",
        ignore_empty: bool = True,
        lesions: bool = False,
        always_present: Iterable[int] | None = None,
    ) -> None:
        self.labels = label_values if isinstance(label_values, Mapping | None) else list(label_values)
        self.calibration = SegmentationCalibration(**calibration or {})
        expected = None if always_present is None else list(always_present)
        self.measuring = Measuring(score, is_on(lesions), expected, ignore_empty)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = self.measure(data)
        output = {**data, "row": result.row, _SPREADS_KEY: result.spreads, RESULT_KEY: result, MEASURE_KEY: self}
        return output | {"lesions": result.lesions} if self.measuring.lesions else output

    def measure(self, item: Mapping[Hashable, Any], labels: Any = None) -> VoxelResult:
        """Also at the end of the chain, since a later step may have changed the label."""
        measuring = self.measuring
        is_softmax = SAMPLED_KEY in item and item[SAMPLED_KEY].activation == "softmax"
        if measuring.always_present is None and isinstance(self.labels, Mapping) and is_softmax:
            measuring = replace(measuring, always_present=list(self.labels))
        result = measure_item(item, self.labels or labels, self.calibration, measuring)
        if isinstance(labels, Mapping):
            result.prediction.names |= {value: name for value, name in labels.items() if value}
        if result.calibration.spread_grid == "input" and _SPREADS_KEY in item:
            # These were counted in "prob", before its temperature.
            result.spreads = item[_SPREADS_KEY]
        return result


class ScaleTemperatured(Transform):
    """Apply a calibration's temperature to "prob". Variances and entropies follow, and keep their two shares.

    Args:
        calibration: a ``ModelSpec``'s ``calibration["segmentation"]``. None changes nothing.
    """

    def __init__(self, calibration: Mapping[str, Any] | None = None) -> None:
        self.calibration = SegmentationCalibration(**calibration or {})

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        prob = data["prob"]
        temperature = self.calibration.for_prediction(
            data[SAMPLED_KEY].sampling, input_grid(prob).size_name
        ).temperature
        if temperature == 1:
            return dict(data)
        beside = {
            name: data[name]
            for name in MAPS
            if name in data and data[name].meta.get(INVERTED_KEY) == prob.meta.get(INVERTED_KEY)
        }
        return {**data, **scale_maps(beside, temperature)}  # type: ignore[dict-item]

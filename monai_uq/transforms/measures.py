"""From a case's maps to its confidence and volumes, and to calibrated probabilities."""

import logging
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, get_args

import numpy as np
import torch
from monai.transforms import Transform
from monai.utils import look_up_option

from monai_uq.base.errors import InputError
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.calibration.temperature import scale_temperature
from monai_uq.inferers.windows import plain
from monai_uq.prediction.confidence import Score, score_case
from monai_uq.prediction.final_label import FinalLabel, is_label
from monai_uq.prediction.lesions import list_lesions
from monai_uq.prediction.maps import KIND_KEY, REDUCTION_KEY, SOURCE_KEY, VALUES_KEY, label_of, tagged
from monai_uq.prediction.sampled import SAMPLED_KEY
from monai_uq.prediction.structures import ratio, spread_of
from monai_uq.uncertainty.moments import entropy, total_variance

logger = logging.getLogger(__name__)

LABEL_KEY, _MEASURE_KEY = "final_label", "measured_by"


class MeasureCased(Transform):
    """Add "row", the case's confidence and its volumes with intervals, as in ``cases.csv``.

    It measures the label under "seg", or else under "pred" if that has been made one, or else the likeliest class of
    "prob". The doubt comes from :class:`UnpackUncertaintyd`. Place it before :class:`ScaleTemperatured`.

    Args:
        label_values: the data set's label values, background included. By default the class indices, and for
            sigmoid channels 1, 2 and so on.
        calibration: a ``ModelSpec``'s ``calibration["segmentation"]``. None marks the intervals as uncalibrated.
        score: what the confidence is made of: "pairwise_dice", or "variance" or "entropy" followed by
            "_per_boundary" or "_per_foreground".
        ignore_empty: leave the structures that no sample has marked out of the case's confidence, as if out of view.
        lesions: also add "lesions", a row for each separate piece of each structure.
        always_present: the label values that every scan holds, whose confidence is 0 if they are not found. For any
            other, samples that agree on nothing agree. By default, the classes of a softmax if ``label_values``
            gives their names, as a ``ModelSpec``'s ``labels`` do.
    """

    def __init__(
        self,
        label_values: Iterable[int] | None = None,
        calibration: Mapping[str, Any] | None = None,
        score: Score = "pairwise_dice",
        ignore_empty: bool = False,
        lesions: bool = False,
        always_present: Iterable[int] | None = None,
    ) -> None:
        self.are_named = isinstance(label_values, Mapping)
        self.label_values = None if label_values is None else sorted(label_values)
        self.calibration = SegmentationCalibration(**calibration or {})
        self.score = look_up_option(score, get_args(Score))
        self.ignore_empty = ignore_empty
        self.lesions = lesions
        self.always_present = None if always_present is None else list(always_present)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        if SAMPLED_KEY not in data:
            raise InputError("MeasureCased needs the maps as they were sampled. Place UnpackUncertaintyd first.")
        return self.of_label(self._final_label(data), data)

    def of_label(self, label: FinalLabel, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        sampled, size_name = label.sampled, label.grid.size_name
        values = [found.number for found in label.structures] if self.label_values is None else self.label_values[1:]
        if len(values) != len(label.structures):
            raise InputError(
                f"label_values names {len(values)} structure(s), but the maps hold {len(label.structures)}."
            )
        structures = dict(zip(values, label.structures, strict=True))
        calibration = self.calibration.for_source(sampled.source)
        if calibration.num_cases != self.calibration.num_cases:
            logger.warning(
                "The calibration is for %s, not %s, and is left out.", self.calibration.source, sampled.source
            )
        network_voxel = label.voxel_size_of(sampled.probabilities)
        sizes = {value: len(found.voxels) * label.voxel_size for value, found in structures.items()}
        spreads = {value: found.doubt.spread * network_voxel for value, found in structures.items()}
        if calibration.spread_grid == "input":
            channels = plain(data["prob"])[-len(values) :].cpu().numpy()
            spreads = {
                value: spread_of(channel) * label.voxel_size_of(data["prob"])
                for value, channel in zip(values, channels, strict=True)
            }
        always_present = self.always_present
        if always_present is None:
            always_present = values if self.are_named and sampled.activation == "softmax" else []
        scores = score_case(
            {value: found.doubt for value, found in structures.items()},
            {value: size / network_voxel for value, size in sizes.items()},
            self.score,
            self.ignore_empty,
            always_present,
        )
        row: dict[str, Any] = {"confidence": scores["confidence"]}
        for value, size in sizes.items():
            low, high = calibration.interval(f"volume_{value}", size, spreads[value])
            row |= {f"{size_name}_{value}": size, f"{size_name}_{value}_low": low, f"{size_name}_{value}_high": high}
        row |= {"calibrated": bool(calibration.num_cases), "interval_level": calibration.interval_level} | scores
        row |= _variances_per_voxel(label, sum(sizes.values()) / network_voxel)
        output = {**data, "row": row, "spreads": spreads, LABEL_KEY: label, _MEASURE_KEY: self}
        if self.lesions:
            output["lesions"] = [
                {"label": value, **lesion}
                for value, found in structures.items()
                for lesion in list_lesions(found, label)
            ]
        return output

    def _final_label(self, data: Mapping[Hashable, Any]) -> FinalLabel:
        given = next((data[key] for key in ("seg", "pred") if is_label(data.get(key))), None)
        values = label_of(data["prob"]) if given is None else given
        label = FinalLabel(values, data[SAMPLED_KEY])
        if VALUES_KEY not in getattr(values, "meta", {}) and self.label_values is not None:
            is_in_values = set(np.unique(label.values).tolist()) <= set(self.label_values)
            label.class_values = self.label_values if is_in_values else range(len(self.label_values))
        return label


def measured_last(item: dict[Any, Any]) -> dict[Any, Any]:
    """The item, measured again if a step after :class:`MeasureCased` has changed its label."""
    if _MEASURE_KEY not in item:
        return item
    measure = item[_MEASURE_KEY]
    label = measure._final_label(item)
    return item if np.array_equal(label.values, item[LABEL_KEY].values) else measure.of_label(label, item)


def _variances_per_voxel(label: FinalLabel, num_voxels: float) -> dict[str, float]:
    """Each map's sum over the voxels where any structure is plausible, for each of the label's ``num_voxels``."""
    plausible = np.zeros(label.sampled.probabilities.shape[1:], dtype=bool)
    for found in label.structures:
        plausible[found.doubt.box] |= found.doubt.probability > 0
    sums = {name: plain(getattr(label.sampled, name)).sum(dim=0).cpu().numpy() for name in ("aleatoric", "epistemic")}
    return {name: ratio(float(values[plausible].sum(dtype=np.float64)), num_voxels) for name, values in sums.items()}


class ScaleTemperatured(Transform):
    """Apply a calibration's temperature to "prob". Variances and entropies follow, and keep their two shares.

    Args:
        calibration: a ``ModelSpec``'s ``calibration["segmentation"]``. None changes nothing.
    """

    def __init__(self, calibration: Mapping[str, Any] | None = None) -> None:
        self.calibration = SegmentationCalibration(**calibration or {})

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        prob, output = data["prob"], dict(data)
        if (temperature := self.calibration.for_source(prob.meta.get(SOURCE_KEY, "")).temperature) == 1:
            return output
        activation = prob.meta[KIND_KEY]
        scaled = scale_temperature(plain(prob), activation, temperature)
        output["prob"] = tagged(scaled, prob, activation)
        if data["aleatoric"].meta[KIND_KEY] == "variance":
            reduction = data["aleatoric"].meta.get(REDUCTION_KEY, "summary")
            before, after = (total_variance(it[None], activation, reduction)[0] for it in (plain(prob), scaled))
            output |= _stretched(data, ("aleatoric", "epistemic"), before, after)
        if "predictive_entropy" in data:
            before, after = (entropy(it[None], activation)[0] for it in (plain(prob), scaled))
            output |= _stretched(data, ("predictive_entropy", "expected_entropy", "mutual_information"), before, after)
        return output


def _stretched(data: Mapping[Hashable, Any], keys: Iterable[str], before: torch.Tensor, after: torch.Tensor) -> dict:
    factor = (after / before).where(before > 0, 1)
    return {key: tagged(plain(data[key]) * factor, data[key], "variance") for key in keys}

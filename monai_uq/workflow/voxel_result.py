"""The confidence, sizes and intervals of a prediction that labels voxels."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.calibration.outlines import loss_by_length
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.calibration.temperature import loss_by_temperature, scale_maps
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.images import source_of
from monai_uq.io.runs import KIND_KEY
from monai_uq.prediction.confidence import Measuring, expected_by_default, score_case
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.structures import ratio, spread_of
from monai_uq.prediction.truth import TrueVoxels
from monai_uq.prediction.voxels import ENTROPIES, VARIANCES, VoxelPrediction
from monai_uq.report.review import report_id
from monai_uq.report.views import map_views
from monai_uq.workflow.result import CaseResult, Row, holds, structure_row
from monai_uq.workflow.voxel_scores import Comparison


class VoxelResult(CaseResult):
    """Sizes are those of the label that the user gets, in the unit of the input's grid.

    Args:
        calibration: is left out unless it was made with predictions like this one.
        applies_temperature: False leaves the maps as the prediction has them.
    """

    prediction: VoxelPrediction
    truth: TrueVoxels | None
    calibration: SegmentationCalibration

    def __init__(
        self,
        case: Mapping[str, Any],
        prediction: VoxelPrediction,
        calibration: SegmentationCalibration,
        measuring: Measuring,
        truth: TrueVoxels | None = None,
        applies_temperature: bool = True,
    ) -> None:
        self.case, self.prediction, self.measuring, self.truth = dict(case), prediction, measuring, truth
        self.size_name = prediction.grid.size_name
        self.calibration = calibration.for_prediction(prediction.key, self.size_name)
        if not (prediction.has_doubt or self.calibration.constant_unit):
            # Its factors multiply a spread, which a hard mask lacks.
            self.calibration = SegmentationCalibration()
        self.temperature = self.calibration.temperature if applies_temperature and prediction.has_probabilities else 1
        self.sizes = {found.value: len(found.voxels) * prediction.voxel_size for found in prediction.structures}

    @property
    def is_calibrated(self) -> bool:
        return bool(self.calibration.num_cases)

    @property
    def true_voxels(self) -> TrueVoxels:
        return self.truth or {}

    @cached_property
    def evidence(self) -> Evidence:  # type: ignore[override]
        prediction = self.prediction
        found = [structure for structure in prediction.structures if len(structure.voxels)]
        soft_dices = {structure.value: structure.doubt.soft_dice for structure in found if prediction.has_doubt}
        expected = [value for value in self.sizes if value in self._always_present]
        return Evidence.of(soft_dices, [structure.value for structure in found], expected, prediction.name_of)

    @property
    def true_dices(self) -> dict[int, float]:
        comparison = self.comparison
        return {
            value: dice
            for value, dice in comparison.dices.items()
            if comparison.true_sizes[value] or self.sizes.get(value)
        }

    @cached_property
    def spreads(self) -> dict[int, float]:
        """What a calibration's factor multiplies, for each structure. NaN for an uncalibrated hard mask."""
        prediction = self.prediction
        if self.calibration.constant_unit or not prediction.has_doubt:
            return {value: 1.0 if self._has_factor(value) else math.nan for value in self.sizes}
        if self.calibration.spread_grid == "input":
            channels = without_metadata(prediction.map("prob"))[-len(self.sizes) :].cpu().numpy()  # type: ignore[arg-type]
            spreads = (spread_of(channel) * prediction.frame_voxel_size for channel in channels)
            return dict(zip(self.sizes, spreads, strict=True))
        return {found.value: found.doubt.spread * prediction.doubt_voxel_size for found in prediction.structures}

    @cached_property
    def intervals(self) -> dict[int, tuple[float, float]]:
        """Both ends are NaN where a calibration's promise is void."""
        intervals = {}
        for value, size in self.sizes.items():
            spread = math.nan if self.is_calibrated and self._is_void(value) else self.spreads[value]
            intervals[value] = self.calibration.interval(f"volume_{value}", size, spread)
        return intervals

    @cached_property
    def row(self) -> Row:  # type: ignore[override]
        confidences = self._confidences()
        row: Row = {"confidence": confidences["confidence"]}
        for value, size in self.sizes.items():
            column, (low, high) = f"{self.size_name}_{value}", self.intervals[value]
            row |= {column: size, f"{column}_low": low, f"{column}_high": high}
        row["calibrated"] = not self.verdict.is_void and all(
            self._is_promised(value) for value in self.sizes if self.sizes[value]
        )
        row["interval_level"] = self.calibration.interval_level
        num_voxels = sum(self.sizes.values()) / self.prediction.doubt_voxel_size
        summed = self.prediction.summed_variances()
        variances = {name: ratio(summed.get(name, math.nan), num_voxels) for name in VARIANCES}
        return row | self.verdict.columns | confidences | variances

    @cached_property
    def lesions(self) -> list[Row]:
        structures = self.prediction.structures
        return [{"label": found.value, **lesion} for found in structures for lesion in self.prediction.lesions(found)]

    @cached_property
    def comparison(self) -> Comparison:
        assert self.truth is not None
        return Comparison(self.prediction, self.truth, self.map, self.surface_tolerance)

    def map(self, name: str) -> MetaTensor | None:
        if self.temperature != 1 and name in ("prob", *VARIANCES, *ENTROPIES):
            return self._scaled_maps.get(name, self.prediction.map(name))
        return self.prediction.map(name)

    def outlines(self, rng: np.random.Generator) -> Iterator[MetaTensor]:
        prediction = self.prediction
        if not prediction.can_draw:
            raise InputError(
                f"{source_of(prediction.image)}: its label does not have one structure for each of the network's "
                "probabilities, so no outlines can be drawn. Keep the classes apart, or leave out num_outlines."
            )
        probabilities = self.map("prob") if prediction.has_probabilities else None
        return map(prediction.as_label, prediction.plausible_masks(rng, probabilities, self.calibration.outline_length))

    def review_entry(self) -> Row:
        prediction = self.prediction
        variances = {name: map_ for name in VARIANCES if (map_ := self.map(name)) is not None}
        scale = next((map_.meta[KIND_KEY] for map_ in variances.values()), "")
        true_outlines = None if self.truth is None else prediction.drawn(list(self.truth.values()))
        entry = {
            "row": self.row,
            "structures": [self._structure_row(value) for value in self.sizes],
            "views": map_views(prediction.image, prediction.outlines(), variances, scale, true_outlines),
            "scale": scale,
            "has_calibration": self.is_calibrated,
            "min_dice": self.measuring.min_dice,
            "is_void": self.verdict.is_void,
            "report_id": report_id(prediction.image),
        }
        if self.measuring.lesions:
            entry["lesions"] = self.lesions
        return entry if self.truth is None else entry | self.comparison.review_entry()

    def score_note(self) -> Row:
        scores = self.comparison.scores() | {"confidence": self.row["confidence"]}
        for value, true_size in self._true_sizes.items():
            low, high = self.intervals[value]
            scores[f"volume_{value}_mean_error"] = abs(self.sizes[value] - true_size)
            scores[f"volume_{value}_interval_coverage"] = holds(low, true_size, high)
            scores[f"volume_{value}_interval_width"] = high - low
        return {"scores": scores}

    def calibration_note(self) -> Row:
        prediction = self.prediction
        spreads = self.spreads if prediction.has_doubt else dict.fromkeys(self.sizes, 1.0)
        note = {
            "errors": {
                f"volume_{value}": abs(self.sizes[value] - true_size) / spreads[value]
                for value, true_size in self._true_sizes.items()
                # Only a structure that is found gets an interval, so only those errors count.
                if self.sizes[value]
            },
            "present": [value for value, true_size in self._true_sizes.items() if true_size],
            "constant_unit": "" if prediction.has_doubt else self.size_name,
            "unit": self.size_name,
            "key": prediction.key,
        }
        if self.comparison.can_score_probabilities:
            note["losses"] = loss_by_temperature(
                self.comparison.probabilities, self.comparison.true_classes, prediction.activation
            )
        if prediction.can_draw and self._true_sizes:
            note["losses_by_length"] = self._losses_by_length().tolist()
        return note

    def _losses_by_length(self) -> np.ndarray:
        assert self.truth is not None
        rng = np.random.default_rng(report_id(self.prediction.image))
        losses = [
            loss_by_length(structure, self.prediction.grid.spacing_or_pixels, len(self.truth[value]), rng)
            for value, structure in self.prediction.boxed_probabilities().items()
            if value in self.truth
        ]
        return np.sum(losses, axis=0)

    @property
    def _true_sizes(self) -> dict[int, float]:
        """Of the predicted structures that have a truth."""
        return {value: size for value, size in self.comparison.true_sizes.items() if value in self.sizes}

    @cached_property
    def _scaled_maps(self) -> dict[str, MetaTensor]:
        maps = {name: self.prediction.map(name) for name in ("prob", *VARIANCES, *ENTROPIES)}
        return scale_maps({name: map_ for name, map_ in maps.items() if map_ is not None}, self.temperature)

    def _has_factor(self, value: int) -> bool:
        return f"volume_{value}" in self.calibration.interval_factors

    def _is_void(self, value: int) -> bool:
        return self.verdict.is_void or not self.sizes[value]

    def _is_promised(self, value: int) -> bool:
        return self._has_factor(value) and not self._is_void(value)

    def _structure_row(self, value: int) -> Row:
        row = structure_row(self, value, self.size_name, self._is_promised(value))
        return row if self.truth is None else row | self.comparison.structure_scores.get(value, {})

    @cached_property
    def _always_present(self) -> Collection[int]:
        stated = (self.measuring.always_present, self.calibration.always_present)
        by_default = expected_by_default(self.sizes, self.prediction.activation == "softmax")
        return next((values for values in stated if values is not None), by_default)

    def _confidences(self) -> dict[str, float]:
        prediction, measuring = self.prediction, self.measuring
        doubts = {found.value: found.doubt for found in prediction.structures}
        sizes = {value: size / prediction.doubt_voxel_size for value, size in self.sizes.items()}
        scores = score_case(doubts, sizes, measuring.score, measuring.ignore_empty, self._always_present)
        if not prediction.has_doubt:
            return dict.fromkeys(scores, math.nan)
        return scores if prediction.has_samples else scores | {"pairwise_dice": math.nan}

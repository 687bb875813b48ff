"""The confidence, sizes and intervals of a prediction that labels voxels."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.calibration.outlines import loss_by_length
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.calibration.temperature import scale_prediction
from monai_uq.cases.case import Case
from monai_uq.io.images import source_of
from monai_uq.io.runs import KIND_KEY
from monai_uq.metrics.names import TEMPERED_SCORES
from monai_uq.metrics.raters import mean_over_raters, pool_raters
from monai_uq.prediction.confidence import Measuring, expected_by_default, score_case
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.outlines import BoxedMasks
from monai_uq.prediction.structures import ratio, spread_of
from monai_uq.prediction.truth import TrueVoxels
from monai_uq.prediction.voxels import ENTROPIES, VARIANCES, Probabilities, VoxelPrediction
from monai_uq.report.review import report_id
from monai_uq.report.views import map_views
from monai_uq.workflow.raters import most_typical, variance_against_raters
from monai_uq.workflow.result import CaseResult, Row, holds, structure_row
from monai_uq.workflow.unions import MeasuredUnion
from monai_uq.workflow.voxel_scores import Comparison


class VoxelResult(CaseResult):
    """Sizes are those of the label that the user gets, in the unit of the input's grid.

    Args:
        calibration: is left out unless it was made with predictions like this one.
        applies_temperature: False leaves the maps as the prediction has them.
    """

    prediction: VoxelPrediction
    truths: list[TrueVoxels]
    calibration: SegmentationCalibration

    def __init__(
        self,
        case: Case,
        prediction: VoxelPrediction,
        calibration: SegmentationCalibration,
        measuring: Measuring,
        truths: Sequence[TrueVoxels] = (),
        applies_temperature: bool = True,
    ) -> None:
        self.case, self.prediction, self.measuring, self.truths = case, prediction, measuring, list(truths)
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
    def true_voxels(self) -> list[TrueVoxels]:
        return self.truths

    @cached_property
    def true_sizes(self) -> dict[int, list[float]]:  # type: ignore[override]
        return pool_raters([comparison.true_sizes for comparison in self.comparisons])

    @property
    def has_fixed_structures(self) -> bool:
        return self.prediction.has_fixed_structures

    def measure_union(self, values: Sequence[int]) -> MeasuredUnion:
        prediction = self.prediction
        whole = prediction.union_of(values)
        is_constant = self.calibration.constant_unit or not prediction.has_doubt
        spread = 1.0 if is_constant else whole.doubt.spread * prediction.doubt_voxel_size
        if not (prediction.has_doubt or self.is_calibrated):
            spread = math.nan
        soft_dice = whole.doubt.soft_dice if prediction.has_doubt else math.nan
        union = MeasuredUnion(len(whole.voxels) * prediction.voxel_size, spread, soft_dice)
        if not self.truths:
            return union
        return union.beside(values, prediction.outlined().voxels, self.truths, prediction.frame_voxel_size)

    @cached_property
    def evidence(self) -> Evidence:  # type: ignore[override]
        prediction = self.prediction
        found = [structure for structure in prediction.structures if len(structure.voxels)]
        soft_dices = {structure.value: structure.doubt.soft_dice for structure in found if prediction.has_doubt}
        absent = tuple(value for value, size in self.sizes.items() if not size)
        evidence = Evidence(soft_dices, tuple(structure.value for structure in found), absent)
        return evidence.expecting(self._always_present)

    @property
    def true_dices(self) -> dict[int, float]:
        dices = mean_over_raters([comparison.dices for comparison in self.comparisons])
        is_true = {value for truth in self.truths for value, voxels in truth.items() if len(voxels)}
        return {value: dice for value, dice in dices.items() if value in is_true or self.sizes.get(value)}

    @cached_property
    def spreads(self) -> dict[int, float]:
        """What a calibration's factor multiplies, for each structure. NaN for an uncalibrated hard mask."""
        prediction = self.prediction
        if self.calibration.constant_unit or not prediction.has_doubt:
            return {value: 1.0 if self._has_factor(value) else math.nan for value in self.sizes}
        if self.calibration.spread_grid == "input":
            boxed = prediction.boxed_probabilities()
            return {value: spread_of(boxed[value].probability) * prediction.frame_voxel_size for value in self.sizes}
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
            row[f"{column}_spread"] = self.spreads[value] if self.prediction.has_doubt else math.nan
        row["calibrated"] = not self.verdict.is_void and all(
            self._is_promised(value) for value in self.sizes if self.sizes[value]
        )
        row["interval_level"] = self.calibration.interval_level if self.is_calibrated else math.nan
        num_voxels = sum(self.sizes.values()) / self.prediction.doubt_voxel_size
        summed = self.prediction.summed_variances()
        variances = {name: ratio(summed.get(name, math.nan), num_voxels) for name in VARIANCES}
        return row | self.verdict.columns | confidences | variances

    @cached_property
    def lesions(self) -> list[Row]:
        structures = self.prediction.structures
        return [{"label": found.value, **lesion} for found in structures for lesion in self.prediction.lesions(found)]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """With each rater."""
        return [
            Comparison(self.prediction, truth, self.map, self.surface_tolerance, self.temperature)
            for truth in self.truths
        ]

    @property
    def value_names(self) -> dict[int, str]:
        regions = self.prediction.regions
        return {
            value: name for value, name in self.prediction.names.items() if regions.get(value, (value,)) == (value,)
        }

    def map(self, name: str) -> MetaTensor | None:
        if self.temperature != 1 and name in ("prob", *VARIANCES, *ENTROPIES):
            return self._scaled_maps.get(name, self.prediction.map(name))
        return self.prediction.map(name)

    def plausible_masks(self, rng: np.random.Generator) -> Iterator[BoxedMasks]:
        probabilities: Probabilities = self.map("prob") if self.prediction.has_probabilities else None
        if self.prediction.top_classes:
            probabilities = self.prediction.top_classes.at_temperature(self.temperature)
        return self.prediction.plausible_masks(rng, probabilities, self.calibration.outline_length)

    def outlines(self, rng: np.random.Generator) -> Iterator[MetaTensor]:
        prediction = self.prediction
        if not prediction.can_draw:
            raise InputError(
                f"{source_of(prediction.image)}: its label does not have one structure for each of the network's "
                "probabilities, so no outlines can be drawn. Keep the classes apart, or leave out num_outlines."
            )
        return map(prediction.as_label, self.plausible_masks(rng))

    def review_entry(self) -> Row:
        prediction = self.prediction
        variances = {name: map_ for name in VARIANCES if (map_ := self.map(name)) is not None}
        scale = next((map_.meta[KIND_KEY] for map_ in variances.values()), "")
        true_outlines = prediction.drawn([*self.truths[most_typical(self.truths)].values()]) if self.truths else None
        entry = {
            "row": self.row,
            "structures": [self._structure_row(value) for value in self.sizes],
            "views": map_views(prediction.image, prediction.outlines(), variances, scale, true_outlines),
            "scale": scale,
            "has_calibration": self.is_calibrated,
            "min_dice": self.measuring.min_dice,
            "is_void": self.verdict.is_void,
            "report_id": report_id(prediction.image),
            "source": str(Path(source_of(prediction.image)).absolute()),
            "regions": {str(value): list(parts) for value, parts in prediction.regions.items()},
            "missed": [self._missed_row(value) for value in self.true_sizes if value not in self.sizes],
        }
        if self.measuring.lesions:
            entry["lesions"] = self.lesions
        return entry | mean_over_raters([own.review_entry() for own in self.comparisons]) if self.truths else entry

    def score_note(self) -> Row:
        scores = mean_over_raters(list(map(self._scores_against, self.comparisons)))
        reliability = {"probabilities": _pooled_bins(self.comparisons)}
        if self.temperature != 1:
            # So that this run can be compared with one that has no temperature.
            untempered = list(map(self._untempered, self.comparisons))
            plain = mean_over_raters([own.scores() for own in untempered])
            scores |= {f"untempered_{name}": plain[name] for name in TEMPERED_SCORES if name in plain}
            reliability["untempered"] = _pooled_bins(untempered)
        return {"scores": scores, "reliability": {kind: bins for kind, bins in reliability.items() if bins}}

    def rater_scores(self) -> Row:
        return super().rater_scores() | (variance_against_raters(self.comparisons) if len(self.truths) > 1 else {})

    def calibration_note(self) -> Row:
        prediction = self.prediction
        spreads = self.spreads if prediction.has_doubt else dict.fromkeys(self.sizes, 1.0)
        note = {
            "size_errors": {
                f"volume_{value}": [abs(self.sizes[value] - size) / spreads[value] for size in true_sizes]
                for value, true_sizes in self._true_sizes.items()
                # Only a structure that is found gets an interval, so only those errors count.
                if self.sizes[value]
            }
            | {
                f"volume_{label}": [
                    abs(union.size - size) / (union.spread if prediction.has_doubt else 1) for size in union.true_sizes
                ]
                for label, union in self.unions_to_calibrate.items()
                if union.size
            },
            "always_present": self._stated_or_truly_present(),
            "constant_unit": "" if prediction.has_doubt else self.size_name,
            "unit": self.size_name,
            "key": prediction.key,
        }
        losses = [own.losses_by_temperature() for own in self.comparisons if own.can_score_probabilities]
        if losses:
            note["losses"] = mean_over_raters(losses)
        if prediction.can_draw and self._true_sizes:
            note["losses_by_length"] = self._losses_by_length().tolist()
        return note

    def _scores_against(self, rater: Comparison) -> Row:
        scores = rater.scores() | {"confidence": self.row["confidence"]}
        for value in filter(self.sizes.__contains__, rater.true_sizes):
            (low, high), true_size = self.intervals[value], rater.true_sizes[value]
            scores[f"volume_{value}_mean_error"] = abs(self.sizes[value] - true_size)
            scores[f"volume_{value}_interval_coverage"] = holds(low, true_size, high)
            scores[f"volume_{value}_interval_width"] = high - low
        return scores

    def _untempered(self, rater: Comparison) -> Comparison:
        untempered = Comparison(self.prediction, rater.truth, self.prediction.map, self.surface_tolerance)
        # A temperature changes no outline.
        untempered.structure_scores = rater.structure_scores
        return untempered

    def _missed_row(self, value: int) -> Row:
        """Of a structure that only the truth holds."""
        named = {"label": value, "structure": self.prediction.name_of(value), self.size_name: 0.0}
        return named | self.truth_columns(0.0, self.true_sizes[value]) | {"dice": self.true_dices.get(value, math.nan)}

    def _losses_by_length(self) -> np.ndarray:
        rng, true_voxels = np.random.default_rng(report_id(self.prediction.image)), pool_raters(self.truths)
        losses = [
            loss_by_length(structure, self.prediction.grid.spacing_or_pixels, list(map(len, true_voxels[value])), rng)
            for value, structure in self.prediction.boxed_probabilities().items()
            if value in true_voxels
        ]
        return np.sum(losses, axis=0)

    @property
    def _true_sizes(self) -> dict[int, list[float]]:
        """Each rater's, of the predicted structures that have a truth."""
        return {value: sizes for value, sizes in self.true_sizes.items() if value in self.sizes}

    @cached_property
    def _scaled_maps(self) -> dict[str, MetaTensor]:
        return scale_prediction(self.prediction, self.temperature)

    def _has_factor(self, value: int) -> bool:
        return f"volume_{value}" in self.calibration.interval_factors

    def _is_void(self, value: int) -> bool:
        return self.verdict.is_void or not self.sizes[value]

    def _is_promised(self, value: int) -> bool:
        return self._has_factor(value) and not self._is_void(value)

    def _structure_row(self, value: int) -> Row:
        row = structure_row(self, value, self._is_promised(value))
        scores = [comparison.structure_scores.get(value, {}) for comparison in self.comparisons]
        return row | mean_over_raters(scores) if scores else row

    @cached_property
    def _always_present(self) -> Collection[int]:
        """The calibration's rule always counts: its promises know nothing of the cases that it has set aside."""
        rules = [rule for rule in (self.measuring.always_present, self.calibration.always_present) if rule is not None]
        by_default = expected_by_default(self.sizes, self.prediction.activation == "softmax")
        return {value for rule in rules for value in rule} if rules else by_default

    def _stated_or_truly_present(self) -> list[int]:
        if self.measuring.always_present is not None:
            return list(self.measuring.always_present)
        return [value for value, true_sizes in self._true_sizes.items() if any(true_sizes)]

    def _confidences(self) -> dict[str, float]:
        prediction, measuring = self.prediction, self.measuring
        doubts = {found.value: found.doubt for found in prediction.structures}
        sizes = {value: size / prediction.doubt_voxel_size for value, size in self.sizes.items()}
        scores = score_case(doubts, sizes, measuring.score, measuring.ignore_empty, self._always_present)
        if not prediction.has_doubt or (measuring.score == "pairwise_dice" and not prediction.has_samples):
            return dict.fromkeys(scores, math.nan)
        return scores if prediction.has_samples else scores | {"pairwise_dice": math.nan}


def _pooled_bins(raters: Sequence[Comparison]) -> list[list[float]]:
    """(3, bins) of reliability, summed over structures and averaged over raters. Empty without probabilities."""
    entries = [rater.review_entry() for rater in raters if rater.can_score_probabilities]
    return mean_over_raters([np.sum(entry["reliability"], axis=0).tolist() for entry in entries]) if entries else []

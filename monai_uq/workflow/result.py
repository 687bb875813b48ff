"""One case once it is predicted, calibrated and measured."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import MetaTensor

from monai_uq.calibration.document import Fit
from monai_uq.calibration.examples import Example
from monai_uq.calibration.margins import MarginFit
from monai_uq.calibration.verdict import Verdict, VerdictFit, verdict_without_calibration
from monai_uq.cases.case import Case
from monai_uq.io.map_files import outline_names, write_map
from monai_uq.metrics.overlap import mean_of_defined
from monai_uq.metrics.raters import mean_over_raters, outlines_against_raters
from monai_uq.prediction.confidence import MAX_EXPECTED, Measuring
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.outlines import BoxedMasks, flat_indices
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.traits import traits_of
from monai_uq.prediction.truth import TrueVoxels
from monai_uq.prediction.unions import resolve_unions, union_label
from monai_uq.report.review import report_id
from monai_uq.workflow.margins import CaseMargins
from monai_uq.workflow.measures import CaseMeasures
from monai_uq.workflow.raters import dice_between
from monai_uq.workflow.unions import MeasuredUnion, warn_of_uncalibrated

logger = logging.getLogger(__name__)

# A table's row, or what a table notes of a case. JSON values.
Row = dict[str, Any]
# How near two outlines must lie to count as equal in the surface Dice: in mm, or in pixels where there is no size.
SURFACE_TOLERANCE = 1.0
_NUM_SCORED_OUTLINES = 16


class CaseResult(ABC):
    """All that is written of a case comes from here, whoever runs the loop.

    Attributes:
        case: its name, its files and any patient.
        truths: none, one, or one a rater, in the form that this kind of result scores.
        calibration: one that changes nothing, unless it fits the run.
        stored_image: (C, X, Y, Z) as its files hold it, if a measure of the user's own needs it.
        size_name: the unit of its sizes, such as "volume_ml".
        sizes: of each predicted structure, by label value.
        seed: of its outlines.
        copies: for a calibration, what the model made of degraded copies of the scan.
    """

    case: Case
    prediction: Prediction
    truths: list[Any]
    measuring: Measuring
    calibration: Fit
    size_name: str
    sizes: dict[int, float]
    stored_image: MetaTensor | None = None
    surface_tolerance = SURFACE_TOLERANCE
    seed = 0
    copies: Sequence[Example] = ()

    @property
    @abstractmethod
    def row(self) -> Row:
        """Its columns of ``cases.csv``."""

    @property
    @abstractmethod
    def is_calibrated(self) -> bool:
        """Whether a calibration fits the run. Its promises may still be void for this case."""

    @property
    @abstractmethod
    def evidence(self) -> Evidence:
        """It does not depend on the calibration's figures."""

    @property
    @abstractmethod
    def true_dices(self) -> dict[int, float]:
        """Of each structure that the prediction or the truth holds. With several raters, the mean."""

    @property
    @abstractmethod
    def true_voxels(self) -> list[TrueVoxels]:
        """Each rater's, on the grid of the maps."""

    @property
    @abstractmethod
    def true_sizes(self) -> dict[int, list[float]]:
        """Each rater's, of the structures that have a truth."""

    @abstractmethod
    def measure_union(self, values: Sequence[int]) -> MeasuredUnion: ...

    @property
    def has_fixed_structures(self) -> bool:
        """False if they are whichever label values this case's label holds."""
        return True

    @cached_property
    def named_unions(self) -> dict[str, tuple[int, ...]]:
        """The label values in each union that the user has asked for."""
        names = {value: self.prediction.name_of(value) for value in sorted({*self.prediction.names, *self.sizes} - {0})}
        return resolve_unions(self.measuring.unions, names, self.has_fixed_structures)

    @cached_property
    def unions(self) -> dict[str, MeasuredUnion]:
        """Those, by their labels."""
        return {union_label(values): self.measure_union(values) for values in self.named_unions.values()}

    @cached_property
    def unions_to_calibrate(self) -> dict[str, MeasuredUnion]:
        """Also that of all its structures, if they are few, so that the commonest union needs no second calibration."""
        values = sorted(self.sizes)
        if not (self.has_fixed_structures and 1 < len(values) <= MAX_EXPECTED):
            return self.unions
        return {union_label(values): self.measure_union(values)} | self.unions

    @cached_property
    def union_rows(self) -> list[Row]:
        """Their rows of ``structures.csv``."""
        return [self._union_row(name, union_label(values)) for name, values in self.named_unions.items()]

    def union_columns(self) -> Row:
        """Those of ``cases.csv``."""
        size = self.size_name
        return {
            f"{size}_{row['label']}{end}": row[f"{size}{end}"]
            for row in self.union_rows
            for end in ("", "_low", "_high", "_spread")
        }

    def sizes_beside_truth(self, unions: Mapping[str, MeasuredUnion]) -> dict[str, list[float]]:
        """By label, the predicted size and the raters' mean, of each structure and union that has a truth."""
        pairs = {str(value): (self.sizes.get(value, 0.0), true) for value, true in self.true_sizes.items()}
        pairs |= {label: (union.size, list(union.true_sizes)) for label, union in unions.items() if union.true_sizes}
        return {label: [size, float(np.mean(true))] for label, (size, true) in pairs.items()}

    def size_scores(self) -> Row:
        """The true sizes, the signed errors and all scores of its unions, as columns of ``scores.csv``."""
        scores: Row = {}
        for row in self.union_rows:
            label, low, high = row["label"], row[f"{self.size_name}_low"], row[f"{self.size_name}_high"]
            union = self.unions[label]
            scores[f"dice_{label}"] = union.true_dice
            scores[f"volume_{label}_mean_error"] = mean_of_defined(abs(union.size - true) for true in union.true_sizes)
            scores[f"volume_{label}_interval_coverage"] = mean_of_defined(
                holds(low, true, high) for true in union.true_sizes
            )
            scores[f"volume_{label}_interval_width"] = high - low
        for label, (size, true) in self.sizes_beside_truth(self.unions).items():
            scores |= {f"true_{self.size_name}_{label}": true, f"volume_{label}_signed_error": size - true}
        return scores

    def truth_columns(self, size: float, true_sizes: Sequence[float]) -> Row:
        """Those of ``structures.csv``."""
        true = mean_of_defined(true_sizes)
        return {f"true_{self.size_name}": true, "signed_error": size - true} if self.truths else {}

    def _union_row(self, name: str, label: str) -> Row:
        union, verdict = self.unions[label], self.verdict
        has_factor = f"volume_{label}" in self.calibration.interval_factors
        if self.is_calibrated and not has_factor:
            warn_of_uncalibrated(name)
        if verdict.is_void:
            verdict = Verdict(verdict.reason, is_void=True)
        elif self.is_calibrated:
            fit = VerdictFit.from_plain(self.calibration.verdicts)
            verdict = fit.judge_union(label, name, union.example.evidence, self.measuring.min_dice)
        low, high = self.calibration.interval(f"volume_{label}", union.size, union.spread)
        if verdict.is_void:
            low = high = math.nan
        row = {"label": label, "structure": name}
        sizes = {self.size_name: union.size, f"{self.size_name}_low": low, f"{self.size_name}_high": high}
        sizes[f"{self.size_name}_spread"] = union.spread if self.evidence.soft_dices else math.nan
        level = self.calibration.interval_level if has_factor else math.nan
        interval = {"calibrated": has_factor and not verdict.is_void, "interval_level": level}
        judged = {key: verdict.columns[key] for key in ("expected_dice", "expected_dice_low", "decision", "reason")}
        scores = self.truth_columns(union.size, union.true_sizes) | ({"dice": union.true_dice} if self.truths else {})
        return row | sizes | interval | judged | scores

    @cached_property
    def verdict(self) -> Verdict:
        if not self.is_calibrated:
            return verdict_without_calibration(self.evidence, self.prediction.names)
        fit, names = VerdictFit.from_plain(self.calibration.verdicts), self.prediction.names
        traits = traits_of(self.prediction) if fit.familiarity else {}
        return fit.judge(self.evidence, traits, names, self.measuring.min_dice)

    @cached_property
    def margins(self) -> CaseMargins:
        return CaseMargins(self.prediction, MarginFit(**{} if self.verdict.is_void else self.calibration.margins))

    @cached_property
    def measures(self) -> CaseMeasures:
        return CaseMeasures(self.prediction, self.measuring.measures, self.stored_image)

    @property
    def measure_factors(self) -> Mapping[str, float]:
        return {} if self.verdict.is_void else self.calibration.measure_factors

    def scores_on_request(self) -> Row:
        """Whether its margins and the intervals of its measures hold, where those were asked for."""
        scores: Row = {}
        if self.measuring.margins:
            scores |= mean_over_raters([self.margins.scores(truth) for truth in self.true_voxels])
        if self.measuring.has_measures:
            scores |= mean_over_raters(
                [self.measures.scores(truth, self.measure_factors) for truth in self.true_voxels]
            )
        return scores

    def rater_scores(self) -> Row:
        """What only several raters can show. Its outlines are those that are written, if any are."""
        if len(self.truths) < 2:
            return {}
        raters, shape = self.true_voxels, self.prediction.outlined().shape
        shares = [sum(map(len, rater.values())) / math.prod(shape) for rater in raters]
        if max(shares) > 0.8 and min(shares) < 0.2:
            logger.warning("%s: one rater marks nearly the whole image. Is that mask inverted?", self.case.name)
        drawn = islice(self.plausible_masks(self._rng()), self.measuring.num_outlines or _NUM_SCORED_OUTLINES)
        outlines = [{value: flat_indices(*boxed, shape) for value, boxed in masks.items()} for masks in drawn]
        scores = {"raters": len(raters), "rater_dice": dice_between(raters)}
        return scores | outlines_against_raters(outlines or [self.prediction.outlined().voxels], raters)

    def as_example(self) -> Example:
        unions = {label: union.example for label, union in self.unions_to_calibrate.items() if union.true_sizes}
        return Example(self.evidence, traits_of(self.prediction), self.true_dices, unions)

    def verdict_scores(self) -> Row:
        """Its verdict beside its truth, as columns of ``scores.csv``. Each is NaN where there is no such claim."""
        verdict, dice = self.verdict, Example(self.evidence, {}, self.true_dices).dice
        scores = {
            "verdict_dice": dice,
            "expected_dice_error": abs(verdict.expected_dice - dice),
            "dice_bound_coverage": holds(verdict.expected_dice_low, dice, 1),
            "void": float(verdict.is_void),
        }
        if self.measuring.min_dice is not None:
            is_accepted = not verdict.reason
            scores["accepted"] = float(is_accepted)
            scores["wrongly_accepted"] = float(is_accepted and dice < self.measuring.min_dice)
        return scores

    def map(self, name: str) -> MetaTensor | None:
        """As the prediction's, but calibrated."""
        return self.prediction.map(name)

    @property
    def value_names(self) -> dict[int, str]:
        """The name of each value of its "seg" that is a whole structure."""
        return self.prediction.names

    def write_maps(self, output_dir: Path, case: str, names: Sequence[str]) -> None:
        """Those of the named maps that it has."""
        for name in names:
            map_ = self.map(name)
            if map_ is not None:
                write_map(map_, output_dir, case, name, self.value_names)

    @abstractmethod
    def plausible_masks(self, rng: np.random.Generator) -> Iterator[BoxedMasks]:
        """As the prediction's, but calibrated."""

    @abstractmethod
    def outlines(self, rng: np.random.Generator) -> Iterator[MetaTensor]:
        """The same as labels in the form of "seg"."""

    def write_outlines(self, output_dir: Path, case: str) -> None:
        for name, outline in zip(outline_names(self.measuring.num_outlines), self.outlines(self._rng()), strict=False):
            write_map(outline, output_dir, case, name, self.value_names)

    @abstractmethod
    def review_entry(self) -> Row:
        """What ``write_review`` takes of a case."""

    @abstractmethod
    def score_note(self) -> Row:
        """Its "scores" against the truth, its bins of "reliability" by kind, and whatever else a summary needs."""

    @abstractmethod
    def calibration_note(self) -> Row:
        """What a calibration is fitted to, of an uncalibrated result."""

    def _rng(self) -> np.random.Generator:
        # With the scan's own number, so that the first outlines of all cases are not large or small together.
        return np.random.default_rng([self.seed % 2**64, report_id(self.prediction.image)])


def holds(low: float, truth: float, high: float) -> float:
    """1 or 0, and NaN where there is no interval."""
    return math.nan if math.isnan(low) else float(low <= truth <= high)


def structure_row(result: CaseResult, value: int, is_calibrated: bool) -> Row:
    """A structure's row of ``structures.csv``."""
    row, size_name = result.row, result.size_name
    named = {"label": value, "structure": result.prediction.name_of(value), "confidence": row[f"confidence_{value}"]}
    sizes = {f"{size_name}{end}": row[f"{size_name}_{value}{end}"] for end in ("", "_low", "_high", "_spread")}
    has_factor = f"volume_{value}" in result.calibration.interval_factors
    interval = {"calibrated": is_calibrated, "interval_level": row["interval_level"] if has_factor else math.nan}
    if result.measuring.has_measures:
        sizes |= result.measures.columns(value, result.measure_factors)
    margins = result.margins.structure_columns(value) if result.measuring.margins else {}
    truth = result.truth_columns(result.sizes[value], result.true_sizes.get(value, ()))
    return named | sizes | interval | result.verdict.structure_columns(value) | margins | truth

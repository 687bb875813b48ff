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
from monai_uq.io.map_files import outline_names, write_map
from monai_uq.metrics.raters import outlines_against_raters
from monai_uq.prediction.confidence import Measuring
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.outlines import BoxedMasks, flat_indices
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.traits import traits_of
from monai_uq.prediction.truth import TrueVoxels
from monai_uq.report.review import report_id
from monai_uq.workflow.margins import CaseMargins
from monai_uq.workflow.measures import CaseMeasures
from monai_uq.workflow.raters import dice_between, mean_over_raters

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
        seed: of its outlines.
        copies: for a calibration, what the model made of degraded copies of the scan.
    """

    case: dict[str, Any]
    prediction: Prediction
    truths: list[Any]
    measuring: Measuring
    calibration: Fit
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

    @cached_property
    def verdict(self) -> Verdict:
        if not self.is_calibrated:
            return verdict_without_calibration(self.evidence)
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
            logger.warning("%s: one rater marks nearly the whole image. Is that mask inverted?", self.case.get("case"))
        drawn = islice(self.plausible_masks(self._rng()), self.measuring.num_outlines or _NUM_SCORED_OUTLINES)
        outlines = [{value: flat_indices(*boxed, shape) for value, boxed in masks.items()} for masks in drawn]
        scores = {"raters": len(raters), "rater_dice": dice_between(raters)}
        return scores | outlines_against_raters(outlines or [self.prediction.outlined().voxels], raters)

    def as_example(self) -> Example:
        return Example(self.evidence, traits_of(self.prediction), self.true_dices)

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

    def write_maps(self, output_dir: Path, case: str, names: Sequence[str]) -> None:
        """Those of the named maps that it has."""
        for name in names:
            map_ = self.map(name)
            if map_ is not None:
                write_map(map_, output_dir, case, name)

    @abstractmethod
    def plausible_masks(self, rng: np.random.Generator) -> Iterator[BoxedMasks]:
        """As the prediction's, but calibrated."""

    @abstractmethod
    def outlines(self, rng: np.random.Generator) -> Iterator[MetaTensor]:
        """The same as labels in the form of "seg"."""

    def write_outlines(self, output_dir: Path, case: str) -> None:
        for name, outline in zip(outline_names(self.measuring.num_outlines), self.outlines(self._rng()), strict=False):
            write_map(outline, output_dir, case, name)

    @abstractmethod
    def review_entry(self) -> Row:
        """What ``write_review`` takes of a case."""

    @abstractmethod
    def score_note(self) -> Row:
        """Its "scores" against the truth, and whatever else a summary needs."""

    @abstractmethod
    def calibration_note(self) -> Row:
        """What a calibration is fitted to, of an uncalibrated result."""

    def _rng(self) -> np.random.Generator:
        # With the scan's own number, so that the first outlines of all cases are not large or small together.
        return np.random.default_rng([self.seed % 2**64, report_id(self.prediction.image)])


def holds(low: float, truth: float, high: float) -> float:
    """1 or 0, and NaN where there is no interval."""
    return math.nan if math.isnan(low) else float(low <= truth <= high)


def structure_row(result: CaseResult, value: int, size_name: str, is_calibrated: bool) -> Row:
    """A structure's row of ``structures.csv``."""
    row = result.row
    named = {"label": value, "structure": result.prediction.name_of(value), "confidence": row[f"confidence_{value}"]}
    sizes = {f"{size_name}{end}": row[f"{size_name}_{value}{end}"] for end in ("", "_low", "_high")}
    interval = {"calibrated": is_calibrated, "interval_level": row["interval_level"]}
    if result.measuring.has_measures:
        sizes |= result.measures.columns(value, result.measure_factors)
    margins = result.margins.structure_columns(value) if result.measuring.margins else {}
    return named | sizes | interval | result.verdict.structure_columns(value) | margins

"""A labelled case's scores: how good its outline and its maps are, and whether the promises held."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from monai_uq.assessment.lesion_scores import lesion_scores
from monai_uq.assessment.result import CaseResult, RegionResult
from monai_uq.calibration.fit import Estimate, verdict_dice
from monai_uq.io.tables import Row
from monai_uq.metrics.overlap import dice_of_indices, mean_of_defined
from monai_uq.metrics.raters import mean_over_raters, outlines_against_raters
from monai_uq.metrics.surface_errors import SliceScores, region_bins, summarize_areas, summarize_spread
from monai_uq.prediction.map_scores import MapScores, variance_against_raters
from monai_uq.runs.columns import TEMPERED_SCORES

logger = logging.getLogger(__name__)

Figures = dict[str, float]
_NUM_SCORED_OUTLINES = 16


@dataclass(frozen=True)
class Scores:
    """One case's scores by their columns' names. With several raters, each is the mean over them.

    Attributes:
        figures: of its outline and its maps.
        promises: whether its intervals, bounds and decision held. They are no evidence if the calibration has seen it.
        pooled: a surface's figures, each with the number of vertices or contours that it stands for.
        reliability: by kind, the sums (3, bins) of stated probability, observed truth and count.
        slices: the scores of each contour.
    """

    figures: Figures
    promises: Figures
    pooled: list[tuple[Figures, int]] = field(default_factory=list)
    reliability: dict[str, list[list[float]]] = field(default_factory=dict)
    slices: list[SliceScores] = field(default_factory=list)

    @property
    def row(self) -> Row:
        """Its columns of ``scores.csv``."""
        return {**self.figures, **self.promises}


def score(result: CaseResult) -> Scores:
    """Score a result against the labels of its case."""
    comparison, size_name = result.comparison, result.prediction.grid.size_name
    figures, promises = {"mean_dice": comparison.mean_dice}, Figures()
    of_structures = [
        {"dice": comparison.dice(region)} | comparison.distances(region) for region in comparison.structures
    ]
    for name in of_structures[0]:
        figures |= {
            f"{name}_{region.id}": own[name] for region, own in zip(comparison.structures, of_structures, strict=True)
        }
    figures |= mean_over_raters([rater.scores() for rater in comparison.of_maps]) | {"confidence": result.confidence}
    reliability = {"probabilities": _pooled_bins(comparison.of_maps)}
    if result.calibration and result.calibration.probabilities.temperature != 1 and result.prediction.probabilities:
        # So that this run can be compared with one that has no temperature.
        untempered = [MapScores(result.uncalibrated, truth.voxels) for truth in comparison.whole_truths]
        plain = mean_over_raters([rater.scores() for rater in untempered])
        figures |= {f"untempered_{name}": plain[name] for name in TEMPERED_SCORES if name in plain}
        reliability["untempered"] = _pooled_bins(untempered)
    for own in (*result.of_kind("structure"), *result.of_kind("union")):
        if not math.isnan(dice := comparison.dice(own.region)):
            figures[f"dice_{own.region.id}"] = dice
        if true_sizes := comparison.true_sizes(own.region):
            errors, held = interval_scores(f"volume_{own.region.id}", own.size, true_sizes)
            figures, promises = figures | errors, promises | held | _margin_and_measure_scores(result, own)
    for region in (*comparison.structures, *(own.region for own in result.of_kind("union"))):
        true_size = mean_of_defined(comparison.true_sizes(region))
        figures |= {
            f"true_{size_name}_{region.id}": true_size,
            f"volume_{region.id}_signed_error": region.size - true_size,
        }
    of_verdict, held = _verdict_scores(result)
    figures, promises = figures | of_verdict | _rater_scores(result), promises | held
    of_lesions, held = lesion_scores(result)
    figures, promises = figures | of_lesions, promises | held
    reliability = {kind: bins for kind, bins in reliability.items() if bins}
    return _with_vertices(Scores(figures, promises, reliability=reliability), result)


def interval_scores(name: str, estimate: Estimate, truths: Sequence[float]) -> tuple[Figures, Figures]:
    """Return an estimate's error and width against the raters' true values, and apart from those its coverage."""
    error = mean_of_defined(abs(estimate.value - true) for true in truths)
    figures = {f"{name}_mean_error": error, f"{name}_interval_width": estimate.high - estimate.low}
    return figures, {f"{name}_interval_coverage": mean_of_defined(map(estimate.holds, truths))}


def _margin_and_measure_scores(result: CaseResult, own: RegionResult) -> Figures:
    held, true_voxels = {}, result.comparison.true_voxels(own.region)
    if own.margins:
        holds = [own.margins.hold(voxels, result.prediction.shape) for voxels in true_voxels]
        held[f"margin_{own.region.id}_coverage"] = float(np.mean(holds))
    promised = {name: estimate for name, estimate in own.measures.items() if estimate.has_interval}
    true_measures = list(map(result.measured.of_voxels, true_voxels)) if result.measured and promised else []
    for name, estimate in promised.items():
        holding = (estimate.holds(true.get(name, math.nan)) for true in true_measures)
        held[f"{name}_{own.region.id}_interval_coverage"] = mean_of_defined(holding)
    return held


def _verdict_scores(result: CaseResult) -> tuple[Figures, Figures]:
    """Return how its verdict fared, and apart from that whether the verdict's promises held."""
    verdict, comparison, min_dice = result.verdict, result.comparison, result.options.min_dice
    dice = verdict_dice([comparison.dice(region) for region in filter(comparison.is_there, comparison.structures)])
    figures = {"verdict_dice": dice, "void": float(verdict.is_void)}
    bound = Estimate(verdict.expected_dice, verdict.expected_dice_low, 1.0)
    promises = {"expected_dice_error": abs(verdict.expected_dice - dice), "dice_bound_coverage": bound.holds(dice)}
    if min_dice is not None:
        figures["accepted"] = float(not verdict.reason)
        promises["wrongly_accepted"] = float(not verdict.reason and dice < min_dice)
        promises["wrong_among_accepted"] = math.nan if verdict.reason else float(dice < min_dice)
    return figures, promises


def _rater_scores(result: CaseResult) -> Figures:
    """Return what only several raters can show. The outlines that are scored are those that are written, if any are."""
    raters, shape = [truth.voxels for truth in result.comparison.whole_truths], result.prediction.shape
    if len(raters) < 2:
        return {}
    shares = [sum(map(len, rater.values())) / math.prod(shape) for rater in raters]
    if max(shares) > 0.8 and min(shares) < 0.2:
        logger.warning("%s: one rater marks nearly the whole image. Is that mask inverted?", result.case.name)
    drawn = result.drawn_masks(result.options.num_outlines or _NUM_SCORED_OUTLINES)
    outlines = [{mask.value: mask.voxels(shape) for mask in masks} for masks in drawn]
    outlines = outlines or [{region.value: region.voxels for region in result.prediction.regions}]
    between = mean_of_defined(
        mean_of_defined(dice_of_indices(first[value], second[value]) for value in first.keys() & second.keys())
        for first, second in combinations(raters, 2)
    )
    scores = {"raters": len(raters), "rater_dice": between} | outlines_against_raters(outlines, raters)
    return scores | variance_against_raters(result.comparison.of_maps)


def _with_vertices(scores: Scores, result: CaseResult) -> Scores:
    """Add the scores of a surface's vertices and contours, if the prediction has any."""
    errors, surface = result.comparison.surface_errors, result.prediction.surface
    if errors is None or surface is None:
        return scores
    pooled = [(summarize_spread(errors, surface.calibration), len(errors.squared_radii))]
    pooled += [
        (summarize_areas(name, rows, surface.calibration), len(rows))
        for name, rows in errors.areas.items()
        if len(rows)
    ]
    pooled = [] if result.calibration and result.verdict.has_void_part else pooled
    reliability = {"regions": region_bins(errors, surface.calibration)}
    return Scores({**scores.figures, **errors.scores}, scores.promises, pooled, reliability, errors.slices)


def _pooled_bins(raters: Iterable[MapScores]) -> list[list[float]]:
    """Return the reliability (3, bins), summed over structures and averaged over raters, or nothing."""
    bins = [rater.reliability.sum(axis=0) for rater in raters if rater.probabilities]
    return np.mean(bins, axis=0).tolist() if bins else []

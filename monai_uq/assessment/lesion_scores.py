"""How well a labelled case's lesions are detected, and whether the promises about them held."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from monai_uq.assessment.result import CaseResult, RegionResult
from monai_uq.calibration.lesion_keeping import Keeping, KeptCounts, shown_false_shares
from monai_uq.metrics.lesion_matching import LesionCounts, LesionMatch
from monai_uq.metrics.raters import mean_over_raters
from monai_uq.prediction.lesion_truth import RaterLesions

Figures = dict[str, float]


@dataclass(frozen=True)
class KeptAtLevels:
    """What keeping pieces at several levels of ``max_false_share`` leaves of one scan, against one rater.

    Attributes:
        thresholds: the least ``p_true`` at each of the ``false_shares``. It is above 1 where nothing can be kept.
    """

    false_shares: list[float]
    thresholds: list[float]
    counts: KeptCounts

    @classmethod
    def of(cls, keeping: Keeping, false_shares: list[float], p_true: np.ndarray, match: LesionMatch) -> Self:
        # Notes are stored as JSON, which has no infinity.
        thresholds = np.minimum([keeping.threshold_for(share) for share in false_shares], 2)
        counts = KeptCounts.of(p_true, match.is_true, match.highest_over_pieces(p_true), thresholds)
        return cls(false_shares, thresholds.tolist(), counts)


@dataclass(frozen=True)
class RaterScores:
    """What the tables over all cases need of one structure's lesions, against one rater.

    Attributes:
        by_size: the counts of the pieces and the lesions whose size lies from 10**K to 10**(K + 1), by that K.
        p_true, sizes, is_true: of each found piece that has a ``p_true``.
        kept: None if the calibration has no thresholds for this scan.
    """

    label: int
    size_name: str
    by_size: dict[int, LesionCounts]
    p_true: list[float]
    sizes: list[float]
    is_true: list[bool]
    kept: KeptAtLevels | None


def lesion_scores(result: CaseResult) -> tuple[Figures, Figures]:
    """Return each structure's scores of detection, and apart from those whether the promises held."""
    figures, promises = Figures(), Figures()
    judged = {own.region.value: own for own in result.of_kind("structure")}
    for value, raters in result.true_lesions.items():
        figures |= _of_label(value, [_detection(rater) for rater in raters])
        if value in judged:
            promises |= _of_label(value, [_promises(judged[value], rater) for rater in raters])
    return figures, promises


def rater_scores(result: CaseResult) -> list[RaterScores]:
    """Return one entry for each labelled structure and each of its raters."""
    scores, voxel_size = [], result.prediction.voxel_size
    false_shares = shown_false_shares(result.options.max_false_share)
    void = {own.region.value for own in result.of_kind("structure") if own.verdict.is_void}
    for structure in result.prediction.structures_of(result.true_lesions):
        p_true = np.array([own.p_true for own in _found_pieces(result, structure.value)])
        keeping = result.calibration.lesions.of(structure).keeping if result.calibration else None
        has_chance = np.isfinite(p_true)
        is_judged = structure.value not in void and has_chance.all()
        for match in (rater.found for rater in result.true_lesions[structure.value]):
            scores.append(
                RaterScores(
                    label=structure.value,
                    size_name=result.prediction.grid.size_name,
                    by_size=_counts_by_size(match, voxel_size),
                    p_true=p_true[has_chance].tolist(),
                    sizes=(match.piece_sizes[has_chance] * voxel_size).tolist(),
                    is_true=match.is_true[has_chance].tolist(),
                    kept=KeptAtLevels.of(keeping, false_shares, p_true, match) if keeping and is_judged else None,
                )
            )
    return scores


def _found_pieces(result: CaseResult, value: int) -> list[RegionResult]:
    return [own for own in result.of_kind("lesion") if own.region.value == value]


def _of_label(value: int, of_raters: Sequence[Figures]) -> Figures:
    """Return the raters' mean of each figure, with the label value in the place of {} in its name."""
    return {name.format(value): figure for name, figure in mean_over_raters(of_raters).items()}


def _detection(rater: RaterLesions) -> Figures:
    match = rater.found
    return {f"lesion_{name}_{{}}": figure for name, figure in match.counts().scores.items()} | {
        "lesion_count_{}_error": abs(len(match.piece_sizes) - len(match.lesion_sizes)),
        "split_lesions_{}": int(np.sum(match.pieces_per_lesion > 1)),
        "merging_pieces_{}": int(np.sum(match.lesions_per_piece > 1)),
    }


def _promises(structure: RegionResult, rater: RaterLesions) -> Figures:
    count, match = structure.lesion_count, rater.found
    assert count
    return {
        "lesion_count_{}_interval_coverage": count.holds(len(rater.lesions)),
        "lesion_count_{}_interval_width": count.high - count.low,
        "p_missed_{}_brier": (structure.p_missed - (not match.is_detected.all())) ** 2,
    }


def _counts_by_size(match: LesionMatch, voxel_size: float) -> dict[int, LesionCounts]:
    """Return the counts of the pieces and the lesions whose size lies from 10**K to 10**(K + 1), by that K."""
    # Ten voxels of 0.001 ml must not fall short of 0.01 by a rounding error.
    of_pieces, of_lesions = (
        np.floor(np.log10(sizes * voxel_size) + 1e-6).astype(int) for sizes in (match.piece_sizes, match.lesion_sizes)
    )
    decades = np.union1d(of_pieces, of_lesions).tolist()
    return {decade: match.counts(of_pieces == decade, of_lesions == decade) for decade in decades}

"""The one path from a prediction to its result, whoever has run the model."""

import math
from collections.abc import Sequence
from dataclasses import replace

from monai_uq.assessment.result import CaseResult, RegionResult
from monai_uq.base.regions import Region
from monai_uq.calibration.calibration import Calibration
from monai_uq.calibration.lesions import LesionFit, LesionRules
from monai_uq.calibration.verdict import verdict_without_calibration
from monai_uq.models.model import Scan
from monai_uq.prediction.comparison import Comparison, Truth
from monai_uq.prediction.confidence import case_confidence, confidence_of
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.findings import findings_in_scan, findings_of
from monai_uq.prediction.lesion_truth import by_structure
from monai_uq.prediction.measures import CaseMeasures
from monai_uq.prediction.options import Options
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.survey import survey_of
from monai_uq.prediction.thresholds import resolve_thresholds
from monai_uq.prediction.traits import traits_of

_NO_PROMISES = Calibration()


def judge(
    scan: Scan,
    prediction: Prediction,
    calibration: Calibration | None,
    options: Options,
    truths: Sequence[Truth] = (),
    seed: int = 0,
) -> CaseResult:
    """Judge an uncalibrated prediction, calibrate it, and estimate each of its regions.

    Args:
        truths: none, one, or one a rater.
        seed: of its outlines.
    """
    calibration = calibration and calibration.fitting(prediction.key | {"unit": prediction.grid.size_name})
    fits = calibration or _NO_PROMISES
    always_present = fits.verdicts.expected_in(prediction, options.always_present)
    evidence = Evidence.of(prediction).expecting(always_present, fits.verdicts.tolerates_misses)
    if calibration:
        traits = traits_of(prediction) if fits.verdicts.familiarity else {}
        names = prediction.structure_names
        min_dices = resolve_thresholds(options.min_dices, names, options.unions, prediction.has_fixed_structures)
        verdict = fits.verdicts.judge(evidence, traits, names, options.min_dice, min_dices)
    else:
        verdict = verdict_without_calibration(evidence, prediction.names)
    calibrated = fits.surface.apply(fits.probabilities.apply(prediction), verdict.has_void_part)
    measured = (
        CaseMeasures(prediction, options.measures, scan.stored_image) if options.diameter or options.measures else None
    )
    findings = findings_in_scan(survey_of(prediction, with_looks=False))

    def result_of(region: Region) -> RegionResult:
        own = verdict.of_part(region)
        if region.kind == "union" and calibration and not own.is_void:
            own = calibration.verdicts.judge_union(region, options.min_dices.get(region.name, options.min_dice))
        # Intervals and margins were fitted to uncalibrated predictions, and so are applied to one.
        promises = _NO_PROMISES if own.is_void else fits
        return RegionResult(
            region,
            promises.sizes.estimate(region, prediction),
            confidence_of(region, options.score or prediction.default_score, always_present),
            own,
            promises.measures.estimates(region, measured) if measured else {},
            promises.margins.around(region, prediction) if options.margins else None,
            findings=() if region.place else findings_of(region.values, findings),
        )

    regions = list(map(result_of, (*calibrated.regions, *prediction.unions(options.unions))))
    if options.lesions and not prediction.surface:
        pieces = list(map(result_of, prediction.lesions()))
        regions = _with_lesions([*regions, *pieces], prediction, fits.lesions, options.max_false_share)
    confidence, raw_scores = case_confidence(
        calibrated.regions, [own.confidence for own in regions[: len(calibrated.regions)]]
    )
    comparison = Comparison(calibrated, truths, options.surface_tolerance)
    return CaseResult(
        scan,
        calibrated,
        verdict,
        confidence,
        regions,
        raw_scores,
        calibration,
        options,
        prediction,
        comparison,
        measured,
        seed,
    )


def _with_lesions(
    results: Sequence[RegionResult], prediction: Prediction, fit: LesionFit, max_false_share: float | None
) -> list[RegionResult]:
    """Give each structure of an uncalibrated prediction its number of lesions, and each piece its chance."""
    by_id = {own.region.id: own for own in results}
    for structure, pieces in by_structure([own.region for own in results if own.region.place], prediction.regions):
        rules = LesionRules() if by_id[structure.id].verdict.is_void else fit.of(structure)
        chances = rules.chances(structure, pieces, prediction)
        by_id[structure.id] = replace(by_id[structure.id], lesion_count=chances.count, p_missed=chances.p_missed)
        threshold = rules.keeping.threshold_for(max_false_share) if rules.keeping and max_false_share else 0
        for piece, p_true in zip(pieces, chances.p_true.tolist(), strict=True):
            # A found piece is never dropped unjudged.
            is_kept = piece.is_found and (math.isnan(p_true) or p_true >= threshold) if max_false_share else None
            by_id[piece.id] = replace(by_id[piece.id], p_true=p_true, is_kept=is_kept)
    return list(by_id.values())

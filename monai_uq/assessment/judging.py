"""The one path from a prediction to its result, whoever has run the model."""

from collections.abc import Sequence

from monai_uq.assessment.result import CaseResult, RegionResult
from monai_uq.base.regions import Region
from monai_uq.calibration.calibration import Calibration
from monai_uq.calibration.verdict import verdict_without_calibration
from monai_uq.models.model import Scan
from monai_uq.prediction.comparison import Comparison, Truth
from monai_uq.prediction.confidence import case_confidence, confidence_of
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.measures import CaseMeasures
from monai_uq.prediction.options import Options
from monai_uq.prediction.prediction import Prediction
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
        )

    regions = [
        result_of(region)
        for region in (
            *calibrated.regions,
            *prediction.unions(options.unions),
            *(prediction.lesions() if options.lesions else ()),
        )
    ]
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

"""A result as rows of the tables. ``docs/outputs.md`` describes each column."""

import math

import numpy as np

from monai_uq.assessment.result import CaseResult, RegionResult
from monai_uq.assessment.scores import score
from monai_uq.base.errors import InputError
from monai_uq.base.findings import finding_columns, summary_of
from monai_uq.base.grid import Grid
from monai_uq.base.regions import Place, Region
from monai_uq.calibration.fit import Estimate
from monai_uq.calibration.verdict import Verdict
from monai_uq.io.tables import Row
from monai_uq.metrics.overlap import mean_of_defined
from monai_uq.prediction.evidence import Evidence
from monai_uq.prediction.lesion_truth import by_structure
from monai_uq.prediction.lesions import places_of


def rows_of(result: CaseResult, table: str) -> list[Row]:
    """Return its rows of "cases", "structures", "lesions" or "scores", without the case's name."""
    if table == "cases":
        return [case_row(result)]
    if table == "structures":
        return [*region_rows(result, "structure"), *missed_rows(result), *region_rows(result, "union")]
    if table == "lesions" and result.options.lesions:
        return lesion_rows(result)
    if table == "scores" and result.comparison.truths:
        # Whether promises hold is for evaluate to say, which knows the patients who made the calibration.
        return [{**score(result).figures}]
    raise InputError(
        f'This result has no table {table!r}. It has "cases" and "structures", "lesions" with lesions=True, and '
        '"scores" if its Case has a label.'
    )


def case_row(result: CaseResult) -> Row:
    """Return its columns of ``cases.csv``."""
    structures, verdict, size_name = result.of_kind("structure"), result.verdict, result.prediction.grid.size_name
    row: Row = {"confidence": result.confidence}
    for own in structures:
        row |= estimate_columns(f"{size_name}_{own.region.id}", own.size)
    found = [own for own in structures if own.region.is_found]
    row["calibrated"] = bool(structures) and all(own.size.has_interval for own in found or structures)
    row["interval_level"] = result.calibration.guarantee.level if result.calibration else math.nan
    row |= _dice_columns(verdict) | {"familiarity": verdict.familiarity, "accepted_up_to": verdict.accepted_up_to}
    row |= _decision_columns(verdict)
    row["findings"] = summary_of({"structure": own.region.name, **finding_columns(own.findings)} for own in structures)
    row |= {f"confidence_{own.region.id}": own.confidence for own in structures}
    row |= {
        "soft_dice": Evidence.of(result.uncalibrated).soft_dice,
        **result.raw_scores,
        **result.prediction.mean_variances(),
    }
    for own in result.of_kind("union"):
        row |= estimate_columns(f"{size_name}_{own.region.id}", own.size)
    return row


def region_rows(result: CaseResult, kind: str) -> list[Row]:
    """Return the rows of ``structures.csv`` of each "structure", or of each "union"."""
    return [_region_row(result, own) for own in result.regions if own.region.kind == kind]


def missed_rows(result: CaseResult) -> list[Row]:
    """Return the rows of ``structures.csv`` of the structures that only the truth holds."""
    size_name = result.prediction.grid.size_name
    return [
        {"label": region.value, "structure": region.name, size_name: 0.0, **_truth_columns(result, region)}
        for region in result.comparison.structures
        if region.value not in result.prediction.values
    ]


def lesion_rows(result: CaseResult) -> list[Row]:
    """Return its rows of ``lesions.csv``. Sizes and places in mm are left out where they are unknown."""
    rows, pieces, true_shares = [], result.pieces, dict[Region, float]()
    for structure, own_pieces in by_structure([own.region for own in pieces], result.prediction.regions):
        if raters := result.true_lesions.get(structure.value):
            true_shares |= zip(own_pieces, np.mean([rater.is_true for rater in raters], axis=0).tolist(), strict=True)
    for own in pieces:
        region, place = own.region, own.region.place
        assert place
        row: Row = {"label": region.value, "lesion": place.number, "found": region.is_found, "p_true": own.p_true}
        row |= {} if own.is_kept is None else {"kept": own.is_kept}
        if region in true_shares:
            row["is_true"] = true_shares[region] >= 0.5
            row |= {"rater_share": true_shares[region]} if len(result.comparison.truths) > 1 else {}
        row |= _piece_columns(len(region.voxels), region.size, place, result.prediction.grid)
        mean_probability = region.doubt.mean_probability if region.doubt else math.nan
        rows.append(row | {"confidence": own.confidence, "mean_probability": mean_probability})
    return rows


def true_lesion_rows(result: CaseResult) -> list[Row]:
    """Return its rows of ``true_lesions.csv``: each true lesion, with the number of pieces that overlap it."""
    rows, prediction = [], result.prediction
    for value, raters in result.true_lesions.items():
        for number, rater in enumerate(raters, start=1):
            overlapping, dices = rater.found.pieces_per_lesion.tolist(), rater.found.dices.tolist()
            places = places_of(rater.lesions, prediction)
            for voxels, place, count, dice in zip(rater.lesions, places, overlapping, dices, strict=True):
                row: Row = {"label": value} | ({"rater": number} if len(result.comparison.truths) > 1 else {})
                row |= _piece_columns(len(voxels), len(voxels) * prediction.voxel_size, place, prediction.grid)
                rows.append(row | {"pieces": count, "dice": dice})
    return rows


def estimate_columns(name: str, estimate: Estimate, with_spread: bool = True) -> Row:
    """Return an estimate as the column of this name, and those of its interval and its spread."""
    row: Row = {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return row | ({f"{name}_spread": estimate.spread} if with_spread else {})


def _region_row(result: CaseResult, own: RegionResult) -> Row:
    region, grid, calibration = own.region, result.prediction.grid, result.calibration
    is_union = region.kind == "union"
    row: Row = {"label": region.id if is_union else region.value, "structure": region.name}
    row |= {} if is_union else {"confidence": own.confidence}
    row |= estimate_columns(grid.size_name, own.size)
    for name, estimate in own.measures.items():
        row |= estimate_columns(name, estimate, with_spread=False)
    is_known = calibration and (own.size.has_interval or region.id in calibration.sizes.rules)
    level = calibration.guarantee.level if calibration and is_known else math.nan
    row |= {"calibrated": own.size.has_interval, "interval_level": level} | _dice_columns(own.verdict)
    row |= _decision_columns(own.verdict) | finding_columns(own.findings)
    row |= _lesion_columns(result, own)
    if own.margins:
        unit = "mm" if grid.measured_axes else "pixels"
        row |= {f"inner_margin_{unit}": own.margins.inner_width, f"outer_margin_{unit}": own.margins.outer_width}
        row["margin_share"] = own.margins.share
    if result.comparison.truths:
        row |= _truth_columns(result, region)
        row |= {} if is_union else result.comparison.distances(region)
    return row


def _dice_columns(verdict: Verdict) -> Row:
    return {"expected_dice": verdict.expected_dice, "expected_dice_low": verdict.expected_dice_low}


def _decision_columns(verdict: Verdict) -> Row:
    return {
        "decision": verdict.decision,
        "reason": verdict.reason,
        "void": verdict.is_void,
        "unfamiliar_in": verdict.unfamiliar_in,
    }


def _truth_columns(result: CaseResult, region: Region) -> Row:
    true_size = mean_of_defined(result.comparison.true_sizes(region))
    row: Row = {f"true_{result.prediction.grid.size_name}": true_size, "signed_error": region.size - true_size}
    row["dice"] = result.comparison.dice(region)
    if region.kind == "structure" and (raters := result.true_lesions.get(region.value)):
        row["true_lesion_count"] = mean_of_defined(len(rater.lesions) for rater in raters)
        row["missed_lesions"] = mean_of_defined(int(np.sum(~rater.found.is_detected)) for rater in raters)
    return row


def _piece_columns(num_voxels: int, size: float, place: Place, grid: Grid) -> Row:
    row: Row = {"voxels": num_voxels}
    row |= {grid.size_name: size} if grid.measured_axes else {}
    row |= zip(("r_mm", "a_mm", "s_mm"), place.ras_mm or (), strict=False)
    return row | dict(zip(("i", "j", "k"), place.index, strict=True))


def _lesion_columns(result: CaseResult, own: RegionResult) -> Row:
    if own.lesion_count is None:
        return {}
    row = estimate_columns("lesion_count", own.lesion_count, with_spread=False) | {"p_missed": own.p_missed}
    if result.options.max_false_share is not None:
        pieces = [piece for piece in result.of_kind("lesion") if piece.region.value == own.region.value]
        row["lesions_kept"] = sum(bool(piece.is_kept) for piece in pieces)
        row["expected_true_dropped"] = math.fsum(piece.p_true for piece in pieces if not piece.is_kept)
    return row

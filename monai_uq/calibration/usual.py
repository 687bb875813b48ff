"""The findings of a cohort's structures, by what is usual in that cohort."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from monai_uq.base.findings import Finding
from monai_uq.calibration.usual_brightness import outlying_brightness
from monai_uq.calibration.usual_ends import abrupt_ends
from monai_uq.calibration.usual_figures import CohortFigures
from monai_uq.calibration.usual_places import Arrangement
from monai_uq.calibration.usual_range import MIN_CASES
from monai_uq.calibration.usual_sizes import outlying_sizes
from monai_uq.prediction.findings import Findings, Habit, add_finding, findings_in_scan, reversed_pairs
from monai_uq.prediction.survey import ScanSurvey

logger = logging.getLogger(__name__)

# What this share of a cohort has is usual.
_USUAL = 0.75
_MAX_USUAL_PIECES = 4


def findings_in_cohort(scans: Mapping[str, ScanSurvey]) -> dict[str, Findings]:
    """Return the findings of each structure of each scan, by the cases' names and the label values.

    Scans are compared only with those whose sizes have the same unit. A few scans get those findings that need few.
    """
    findings: dict[str, Findings] = {}
    for size_name in {scan.size_name for scan in scans.values()}:
        alike = {case: scan for case, scan in scans.items() if scan.size_name == size_name}
        findings |= dict(zip(alike, _findings_among(list(alike.values())), strict=True))
    return {case: findings[case] for case in scans}


def _findings_among(scans: Sequence[ScanSurvey]) -> list[Findings]:
    habits = {value: _habit(scans, value) for value in {value for scan in scans for value in scan.found}}
    by_sides = _are_sides_believable(scans)
    findings = [findings_in_scan(scan, habits, by_sides) for scan in scans]
    if not habits:
        return findings

    def add(found: Iterable[tuple[int, int, Finding]]) -> None:
        for case, value, finding in list(found):
            add_finding(findings[case][value], finding)

    # Each step leaves out what an earlier one has explained.
    cohort = CohortFigures(scans, findings)
    arrangement = Arrangement(cohort)
    add(arrangement.exchanged())
    add(arrangement.misplaced())
    add(arrangement.mirrored())
    add(arrangement.absent())
    add(abrupt_ends(cohort))
    add(outlying_sizes(cohort))
    add(outlying_brightness(cohort))
    return findings


def _habit(scans: Sequence[ScanSurvey], value: int) -> Habit:
    found = [scan.found[value] for scan in scans if value in scan.found]
    if len(found) < MIN_CASES - 1:
        return Habit()
    num_pieces, count = Counter(own.num_pieces for own in found).most_common(1)[0]
    is_steady = count >= _USUAL * len(found) and num_pieces <= _MAX_USUAL_PIECES
    has_gaps = sum(own.gap is not None and own.gap.is_abrupt for own in found) > len(found) / 2
    return Habit(num_pieces if is_steady else None, has_gaps)


def _are_sides_believable(scans: Sequence[ScanSurvey]) -> bool:
    """Return False, and say so once, if nearly all scans have left and right the other way round."""
    are_reversed = [
        own for scan in scans if scan.is_oriented and not scan.is_flat for own in reversed_pairs(scan).values()
    ]
    if len(scans) < MIN_CASES or sum(are_reversed) <= _USUAL * len(are_reversed):
        return True
    logger.warning(
        "In nearly all scans, the structures that are named left lie on the patient's right. Either the files' headers "
        "are mirrored, or the names are. Only the scans that differ from the rest get a finding for their sides."
    )
    return False

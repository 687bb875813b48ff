"""Structures that end abruptly inside the scan where the cohort's taper, as if a tool or a rater had stopped."""

from collections.abc import Iterator

import numpy as np
from nibabel.orientations import io_orientation

from monai_uq.base.findings import Finding
from monai_uq.calibration.usual_figures import CohortFigures
from monai_uq.calibration.usual_range import UsualRange
from monai_uq.calibration.usual_scores import few_outliers
from monai_uq.io.anatomy import is_scattered
from monai_uq.prediction.survey import End, ScanSurvey, StructureSurvey

# The last section must have this share of the widest, and lie so many standard deviations above the usual.
_MIN_SHARE, _OUTLYING = 0.65, 4.0
_MIN_SHARE_SCALE = 0.08
# Anything of fewer slices ends abruptly.
_MIN_SLICES = 3


def abrupt_ends(cohort: CohortFigures) -> Iterator[tuple[int, int, Finding]]:
    """Yield the row, the label value and the finding of each structure that lacks its first or last slices."""
    is_explained = cohort.has("wrong_side", "cut_off")
    for column, (value, name) in enumerate(cohort.names.items()):
        ends = [
            {} if is_scattered(name) or value not in scan.found or is_known else _by_direction(scan.found[value], scan)
            for scan, is_known in zip(cohort.scans, is_explained[:, column], strict=True)
        ]
        for direction in sorted({direction for own in ends for direction in own}):
            shares = np.array([own[direction].share if direction in own else np.nan for own in ends])
            scores = UsualRange.of(shares, _MIN_SHARE_SCALE).scores(shares)
            for case in few_outliers((scores > _OUTLYING) & (shares >= _MIN_SHARE), scores):
                end = ends[case][direction]
                where = f"slice {end.index[end.axis]} of axis {end.axis}"
                detail = f"it ends abruptly at {where}, where it narrows in the other scans"
                yield case, value, Finding("missing_slice", detail, end.index, end.axis)


def _by_direction(own: StructureSurvey, scan: ScanSurvey) -> dict[str, End]:
    """Return a structure's ends by a name under which they compare between scans, however those are stored."""
    if scan.is_flat:
        return {}
    affine = np.array(scan.affine)
    counts = np.round(own.lengths / np.linalg.norm(affine[:3, :3], axis=0))
    ends = [end for end in own.ends if counts[end.axis] >= _MIN_SLICES]
    if scan.stack_axis is not None:
        # A heart's base is blunt, and may be stored first or last.
        along = [end for end in ends if end.axis == scan.stack_axis]
        return {"apex": min(along, key=lambda end: end.share)} if along else {}
    world, signs = io_orientation(affine).astype(int).T
    return {
        f"{world[end.axis]}{'+' if end.is_upper == (signs[end.axis] > 0) else '-'}": end
        for end in ends
        if end.index[end.axis] not in scan.view[end.axis]
    }

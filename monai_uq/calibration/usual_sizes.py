"""Structures whose size or brightness is outlying in their cohort."""

from collections.abc import Iterator, Sequence

import numpy as np

from monai_uq.base.findings import Finding
from monai_uq.base.grid import UNITS
from monai_uq.calibration.usual_figures import CohortFigures
from monai_uq.calibration.usual_range import UsualRange, median_of_known

# In standard deviations. The lesser one is enough where something else is outlying too.
OUTLYING, _UNUSUAL = 3.0, 1.5
# Of the logarithms, so that a cohort of near copies does not make a few per cent outlying.
MIN_SIZE_SCALE, MIN_BRIGHTNESS_SCALE = 0.08, 0.03
# More outliers on one side than this share are a group of their own, such as scans without contrast.
_MAX_OUTLIERS = 0.25


def outlying_sizes(cohort: CohortFigures) -> Iterator[tuple[int, int, Finding]]:
    """Yield the row, the label value and the finding of each structure that is too large or too small.

    A large patient has large organs, so a size is also compared with its neighbours'. An outline that is too wide or
    too tight follows no edge of the image, which counts against an unusual size too.
    """
    whole = np.where(cohort.has("wrong_side"), np.nan, cohort.log_sizes)
    usual, measured = UsualRange.of(whole, MIN_SIZE_SCALE), np.log(cohort.table(lambda own: own.size or None))
    # A lower bound can still be too large.
    plain = np.where(np.isnan(cohort.log_sizes), usual.scores(measured).clip(min=0), usual.scores(whole))
    edges = np.log(cohort.table(lambda own: own.look and own.look.edge))
    bluntness = np.nan_to_num(-UsualRange.of(edges, MIN_SIZE_SCALE).scores(edges)).clip(min=0)
    deviations = whole - usual.centre
    for column, value in enumerate(cohort.values):
        own, near = plain[:, column], cohort.neighbours[column]
        references = [median_of_known(deviations[:, near], axis=1), *deviations[:, near].T] if len(near) else []
        relative = _scores_beside(whole[:, column], references, MIN_SIZE_SCALE, own)
        strongest = np.fmax(np.abs(own), relative * np.sign(own))
        is_outlying = (np.abs(own) > _UNUSUAL) & (strongest > OUTLYING)
        is_outlying |= (np.abs(own) > 1) & (np.hypot(strongest, bluntness[:, column]) > OUTLYING + 0.5)
        for case in _few(is_outlying, own):
            unit, typical = UNITS[cohort.scans[case].size_name], np.exp(usual.centre[column])
            size, word = np.exp(measured[case, column]), "large" if own[case] > 0 else "small"
            detail = f"it is unusually {word}, with {_rounded(size)} {unit} where the median is {_rounded(typical)}"
            yield case, value, Finding("size", detail)


def outlying_brightness(cohort: CohortFigures) -> Iterator[tuple[int, int, Finding]]:
    """Yield the row, the label value and the finding of each structure that is too bright or too dark.

    A CT's intensities have a unit, and an MR image's have none. So each structure is compared with whatever its
    brightness follows most closely in the cohort: nothing, the scan, its surroundings, or the other structures.
    """
    inside = np.where(cohort.has("wrong_side"), np.nan, np.log(cohort.table(lambda own: own.look and own.look.inside)))
    around = np.log(cohort.table(lambda own: own.look and own.look.around))
    scan = np.log(cohort.table(lambda own: own.look and own.look.scan))
    deviations = inside - scan - median_of_known(inside - scan)
    for column, value in enumerate(cohort.values):
        own, near = inside[:, column], cohort.neighbours[column]
        plain = _scores_beside(own, [np.zeros(len(own)), scan[:, column]], MIN_BRIGHTNESS_SCALE)
        others = [scan[:, column] + median_of_known(deviations[:, near], axis=1)] if len(near) else []
        relative = _scores_beside(own, [around[:, column], *others], MIN_BRIGHTNESS_SCALE, plain)
        strongest = np.fmax(np.abs(plain), relative * np.sign(plain))
        for case in _few((np.abs(plain) > _UNUSUAL) & (strongest > OUTLYING + 0.5), plain):
            word = "brighter" if plain[case] > 0 else "darker"
            yield case, value, Finding("brightness", f"it is much {word} than in the other scans")


def _scores_beside(
    figures: np.ndarray, references: Sequence[np.ndarray], min_scale: float, otherwise: np.ndarray | None = None
) -> np.ndarray:
    """Return the scores of a structure's logarithms (cases,) less those of the reference that they follow best."""
    differences = figures[:, None] - np.reshape(references, (-1, len(figures))).T
    usual = UsualRange.of(differences, min_scale)
    if np.isnan(usual.scale).all():
        return np.full(len(figures), np.nan) if otherwise is None else otherwise
    # A reference that few cases have may fit them by chance.
    return usual.scores(differences)[:, np.nanargmin(usual.scale * (1 + 3 / usual.count.clip(min=1)))]


def _few(is_outlying: np.ndarray, scores: np.ndarray) -> Iterator[int]:
    """Yield the outlying cases of each side on which they are few."""
    for side in (scores > 0, scores < 0):
        cases = np.flatnonzero(is_outlying & side)
        yield from cases.tolist() if len(cases) <= max(2, _MAX_OUTLIERS * np.isfinite(scores).sum()) else ()


def _rounded(size: float) -> str:
    return np.format_float_positional(size, precision=3, fractional=False, trim="-")

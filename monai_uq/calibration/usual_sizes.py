"""Structures whose size or brightness is outlying in their cohort."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import stats

from monai_uq.base.findings import Finding
from monai_uq.base.grid import UNITS
from monai_uq.calibration.usual_figures import CohortFigures
from monai_uq.calibration.usual_range import UsualRange, median_of_known

# In standard deviations. The lesser one is enough where something else is outlying too.
OUTLYING, _UNUSUAL = 3.2, 0.5
# Of the logarithms, so that a cohort of near copies does not make a few per cent outlying.
MIN_SIZE_SCALE, MIN_BRIGHTNESS_SCALE = 0.08, 0.03
# More outliers on one side than this share are a group of their own, such as scans without contrast.
_MAX_OUTLIERS = 0.25
_CASES_A_TERM, _MIN_FOR_TAILS = 8, 40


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
    sharpness = np.stack([edges, np.abs(cohort.contrasts)], axis=-1)
    bluntness = np.linalg.norm(np.fmin(UsualRange.of(sharpness, MIN_SIZE_SCALE).scores(sharpness), 0), axis=-1)
    deviations, radii = (
        whole - usual.centre,
        np.where(np.isnan(whole), np.nan, np.log(cohort.table(lambda own: own.radius))),
    )
    for column, value in enumerate(cohort.values):
        own, near = plain[:, column], cohort.neighbours[column]
        references = [
            *deviations[:, near].T,
            _foretold(whole[:, column], *deviations[:, near[:3]].T, *radii[:, near[:3]].T),
        ]
        references += [median_of_known(deviations[:, near], axis=1)] if len(near) else []
        relative = _with_normal_tails(_scores_beside(whole[:, column], references, MIN_SIZE_SCALE))
        strongest = _strongest(own, relative, plain[:, near])
        is_outlying = (strongest > OUTLYING) | (
            (strongest > 1) & (np.hypot(strongest, bluntness[:, column]) > OUTLYING + 0.5)
        )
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
    plain = np.transpose(
        [
            _scores_beside(own, [0 * own, level], MIN_BRIGHTNESS_SCALE)
            for own, level in zip(inside.T, scan.T, strict=True)
        ]
    )
    for column, value in enumerate(cohort.values):
        own, near = inside[:, column], cohort.neighbours[column]
        references = [around[:, column], _foretold(own, scan[:, column], around[:, column], *inside[:, near[:3]].T)]
        references += [scan[:, column] + median_of_known(deviations[:, near], axis=1)] if len(near) else []
        relative = _scores_beside(own, references, MIN_BRIGHTNESS_SCALE)
        # What its surroundings and its neighbours share is the scan's doing.
        is_shared = relative * np.sign(plain[:, column]) < 1.5
        is_outlying = (_strongest(plain[:, column], relative, plain[:, near]) > OUTLYING + 0.5) & ~is_shared
        for case in _few(is_outlying, plain[:, column]):
            word = "brighter" if plain[case, column] > 0 else "darker"
            yield case, value, Finding("brightness", f"it is much {word} than in the other scans")


def _foretold(figures: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Return what a regression on other figures (cases,) expects of these, or NaN if the cases are too few for one."""
    table = np.column_stack([figures, *others])
    design = np.column_stack([np.ones(len(figures)), *others])
    is_usual = (np.abs(UsualRange.of(table, MIN_BRIGHTNESS_SCALE).scores(table)) < OUTLYING).all(axis=1)
    if is_usual.sum() < _CASES_A_TERM * design.shape[1]:
        return np.full(len(figures), np.nan)
    is_fitted = is_usual
    for _ in range(4):
        expected = design @ np.linalg.lstsq(design[is_fitted], figures[is_fitted], rcond=None)[0]
        errors = np.abs(figures - expected)
        is_fitted = is_usual & (errors <= np.quantile(errors[is_usual], 0.85))
    return expected


def _scores_beside(figures: np.ndarray, references: Sequence[np.ndarray], min_scale: float) -> np.ndarray:
    """Return the scores of logarithms (cases,) less those of the reference that they follow best and a case has."""
    differences = figures[:, None] - np.transpose(references)
    usual = UsualRange.of(differences, min_scale)
    # A reference that few cases have may fit them by chance.
    scores = usual.scores(differences)[:, np.argsort(usual.scale * (1 + 3 / usual.count.clip(min=1)))]
    return scores[np.arange(len(scores)), np.isfinite(scores).argmax(axis=1)]


def _with_normal_tails(scores: np.ndarray) -> np.ndarray:
    """Shrink scores of which many are large. A regression may serve most hearts well, and the thickened ones badly."""
    known = np.abs(scores[np.isfinite(scores)])
    return scores / max(1, np.quantile(known, 0.9) / stats.norm.ppf(0.95) if len(known) >= _MIN_FOR_TAILS else 1)


def _strongest(plain: np.ndarray, relative: np.ndarray, of_neighbours: np.ndarray) -> np.ndarray:
    """Return the larger of a structure's scores (cases,): by itself, and beside others unless those are to blame."""
    is_to_blame = np.abs(plain) > np.fmax.reduce(-np.sign(plain)[:, None] * of_neighbours, axis=1, initial=_UNUSUAL)
    return np.fmax(np.abs(plain), np.where(is_to_blame, relative * np.sign(plain), 0))


def _few(is_outlying: np.ndarray, scores: np.ndarray) -> Iterator[int]:
    """Yield the outlying cases of each side on which they are few."""
    for side in (scores > 0, scores < 0):
        cases = np.flatnonzero(is_outlying & side)
        yield from cases.tolist() if len(cases) <= max(2, _MAX_OUTLIERS * np.isfinite(scores).sum()) else ()


def _rounded(size: float) -> str:
    return np.format_float_positional(size, precision=3, fractional=False, trim="-")

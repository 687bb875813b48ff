"""Structures whose size is outlying in their cohort."""

from collections.abc import Iterator

import numpy as np

from monai_uq.base.findings import Finding
from monai_uq.base.grid import UNITS
from monai_uq.calibration.usual_figures import CohortFigures
from monai_uq.calibration.usual_range import MIN_BORDER_SCALE, MIN_SIZE_SCALE, UsualRange, median_of_known
from monai_uq.calibration.usual_scores import few_outliers, foretold, scores_beside, with_normal_tails

# In standard deviations: of a size, of a size and a blunt edge together, and of the border with other structures.
_OUTLYING, _OUTLYING_WITH_EDGE, _DETACHED = 3.2, 3.7, 4.0
# The least score of a size that a blunt edge or a lost border makes outlying, and of one that its neighbours' do.
_UNUSUAL, _LEANING = 1.0, 0.5
# The score of size and edge from which a structure is taken to have swallowed a neighbour that is gone.
_SWALLOWING = 2.7
# As a share of the outline.
_LONG_BORDER = 0.2


def outlying_sizes(cohort: CohortFigures) -> Iterator[tuple[int, int, Finding]]:
    """Yield the row, the label value and the finding of each structure that is too large or too small.

    Disease alone can treble a size. So it also counts that a size does not fit its neighbours', that the outline
    follows no edge of the image, and that it has lost its usual border with other structures.
    """
    whole = np.where(cohort.has("wrong_side"), np.nan, cohort.log_sizes)
    usual, measured = UsualRange.of(whole, MIN_SIZE_SCALE), np.log(cohort.table(lambda own: own.size or None))
    # A lower bound can still be too large.
    plain = np.where(np.isnan(cohort.log_sizes), usual.scores(measured).clip(min=0), usual.scores(whole))
    relative, sides = _beside_neighbours(cohort, whole, usual), np.sign(plain)
    # A small neighbour makes a structure look large beside it.
    of_opposites = np.fmax.reduce(-sides[..., None] * plain[:, cohort.neighbours], axis=-1, initial=_LEANING)
    strongest = np.fmax(np.abs(plain), np.where(np.abs(plain) > of_opposites, relative * sides, 0))
    with_edge = np.hypot(strongest, _bluntness(cohort, sides > 0))
    borders = UsualRange.of(cohort.borders, MIN_BORDER_SCALE).scores(cohort.borders)
    is_detached = _is_to_blame(cohort, borders < -_DETACHED, with_edge)
    # A truly small organ has a blurred edge too, but it still meets its neighbours.
    is_held = (sides < 0) & (cohort.borders >= _LONG_BORDER) & (borders >= -_DETACHED)
    is_blunt = (with_edge > _OUTLYING_WITH_EDGE) & ~is_held
    is_outlying = (strongest > _OUTLYING) | ((strongest > _UNUSUAL) & (is_blunt | is_detached))
    for column, value in enumerate(cohort.values):
        for case in few_outliers(is_outlying[:, column], plain[:, column]):
            unit, word = UNITS[cohort.scans[case].size_name], "large" if sides[case, column] > 0 else "small"
            size, median = _rounded(np.exp(measured[case, column])), _rounded(np.exp(usual.centre[column]))
            detail = f"it is {word}, with {size} {unit} where the median is {median}"
            if is_detached[case, column]:
                detail += ", and it borders on other structures much less than is usual"
            elif strongest[case, column] <= _OUTLYING:
                detail += ", and its outline follows the image's edges less than is usual"
            elif abs(plain[case, column]) <= _OUTLYING:
                detail += ", and that does not fit the sizes of the structures beside it"
            elif abs(plain[case, column]) <= _OUTLYING:
                detail += ", which does not fit its neighbours' sizes"
            yield case, value, Finding("size", detail)


def _beside_neighbours(cohort: CohortFigures, log_sizes: np.ndarray, usual: UsualRange) -> np.ndarray:
    """Return the scores (cases, structures) of the sizes beside their neighbours'. A large patient has large organs."""
    deviations, scores = log_sizes - usual.centre, np.empty(log_sizes.shape)
    radii = np.where(np.isnan(log_sizes), np.nan, np.log(cohort.table(lambda own: own.radius)))
    for column, near in enumerate(cohort.neighbours):
        own = log_sizes[:, column]
        references = [*deviations[:, near].T, foretold(own, *deviations[:, near[:3]].T, *radii[:, near[:3]].T)]
        references += [median_of_known(deviations[:, near], axis=1)] if len(near) else []
        scores[:, column] = with_normal_tails(scores_beside(own, references, MIN_SIZE_SCALE))
    return scores


def _bluntness(cohort: CohortFigures, is_large: np.ndarray) -> np.ndarray:
    """Return by how many standard deviations each outline (cases, structures) fits the image worse than is usual."""
    edges = np.log(cohort.looks(lambda look: look.edge))
    purity = -np.log(cohort.looks(lambda look: look.mixture))
    fit = np.stack([edges, np.abs(cohort.contrasts), purity], axis=-1)
    misfit = np.fmin(UsualRange.of(fit, MIN_SIZE_SCALE).scores(fit), 0)
    # Only an outline that is too wide takes in other tissue.
    misfit[~is_large, -1] = 0
    return np.linalg.norm(misfit, axis=-1)


def _is_to_blame(cohort: CohortFigures, is_detached: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Return which of the structures that have lost their border have more ``evidence`` than those across it."""
    # A neighbour that is gone or elsewhere has taken the border with it, unless it was swallowed.
    is_gone = cohort.has("absent", "wrong_side", "misplaced")
    rivals = np.where(is_gone, _SWALLOWING, np.where(is_detached, evidence, 0))
    return is_detached & (evidence > np.fmax.reduce(rivals[:, cohort.neighbours], axis=-1, initial=0))


def _rounded(size: float) -> str:
    return np.format_float_positional(size, precision=3, fractional=False, trim="-")

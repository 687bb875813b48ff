"""Structures whose brightness is outlying in their cohort."""

from collections.abc import Iterator

import numpy as np

from monai_uq.base.findings import Finding
from monai_uq.calibration.usual_figures import CohortFigures
from monai_uq.calibration.usual_range import MIN_BRIGHTNESS_SCALE, UsualRange, median_of_known
from monai_uq.calibration.usual_scores import few_outliers, foretold, scores_beside

# In standard deviations. The second is asked of a structure beside its neighbours if it is outlying by itself.
_OUTLYING, _NOT_SHARED = 3.7, 1.5


def outlying_brightness(cohort: CohortFigures) -> Iterator[tuple[int, int, Finding]]:
    """Yield the row, the label value and the finding of each structure that is too bright or too dark.

    A CT's intensities have a unit, and an MR image's have none. So each structure is compared with whatever its
    brightness follows most closely in the cohort: nothing, the scan, its surroundings, or the other structures.
    """
    plain, relative = _scores(cohort)
    sides = np.sign(relative)
    contrast = UsualRange.of(cohort.contrasts, MIN_BRIGHTNESS_SCALE).scores(cohort.contrasts)
    # One dark structure makes its neighbours look bright beside it, and only the one with most against it is named.
    evidence = np.nansum([plain, relative, contrast], axis=0)
    of_opposites = np.fmax.reduce(-sides[..., None] * evidence[:, cohort.neighbours], axis=-1, initial=0)
    is_outlying = (np.abs(relative) > _OUTLYING) & (sides * evidence > of_opposites)
    # What its surroundings and its neighbours share is the scan's doing.
    is_outlying |= (sides * plain > _OUTLYING) & (np.abs(relative) > _NOT_SHARED)
    for column, value in enumerate(cohort.values):
        for case in few_outliers(is_outlying[:, column], relative[:, column]):
            word = "brighter" if relative[case, column] > 0 else "darker"
            yield case, value, Finding("brightness", f"it is much {word} than in the other scans")


def _scores(cohort: CohortFigures) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores (cases, structures) of the brightness by itself, and beside surroundings and neighbours."""
    inside = np.where(cohort.has("wrong_side"), np.nan, np.log(cohort.looks(lambda look: look.inside)))
    # Just outside an outline that is too tight lies the structure itself.
    around = np.where(cohort.has("size"), np.nan, np.log(cohort.looks(lambda look: look.around)))
    scan = np.log(cohort.looks(lambda look: look.scan))
    deviations = inside - scan - median_of_known(inside - scan)
    plain, relative = np.empty((2, *inside.shape))
    for column, near in enumerate(cohort.neighbours):
        own, level, beside = inside[:, column], scan[:, column], around[:, column]
        plain[:, column] = scores_beside(own, [np.zeros(len(own)), level], MIN_BRIGHTNESS_SCALE)
        references = [beside, foretold(own, level, beside, *inside[:, near[:3]].T)]
        references += [level + median_of_known(deviations[:, near], axis=1)] if len(near) else []
        relative[:, column] = scores_beside(own, references, MIN_BRIGHTNESS_SCALE)
    return plain, relative

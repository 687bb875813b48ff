"""The usual range of a figure in a cohort of which some cases are wrong."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy import stats
from typing_extensions import Self

# With fewer cases nothing is usual.
MIN_CASES = 5
# The least standard deviations, so that a cohort of near copies does not make a few per cent outlying: of the
# logarithms of a size and of a brightness, and of the share of an outline that borders on other structures.
MIN_SIZE_SCALE, MIN_BRIGHTNESS_SCALE, MIN_BORDER_SCALE = 0.08, 0.03, 0.05


@dataclass(frozen=True)
class UsualRange:
    """The median and the standard deviation of each of some figures, which outliers hardly move.

    Attributes:
        centre, scale: NaN where too few cases have the figure.
        count: of the cases that have it.
        discount: the factor on a score that allows for how few those are.
    """

    centre: np.ndarray
    scale: np.ndarray
    count: np.ndarray
    discount: np.ndarray

    @classmethod
    def of(cls, figures: np.ndarray, min_scale: np.ndarray | float, min_cases: int = MIN_CASES) -> Self:
        """Return the ranges of figures (cases, ...), which are NaN where a case lacks one."""
        count = np.isfinite(figures).sum(axis=0)
        centre = median_of_known(figures)
        distances = np.abs(figures - centre)
        rough = np.maximum(median_of_known(distances) / stats.norm.ppf(0.75), min_scale)
        # The median distance alone varies too much between small cohorts, so those that it calls near are averaged.
        is_near = distances <= 3.5 * rough
        scale = np.sqrt(np.where(is_near, distances**2, 0).sum(axis=0) / (is_near.sum(axis=0) - 1).clip(min=1))
        is_known = count >= min_cases
        centre, scale = (np.where(is_known, own, np.nan) for own in (centre, np.maximum(scale, min_scale)))
        # Student's t leaves as much beyond 2.5 over this as a normal distribution does beyond 2.5.
        discounts = 2.5 / stats.t.isf(stats.norm.sf(2.5), np.arange(-1, len(figures)).clip(min=1))
        return cls(centre, scale, count, discounts[count])

    def at(self, index: np.ndarray | int) -> Self:
        """Return the ranges at an index along their first axis."""
        return type(self)(self.centre[index], self.scale[index], self.count[index], self.discount[index])

    def scores(self, figures: np.ndarray) -> np.ndarray:
        """Return by how many standard deviations figures lie above the median, discounted for a small cohort."""
        return (figures - self.centre) / self.scale * self.discount


def median_of_known(figures: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the median of the figures that are not NaN, or NaN where there is none."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return np.nanmedian(figures, axis=axis)

"""How suspect a structure is, from the second opinion's dispute with it and from its findings."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from typing_extensions import Self

from monai_uq.base.findings import Kind
from monai_uq.calibration.usual_figures import CohortFigures
from monai_uq.calibration.usual_range import MIN_BORDER_SCALE, MIN_BRIGHTNESS_SCALE, UsualRange
from monai_uq.prediction.survey import ScanSurvey

# What each finding adds. Right outlines have the first kinds hardly ever, and the later ones now and then.
_WEIGHTS: dict[Kind, float] = {
    "missing_slice": 4,
    "wrong_side": 4,
    "absent": 4,
    "misplaced": 2,
    "fragments": 1,
    "size": 0.5,
    "brightness": 0.5,
    "cut_off": 0,
}
# No less than this share counts as usual, so that a few voxels are no scandal in a cohort without any dispute.
_LEAST_SHARE, _LEAST_SHORTFALL = 0.002, 0.03
# What is usual of all structures counts as this many cases of each, which decides for a rare one.
_BORROWED_CASES = 2


@dataclass(frozen=True)
class Judged:
    """One structure of one case: its ``size``, the ``disputed`` size in the same unit, and its ``agreement``."""

    size: float
    disputed: float
    agreement: float

    def disputed_share(self, usual_size: float) -> float:
        """Return the disputed size over the mean of its own size and the usual, since its own may be 0."""
        return 2 * self.disputed / (self.size + usual_size or self.disputed) if self.disputed else 0.0

    def shortfall(self, usual_size: float) -> float:
        """Return what its agreement lacks of 1. That of a speck counts for less, since a speck's Dice is chance."""
        extent = 2 * (self.size + self.disputed)
        return (1 - self.agreement) * extent / max(extent, usual_size) if extent else 0.0


@dataclass(frozen=True)
class Usual:
    """The medians of one structure over the cases whose masks have it."""

    size: float
    disputed_share: float
    agreement: float

    @classmethod
    def of_each(cls, structures: Sequence[Sequence[Judged]]) -> list[Self]:
        """Return what is usual for each structure, from its cases."""
        counted = [[one for one in cases if one.size] for cases in structures]
        sizes = [_median(one.size for one in cases) for cases in counted]
        shares = [[one.disputed_share(size) for one in cases] for cases, size in zip(counted, sizes, strict=True)]
        borrowed = [_median(share for own in shares for share in own)] * _BORROWED_CASES
        return [
            cls(size, max(_median([*own, *borrowed]), _LEAST_SHARE), _median(one.agreement for one in cases))
            for cases, size, own in zip(counted, sizes, shares, strict=True)
        ]

    def suspicion_of(self, judged: Judged) -> float:
        """Return a weighted mean of two ratios to what is usual, so that an ordinary structure has 1.

        The firmly disputed share finds one wrong part among good labels. The shortfall orders masks that are poor all
        over, and decides alone where the usual agreement is a half or less.
        """
        of_part = math.sqrt(judged.disputed_share(self.size) / self.disputed_share)
        weight = min(2 * self.shortfall, 1) ** 2
        return (1 - weight) * of_part + weight * judged.shortfall(self.size) / self.shortfall

    @property
    def shortfall(self) -> float:
        return max(1 - self.agreement, _LEAST_SHORTFALL)

    def with_agreement(self, agreement: float) -> Self:
        """Return what would be usual at another cohort's agreement. A mask's suspicion grows as the shortfall falls."""
        other = replace(self, agreement=agreement)
        return replace(other, disputed_share=self.disputed_share * (other.shortfall / self.shortfall) ** 2)


def suspicion_of_findings(kinds: Iterable[Kind]) -> float:
    return float(sum(_WEIGHTS[kind] for kind in kinds))


def suspicion_of_looks(scans: Mapping[str, ScanSurvey]) -> dict[str, float]:
    """Return up to 0.5 for each case, which orders equal findings where there is no second opinion.

    It grows with how unusual some structure's brightness is, or the share of its outline that touches others.
    """
    if not any(scan.found for scan in scans.values()):
        return {}
    cohort = CohortFigures(list(scans.values()), [{} for _ in scans])
    figures = ((cohort.contrasts, MIN_BRIGHTNESS_SCALE), (cohort.borders, MIN_BORDER_SCALE))
    scores = np.nan_to_num([np.abs(UsualRange.of(own, scale).scores(own)) for own, scale in figures]).max(axis=(0, 2))
    return dict(zip(scans, (0.5 * np.tanh(scores / 5)).tolist(), strict=True))


def _median(values: Iterable[float]) -> float:
    return float(np.median(list(values) or 0))

"""A union of structures in one case. Its parts' errors are correlated, so it is measured and calibrated as a whole."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from monai_uq.calibration.examples import Example
from monai_uq.metrics.overlap import dice_of_indices, mean_of_defined
from monai_uq.prediction.evidence import UNION, Evidence
from monai_uq.prediction.truth import TrueVoxels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MeasuredUnion:
    """Sizes are in the unit of its case.

    Attributes:
        spread: what a calibration's factor multiplies.
        soft_dice: NaN for one hard mask.
        true_sizes: each rater's.
        true_dice: the mean over the raters.
    """

    size: float
    spread: float
    soft_dice: float
    true_sizes: Sequence[float] = ()
    true_dice: float = math.nan

    def beside(
        self, values: Sequence[int], predicted: Mapping[int, np.ndarray], raters: Sequence[TrueVoxels], voxel: float
    ) -> "MeasuredUnion":
        """With the truth of those ``raters`` who have one for every part. ``voxel`` is the size of one."""
        parts = [value for value in values if value in predicted]
        truths = [_joined(rater, values) for rater in raters if all(value in rater for value in parts)]
        dice = mean_of_defined(dice_of_indices(_joined(predicted, values), truth) for truth in truths)
        return replace(self, true_sizes=[len(truth) * voxel for truth in truths], true_dice=dice)

    @property
    def example(self) -> Example:
        """As a case that has it for its only structure."""
        found = [UNION] if self.size else []
        soft_dices = {} if math.isnan(self.soft_dice) else dict.fromkeys(found, self.soft_dice)
        dices = {UNION: self.true_dice} if self.true_sizes and (self.size or any(self.true_sizes)) else {}
        return Example(Evidence(soft_dices, tuple(found)), {}, dices)


def _joined(voxels: Mapping[int, np.ndarray], values: Sequence[int]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, dtype=np.int64), *(voxels[key] for key in values if key in voxels)]))


@cache
def warn_of_uncalibrated(name: str) -> None:
    logger.warning("The calibration does not know the union %s. Calibrate with the same --unions.", name)

"""How far to trust a case, and each of its regions, by the model's own samples."""

import math
from collections.abc import Collection, Sequence
from typing import get_args

import numpy as np

from monai_uq.base.choices import Score
from monai_uq.base.regions import Region
from monai_uq.metrics.overlap import mean_of_defined

# A model with more structures than this sees only some of them in any one scan.
MAX_EXPECTED = 16


def expected_by_default(values: Collection[int], are_exclusive: bool) -> Collection[int]:
    """Return the structures that every scan is taken to hold. A lone or an overlapping one is often a lesion."""
    return values if are_exclusive and 1 < len(values) <= MAX_EXPECTED else ()


def confidence_of(region: Region, score: Score, always_present: Collection[int]) -> float:
    """Return a region's confidence from 0 to 1, or NaN for a hard mask. To miss what every scan holds scores 0."""
    if region.doubt is None:
        return math.nan
    if not region.is_found and set(region.values) & set(always_present):
        return 0.0
    if not region.is_found or score not in region.doubt.scores:
        return region.doubt.agreement
    raw = region.doubt.scores[score]
    return raw if score == "pairwise_dice" else 1 / (1 + raw)


def case_confidence(structures: Sequence[Region], confidences: Sequence[float]) -> tuple[float, dict[str, float]]:
    """Return the mean of the structures' ``confidences``, and the means of their raw scores by name.

    A structure that no sample has marked is left out, unless that is all of them.
    """
    pairs = list(zip(structures, confidences, strict=True))
    counted = [(region, confidence) for region, confidence in pairs if region.is_found or confidence < 1] or pairs
    doubts = [region.doubt for region, _ in counted if region.doubt]
    names = doubts[0].scores if doubts else get_args(Score)
    scores = {name: mean_of_defined(doubt.scores[name] for doubt in doubts) for name in names}
    return float(np.mean([confidence for _, confidence in counted])), scores

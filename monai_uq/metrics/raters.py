"""Several plausible outlines against several raters' outlines."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TypeVar

import numpy as np
from scipy.optimize import linear_sum_assignment

from monai_uq.metrics.overlap import mean_of_defined

# For each label value, the flat indices of its voxels.
Outline = Mapping[int, np.ndarray]
_Figure = TypeVar("_Figure")


def iou_distances(outlines: Sequence[Outline], values: Sequence[int]) -> np.ndarray:
    """Return 1 minus each pair's mean IoU (N, N), over the structures that either holds. Two empty outlines give 0."""
    sums, counts = np.zeros((2, len(outlines), len(outlines)))
    for value in values:
        voxels = [outline.get(value, np.zeros(0, dtype=np.int64)) for outline in outlines]
        anywhere = np.unique(np.concatenate(voxels))
        masks = [np.isin(anywhere, indices, assume_unique=True) for indices in voxels]
        for first, second in combinations(range(len(masks)), 2):
            shared = np.count_nonzero(masks[first] & masks[second])
            union = len(voxels[first]) + len(voxels[second]) - shared
            if union:
                sums[first, second] += 1 - shared / union
                counts[first, second] += 1
    distances = sums / counts.clip(min=1)
    return distances + distances.T


def outlines_against_raters(outlines: Sequence[Outline], raters: Sequence[Outline]) -> dict[str, float]:
    """Return the squared generalised energy distance, the Hungarian-matched IoU, and how often the sizes' range holds.

    As in the literature on LIDC, the energy distance takes all pairs, each outline with itself too.
    """
    values, count = sorted({value for rater in raters for value in rater}), len(outlines)
    distances = iou_distances([*outlines, *raters], values)
    across = distances[:count, count:]
    # Both sets are repeated to one length, so that every outline and every rater weighs the same.
    length = math.lcm(*across.shape)
    repeated = np.tile(across, (length // count, length // len(raters)))
    sizes = np.array([[len(one.get(value, ())) for value in values] for one in (*outlines, *raters)])
    is_held = (sizes[:count].min(axis=0) <= sizes[count:]) & (sizes[count:] <= sizes[:count].max(axis=0))
    is_seen = sizes.any(axis=0)
    return {
        "energy_distance": 2 * across.mean() - distances[:count, :count].mean() - distances[count:, count:].mean(),
        "matched_iou": 1 - repeated[linear_sum_assignment(repeated)].mean(),
        "outline_range_coverage": is_held[:, is_seen].mean() if is_seen.any() else 1.0,
    }


def pool_raters(of_raters: Sequence[Mapping[str, _Figure]]) -> dict[str, list[_Figure]]:
    """Return, for each name, the figures of the raters who have one."""
    names = dict.fromkeys(name for of_rater in of_raters for name in of_rater)
    return {name: [of_rater[name] for of_rater in of_raters if name in of_rater] for name in names}


def mean_over_raters(of_raters: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return each score's mean over the raters for whom it is not NaN. A lone rater's counts stay whole numbers."""
    pooled = pool_raters(of_raters)
    return {name: scores[0] if len(scores) == 1 else mean_of_defined(scores) for name, scores in pooled.items()}

"""Several plausible outlines against several raters' outlines."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from monai_uq.metrics.overlap import mean_of_defined

# For each label value, the flat indices of its voxels.
Outline = Mapping[int, np.ndarray]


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


def pool_raters(of_raters: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """Return, for each name, the figures of the raters who have one."""
    names = dict.fromkeys(name for own in of_raters for name in own)
    return {name: [own[name] for own in of_raters if name in own] for name in names}


def mean_over_raters(of_raters: Sequence[Any]) -> Any:
    """Return the raters' mean of numbers (NaN is missing), of lists of equal shape, or of dictionaries of those."""
    first = of_raters[0]
    if len(of_raters) == 1:
        return first
    if isinstance(first, Mapping):
        return {name: mean_over_raters(figures) for name, figures in pool_raters(of_raters).items()}
    return np.mean(of_raters, axis=0).tolist() if isinstance(first, list) else mean_of_defined(of_raters)

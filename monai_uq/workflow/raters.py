"""A case with several raters: what only several raters can show."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch.nn.functional import one_hot

from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import KIND_KEY
from monai_uq.metrics.error_detection import near_foreground
from monai_uq.metrics.overlap import dice_of_indices, mean_of_defined
from monai_uq.metrics.raters import iou_distances, pool_raters
from monai_uq.prediction.maps import REDUCTION_KEY
from monai_uq.prediction.truth import TrueVoxels
from monai_uq.prediction.voxels import VARIANCES
from monai_uq.uncertainty.moments import total_variance
from monai_uq.workflow.voxel_scores import MARGIN, Comparison


def most_typical(raters: Sequence[TrueVoxels]) -> int:
    """The index of the one who agrees best with the others."""
    return int(iou_distances(raters, list(pool_raters(raters))).sum(axis=1).argmin()) if len(raters) > 1 else 0


def dice_between(raters: Sequence[TrueVoxels]) -> float:
    """The "mean_dice" that one rater has against another, over all pairs."""
    return mean_of_defined(
        mean_of_defined(dice_of_indices(first[value], second[value]) for value in first.keys() & second.keys())
        for first, second in combinations(raters, 2)
    )


def variance_against_raters(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """Near any outline: the correlation of each variance map with the variance between the raters, and their sums."""
    first, count = comparisons[0], len(comparisons)
    maps = {name: map_ for name in VARIANCES if (map_ := first.maps(name)) is not None}
    if (
        not maps
        or first.prediction.top_classes
        or not all(comparison.can_score_probabilities for comparison in comparisons)
    ):
        return {}
    marked = torch.cat([first.labels, *(comparison.true_labels for comparison in comparisons)]).any(dim=0)
    near, activation = torch.from_numpy(near_foreground(marked.numpy(), MARGIN)), first.prediction.activation
    votes = torch.stack([comparison.true_classes[:, near] for comparison in comparisons]).long()
    if activation == "softmax":
        votes = one_hot(votes[:, 0], len(first.probabilities)).movedim(-1, 1)
    scores, meta = {}, next(iter(maps.values())).meta
    shares = votes.double().mean(dim=0, keepdim=True)
    # Without Bessel's correction, a few raters would seem to differ less than all would.
    between = total_variance(shares, activation, meta.get(REDUCTION_KEY, "summary"))[0].sum(dim=0) * count / (count - 1)
    for name, map_ in maps.items():
        variance = without_metadata(map_).cpu()[:, near].sum(dim=0).double()
        is_defined = len(between) > 1 and variance.std() > 0 and between.std() > 0
        scores[f"{name}_rater_correlation"] = float(np.corrcoef(variance, between)[0, 1]) if is_defined else math.nan
        if meta[KIND_KEY] != "logit_variance":
            scores[f"{name}_sum"] = float(variance.sum())
    return scores | {"rater_variance_sum": float(between.sum())}

"""The analyses of Kwon et al. (2018): uncertainty over all voxels of a run, in bands, and by region."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
from scipy.ndimage import label as connected_components
from skimage.segmentation import find_boundaries

from monai_uq.base.errors import InputError
from monai_uq.runs.maps import CaseMaps

PAPER_BANDS = (0.05, 0.1, 0.15, 0.2, 0.25)
# For two classes, a probability between 0.05 and 0.95.
UNCERTAIN_VARIANCE = 0.05 * 0.95

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class MeanUncertainty:
    """Mean variances over a set of voxels.

    The voxels of all cases are pooled, and the means of an empty set are NaN.

    Attributes:
        voxels: size of the set.
        aleatoric: mean aleatoric variance.
        epistemic: mean epistemic variance.
        uncertain_share: share of the voxels whose total variance is above 0.0475, that of a probability of 0.05.
            It is NaN for variances of logits.
    """

    voxels: int
    aleatoric: float
    epistemic: float
    uncertain_share: float


def compute_mean_uncertainty(cases: Sequence[CaseMaps]) -> MeanUncertainty:
    """Return the mean variances over all voxels (table 2 of Kwon et al.).

    The background is included.
    """
    return _pool(cases, lambda _, aleatoric: {"all": np.ones(aleatoric.shape, dtype=bool)})["all"]


def compute_uncertainty_by_band(
    cases: Sequence[CaseMaps], edges: Sequence[float] = PAPER_BANDS
) -> dict[tuple[float, float], MeanUncertainty]:
    """Return the mean variances in bands of aleatoric variance (table 3 of Kwon et al.).

    A band has the voxels with ``low < aleatoric <= high``, for each pair of ``edges``.
    """
    bands = list(pairwise(edges))
    if not bands or any(low >= high for low, high in bands):
        raise InputError(f"edges is {edges}, but must be two or more rising numbers.")
    return _pool(cases, lambda _, aleatoric: {band: (band[0] < aleatoric) & (aleatoric <= band[1]) for band in bands})


def compute_uncertainty_by_region(cases: Sequence[CaseMaps]) -> dict[str, MeanUncertainty]:
    """Return the mean variances at boundaries, in interiors and in errors.

    These regions of the true and predicted labels overlap:

    - "boundary": voxels on either side of a face between two true labels. "interior": the other true foreground.
    - "found": true foreground that is predicted as foreground. "missed": the rest of it.
    - "missed_whole": the true lesions (connected by faces, edges or corners) of which no voxel is found.
    - "false_alarm": true background that is predicted as foreground. "background": the rest of it.
    """
    return _pool(cases, lambda case, _: _regions(*case.read_labels()))


def find_most_uncertain(cases: Sequence[CaseMaps], top_fraction: float = 0.01) -> np.ndarray:
    """Return both variances (N, 2) of the voxels with most aleatoric variance.

    They are the points of figure 2 of Kwon et al., aleatoric and then epistemic, with the highest aleatoric first.

    They are this fraction of the voxels of all cases together. Memory holds one case beside them.
    """
    if not 0 < top_fraction <= 1:
        raise InputError(f"top_fraction is {top_fraction}, but must be above 0 and at most 1.")
    count = math.ceil(top_fraction * compute_mean_uncertainty(cases).voxels)
    points = np.empty((0, 2), dtype=np.float32)
    for case in cases:
        points = np.concatenate([points, np.stack(case.read_variances(), axis=-1).reshape(-1, 2)])
        if len(points) > count:
            points = points[np.argpartition(-points[:, 0], count)[:count]]
    return points[np.argsort(-points[:, 0], kind="stable")]


def _regions(y_pred: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    predicted, true, boundary = y_pred != 0, y != 0, find_boundaries(y, connectivity=1, mode="thick")
    lesions, _ = connected_components(true, np.ones([3] * y.ndim))
    return {
        "boundary": boundary,
        "interior": true & ~boundary,
        "found": true & predicted,
        "missed": true & ~predicted,
        "missed_whole": true & ~np.isin(lesions, np.unique(lesions[predicted])),
        "false_alarm": predicted & ~true,
        "background": ~predicted & ~true,
    }


def _pool(
    cases: Sequence[CaseMaps], select: Callable[[CaseMaps, np.ndarray], Mapping[_Key, np.ndarray]]
) -> dict[_Key, MeanUncertainty]:
    if not cases:
        raise InputError("There are no cases to analyse.")
    sums: dict[_Key, np.ndarray] = {}
    for case in cases:
        aleatoric, epistemic = case.read_variances()
        for name, mask in select(case, aleatoric).items():
            parts = aleatoric[mask].astype(np.float64), epistemic[mask].astype(np.float64)
            uncertain = (np.add(*parts) > UNCERTAIN_VARIANCE).sum() if case.variance_of == "probability" else math.nan
            sums[name] = sums.get(name, 0) + np.array([mask.sum(), parts[0].sum(), parts[1].sum(), uncertain])
    return {
        name: MeanUncertainty(int(voxels), *(float(total / voxels) if voxels else math.nan for total in totals))
        for name, (voxels, *totals) in sums.items()
    }

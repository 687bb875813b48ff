"""The order in which a case's lesions are reviewed."""

import math
from collections.abc import Mapping


def lesion_order(row: Mapping[str, object]) -> tuple[int, float, float]:
    """Sort rows of ``lesions.csv``, the most doubtful first.

    That is the found piece which is least likely true, or the candidate which is likeliest. Without ``p_true`` the
    mean probability stands in for it, and after that the smaller piece comes first.
    """
    voxels, is_candidate = row.get("voxels"), row.get("found") is False
    size = voxels if isinstance(voxels, int | float) else 0
    for rank, column in enumerate(("p_true", "mean_probability")):
        chance = row.get(column)
        if isinstance(chance, int | float) and math.isfinite(chance):
            return rank, 1 - chance if is_candidate else chance, size
    return 2, 0.0, size

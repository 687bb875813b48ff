"""Corrections for testing many things at once."""

import numpy as np
from numpy.typing import ArrayLike
from statsmodels.stats.multitest import multipletests


def holm(p_values: ArrayLike) -> np.ndarray:
    """Corrected over all that are not NaN."""
    corrected = np.array(p_values, dtype=float)
    is_tested = ~np.isnan(corrected)
    if is_tested.any():
        corrected[is_tested] = multipletests(corrected[is_tested], method="holm")[1]
    return corrected

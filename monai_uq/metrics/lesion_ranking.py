"""How well a chance tells true pieces from false ones, beside its simplest rival."""

import numpy as np


def auroc_beside_size(
    p_true: np.ndarray, sizes: np.ndarray, true_shares: np.ndarray, weights: np.ndarray
) -> dict[str, float]:
    """Return the AUROC of "p_true" and of "size", or nothing unless there are true and false pieces.

    Every array is (N,). A piece counts as true for its share of the raters, and as false for the rest.
    """
    from sklearn.metrics import roc_auc_score

    as_true, as_false = weights * true_shares, weights * (1 - true_shares)
    if not (as_true.any() and as_false.any()):
        return {}
    is_true, both = np.repeat([True, False], len(weights)), np.concatenate([as_true, as_false])
    return {
        name: float(roc_auc_score(is_true, np.tile(scores, 2), sample_weight=both))
        for name, scores in (("p_true", p_true), ("size", sizes))
    }

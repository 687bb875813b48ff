import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from monai_uq import compute_error_auroc


@pytest.mark.parametrize("seed", range(4))
def test_auroc_matches_scikit_learn_near_the_organ(seed):
    rng, shape = np.random.default_rng(seed), (14, 12, 10)
    y, y_pred = np.zeros((2, *shape), int)
    y[:5, 4:8, 3:6], y_pred[1:6, 4:8, 3:6] = rng.integers(0, 3, (2, 5, 4, 3))
    uncertainty = (rng.random(shape) + 0.3 * (y != y_pred)).round(1)
    near = cdist(np.argwhere(np.ones(shape)), np.argwhere(y + y_pred)).min(axis=1) <= 2
    expected = roc_auc_score((y != y_pred).ravel()[near], uncertainty.ravel()[near])
    assert compute_error_auroc(uncertainty, y_pred, y) == pytest.approx(expected)


def test_auroc_is_undefined_without_errors():
    empty = np.zeros((3, 3, 3))
    assert np.isnan(compute_error_auroc(empty, empty, empty))
    assert np.isnan(compute_error_auroc(empty, empty + 1, empty + 1))

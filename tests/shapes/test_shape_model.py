import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from monai_uq import InputError, ShapeModel


@pytest.mark.parametrize("dims", [2, 3])
def test_modes_and_projection_are_those_of_a_plain_pca(dims):
    rng = np.random.default_rng(dims)
    shapes = rng.normal(size=(30, 6, dims)) * rng.uniform(1, 4, (6, dims)) + rng.normal(0, 50, (30, 1, dims))
    centres = shapes.mean(axis=1, keepdims=True)
    flat = (shapes - centres).reshape(30, -1)
    model, reference = ShapeModel.fit(shapes, 4), PCA(4).fit(flat)
    np.testing.assert_allclose(model.variances, reference.explained_variance_, rtol=1e-5)
    coefficients = model.encode(torch.tensor(shapes).float())
    projected = reference.inverse_transform(reference.transform(flat))
    np.testing.assert_allclose(model(coefficients), projected.reshape(shapes.shape) + centres, atol=1e-3)
    np.testing.assert_allclose(np.cov(coefficients[:, :4].T), np.eye(4), atol=1e-4)
    assert model.residual_variance == pytest.approx((flat - projected).var(axis=0, ddof=1).mean(), rel=1e-4)


def test_more_modes_than_the_shapes_have_are_refused():
    with pytest.raises(InputError, match="these 4 shapes vary in 3 ways"):
        ShapeModel.fit(np.random.default_rng(0).normal(size=(4, 9, 2)), 4)
    with pytest.raises(InputError, match="must be finite"):
        ShapeModel.fit(np.full((4, 9, 2), np.nan), 1)

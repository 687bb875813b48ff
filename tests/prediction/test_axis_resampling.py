"""Resampling axis by axis gives what MONAI's grid of coordinates gives."""

import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import Spacing

from monai_uq.prediction.axis_resampling import AxisByAxis


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("shape", [(9, 14, 6), (11, 7), (8, 9, 1)])
@pytest.mark.parametrize("shear", [0, 0.3])
def test_a_spacing_and_its_inverse_give_the_same_values(shape, align_corners, shear):
    affine = torch.diag(torch.tensor([-0.7, 1.9, 1.0, 1.0]))
    affine[0, 1] = shear
    image = MetaTensor(torch.rand(2, *shape, generator=torch.manual_seed(0)), affine=affine)
    spacing = Spacing((1.3, 0.8, 1.0)[: len(shape)], diagonal=bool(shear), align_corners=align_corners)
    expected = spacing(image), spacing.inverse(spacing(image))
    with AxisByAxis():
        actual = spacing(image), spacing.inverse(spacing(image))
    for one, other in zip(actual, expected, strict=True):
        torch.testing.assert_close(one.as_tensor(), other.as_tensor(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("sizes", [(0.75, 0.75, 1.5), (0.5, 3.0, 1.0), (0.8, 0.6, 2.25)])
def test_the_very_same_voxels_are_nearest_even_halfway_between_two(sizes, align_corners, dtype):
    image = MetaTensor(torch.arange(61 * 48 * 23.0).view(1, 61, 48, 23), affine=torch.diag(torch.tensor([*sizes, 1])))
    spacing = Spacing((1.5,) * 3, mode="nearest", align_corners=align_corners, dtype=dtype)
    expected = spacing.inverse(spacing(image))
    with AxisByAxis():
        actual = spacing.inverse(spacing(image))
    assert torch.equal(actual.as_tensor(), expected.as_tensor())

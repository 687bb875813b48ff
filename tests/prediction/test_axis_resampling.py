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

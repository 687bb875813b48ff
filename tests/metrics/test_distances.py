"""Distances, boundaries and pieces beside MONAI and SciPy, on shapes that are near, far, scattered and cut off."""

import numpy as np
import pytest
import torch
from monai.metrics import compute_hausdorff_distance, compute_surface_dice
from scipy import ndimage

from monai_uq.base.regions import Mask
from monai_uq.metrics.distances import outline_scores
from monai_uq.prediction.margins import Depths, needed_depth
from monai_uq.prediction.voxel_sets import count_boundary, neighbours_by_piece, number_pieces

GRIDS = [
    ((30, 26, 22), (1.0, 1.0, 1.0)),
    ((44, 40, 6), (0.7, 0.9, 6.5)),
    ((5, 30, 41), (3.0, 0.4, 1.1)),
    ((90, 70), (0.5, 1.25)),
]


def pairs(shape):
    """Masks that nearly agree, that have nothing to do with each other, and that are a speck or noise."""
    rng = np.random.default_rng(0)
    first, second = (ndimage.gaussian_filter(rng.normal(size=shape), 4) for _ in range(2))
    blobs, speck = first > np.quantile(first, 0.7), np.zeros(shape, dtype=bool)
    speck.flat[-1] = True
    others = [first + 0.2 * second > np.quantile(first, 0.7), second > np.quantile(second, 0.97), blobs, speck]
    return [(blobs, other) for other in (*others, rng.random(shape) < 0.3)] + [(speck, blobs)]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("shape", "spacing"), GRIDS)
@pytest.mark.parametrize("tolerance", [1.0, 14.0])
def test_the_outline_scores_are_monais(shape, spacing, tolerance):
    for masks in pairs(shape):
        tensors = [torch.from_numpy(np.pad(mask, 1))[None, None] for mask in masks]
        distance = compute_hausdorff_distance(*tensors, include_background=True, percentile=95, spacing=spacing)
        overlap = compute_surface_dice(*tensors, [tolerance * 1.0001], include_background=True, spacing=spacing)
        scores = outline_scores(*map(np.flatnonzero, masks), shape, spacing, tolerance)
        assert scores == pytest.approx((distance.item(), overlap.item()), rel=1e-6)


@pytest.mark.parametrize(("shape", "spacing"), GRIDS)
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_the_depth_that_margins_need_is_that_of_a_distance_transform(shape, spacing, has_probabilities):
    probability = np.random.default_rng(1).random(shape) if has_probabilities else None
    for inside, truth in pairs(shape):
        mask = Mask(1, tuple(slice(0, size) for size in shape), inside)
        wrong = np.sort(Depths.of(mask, shape, np.array(spacing), probability).depths[inside != truth])[::-1]
        expected = np.append(wrong, np.zeros(inside.size))[int(0.05 * truth.sum() + 1e-9)]
        assert needed_depth(inside, truth, shape, np.array(spacing), probability, 0.95) == pytest.approx(
            expected, 1e-12
        )


@pytest.mark.parametrize("shape", [*(shape for shape, _ in GRIDS), (40, 30, 1)])
def test_boundaries_pieces_and_neighbours_are_scipys(shape):
    for _, mask in pairs(shape):
        voxels = np.flatnonzero(mask)
        assert count_boundary(voxels, shape) == np.count_nonzero(mask ^ ndimage.binary_erosion(mask))
        assert np.array_equal(number_pieces(voxels, shape), ndimage.label(mask, np.ones((3,) * mask.ndim))[0][mask])
        neighbours = neighbours_by_piece(voxels[::-1], np.zeros_like(voxels), shape)[0]
        assert np.array_equal(np.unique(neighbours), np.flatnonzero(ndimage.binary_dilation(mask) ^ mask))
        assert np.array_equal(Mask.of_voxels(1, voxels, shape).voxels(shape), voxels)

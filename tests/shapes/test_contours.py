import numpy as np
import pytest
import shapely
import torch
from known_shapes import ball_mask, circle

from monai_uq import InputError, contour_from_mask
from monai_uq.shapes.contours import fill_contour, nest_contours, resample_contour
from monai_uq.shapes.geometry import area_vectors, enclosed_size, ring_cells


def blob():
    return ball_mask((60, 50), (27.3, 22.6), (17, 11)) | ball_mask((60, 50), (35, 29), (9, 10))


def test_a_discs_vertices_lie_within_a_quarter_pixel_of_the_circle():
    contour = contour_from_mask(ball_mask((40, 40), (19.3, 21.6), 12.2))
    assert np.linalg.norm(contour - circle(12.2, (19.3, 21.6)), axis=1).mean() < 0.25


def test_steps_are_equal_in_millimetres_with_oblong_pixels():
    contour = contour_from_mask(ball_mask((60, 30), (30, 15), (20.5, 10.25)), 24, spacing=(1, 2))
    np.testing.assert_allclose(contour, circle(20.5, (30, 30), 24), atol=0.8)


@pytest.mark.parametrize(
    ("move_mask", "move_points"),
    [
        (np.flipud, lambda x, y: (59 - x, y)),
        (np.fliplr, lambda x, y: (x, 49 - y)),
        (np.rot90, lambda x, y: (49 - y, x)),
    ],
)
def test_moved_vertices_correspond_to_those_of_the_moved_mask(move_mask, move_points):
    moved = np.stack(move_points(*contour_from_mask(blob()).T), axis=1)
    np.testing.assert_allclose(resample_contour(moved, 50), contour_from_mask(move_mask(blob())), atol=0.2)


def test_holes_and_specks_are_ignored_and_filling_gives_the_mask_back():
    spoiled = blob()
    spoiled[25:28, 20:24], spoiled[0, 0] = False, True
    assert (fill_contour(contour_from_mask(spoiled), (60, 50)) != blob()).sum() < 0.02 * blob().sum()


def test_a_single_pixel_and_a_mask_at_the_border_have_contours_and_an_empty_one_has_none():
    for mask in (np.pad([[1]], 3), np.ones((9, 9))):
        assert shapely.Polygon(contour_from_mask(mask)).is_valid
    with pytest.raises(InputError, match="not empty"):
        contour_from_mask(np.zeros((9, 9)))


def test_area_vectors_are_the_gradient_of_the_area():
    contour = contour_from_mask(blob())
    vertices = torch.tensor(contour)[None].requires_grad_()
    area = enclosed_size(vertices, ring_cells(50))
    assert area.item() == pytest.approx(shapely.Polygon(contour).area)
    torch.testing.assert_close(torch.autograd.grad(area, vertices)[0], area_vectors(vertices, ring_cells(50)))


@pytest.mark.parametrize("seed", range(40))
def test_nested_contours_never_cross_however_bad_the_prediction(seed):
    rng = np.random.default_rng(seed)
    inner, outer = (
        circle(rng.uniform(0, 12), rng.normal(0, 3, 2))[:: rng.choice([1, 1, -1])]
        + rng.normal(0, rng.choice([0, 0.2, 3]), (50, 2))
        for _ in range(2)
    )
    inner, outer = map(shapely.Polygon, nest_contours(inner, outer, 0.5))
    assert inner.is_valid
    assert outer.is_valid
    assert outer.contains_properly(inner)


def test_contours_that_are_apart_stay_as_they_are():
    np.testing.assert_array_equal(nest_contours(circle(8), circle(10), 0.5), (circle(8), circle(10)))

import numpy as np
import pytest
from scipy import ndimage, stats

from monai_uq import InputError, correct_outline
from monai_uq.uncertainty import clicks as module
from monai_uq.uncertainty.cells import Cells
from monai_uq.uncertainty.clicks import reach_of_click


def distances_from(centre, shape, spacing=1.0):
    return np.linalg.norm((np.moveaxis(np.indices(shape), 0, -1) - centre) * spacing, axis=-1)


def soft_ball(centre, radius, shape, spacing=1.0, softness=1.0):
    return stats.norm.cdf((radius - distances_from(centre, shape, spacing)) / softness)


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.mark.parametrize("seed", range(12))
def test_every_click_is_obeyed_and_the_input_is_left_alone(seed):
    rng = np.random.default_rng(seed)
    shape = [(30, 24), (20, 18, 9), (24, 24, 1)][seed % 3]
    probability = stats.norm.cdf(20 * ndimage.gaussian_filter(rng.normal(size=shape), 2))
    given = [probability, probability > 0.5, np.zeros(shape), np.ones(shape, dtype=np.uint8)][seed % 4]
    before, spacing = given.copy(), rng.uniform(0.5, 3, len(shape))
    clicks = [(tuple(rng.integers(shape)), bool(rng.integers(2))) for _ in range(25)]
    clicks.append((clicks[0][0], not clicks[0][1]))

    mask = correct_outline(given, clicks, spacing)

    assert mask.dtype == bool
    assert all(mask[index] == is_inside for index, is_inside in dict(clicks).items())
    assert np.array_equal(given, before)
    assert np.array_equal(correct_outline(given, [], spacing), given > 0.5)


@pytest.mark.parametrize("lead", [-4.0, -0.5, 0.3, 3.0])
@pytest.mark.parametrize("is_inside", [True, False])
def test_one_click_gives_the_mean_of_the_truncated_gaussian(lead, is_inside):
    side, variance = (1 if is_inside else -1), 3.0
    bound = module._OVERSHOOT * max(-lead, 0)
    expected = side * stats.truncnorm.mean((bound - lead) / variance**0.5, np.inf, lead, variance**0.5)

    (weight,) = module._condition(np.array([side * lead]), np.array([[variance]]), np.array([is_inside]))

    assert side * lead + variance * weight == pytest.approx(expected)


def test_several_clicks_give_nearly_the_mean_of_the_samples_that_obey_them(monkeypatch):
    monkeypatch.setattr(module, "_OVERSHOOT", 0)
    places, is_inside = np.array([0.0, 1.0, 2.5, 4.0]), np.array([True, True, False, True])
    mean, covariance = np.array([-1.0, -0.5, 0.5, 0.2]), 3 * np.exp(-((places[:, None] - places) ** 2) / 4)
    samples = np.random.default_rng(0).multivariate_normal(mean, covariance, 400_000)
    obeying = samples[((samples > 0) == is_inside).all(axis=1)]

    weights = module._condition(mean, covariance, is_inside)

    # Matching the moments click by click is an approximation. The prior's deviation is 1.7.
    assert mean + covariance @ weights == pytest.approx(obeying.mean(axis=0), abs=0.15)


def test_the_shift_is_the_plain_sum_of_the_kernels():
    rng, shape = np.random.default_rng(0), (9, 8, 5)
    field = module._Field.around(soft_ball((4, 4, 2), 3, shape) > 0.5, np.array([1.0, 0.7, 2.0]))
    clicked, weights = rng.choice(np.prod(shape), 4, replace=False), rng.normal(size=4)
    voxels = np.argwhere(np.ones(shape))
    covariance = field.covariance(voxels)

    assert field.shift(voxels[clicked], weights).ravel() == pytest.approx(covariance[:, clicked] @ weights, abs=1e-5)
    assert np.linalg.eigvalsh(covariance).min() > -1e-5


def test_a_click_moves_the_whole_doubtful_stretch_in_every_slice_and_leaves_the_sure_side():
    shape = (40, 32, 32)
    sure, bulge = soft_ball((14, 16, 16), 8, shape, softness=0.1), distances_from((21, 16, 16), shape) < 6
    probability = np.maximum(sure, 0.35 * bulge)

    mask = correct_outline(probability, [((24, 16, 16), True)])

    added, truth = mask & (sure < 0.5), (sure > 0.5) | bulge
    balls = [(sure > 0.5) | (distances_from((24, 16, 16), shape) <= radius) for radius in range(1, 8)]
    assert (mask ^ truth).sum() < min((ball ^ truth).sum() for ball in balls)
    assert added.any(axis=(0, 1)).sum() >= 7
    assert np.array_equal(mask[:10], sure[:10] > 0.5)


def test_a_click_moves_the_outline_of_a_hard_mask_and_not_one_voxel():
    shape = (48, 48)
    given, truth = distances_from((24, 24), shape) < 9, distances_from((26, 24), shape) < 11

    mask = correct_outline(given, [((34, 24), True)])

    assert ndimage.label(mask)[1] == 1
    # The click lies two pixels from the outline.
    assert (mask & ~given).any(axis=0).sum() >= 8
    assert not (mask & ~truth).any()
    assert np.array_equal(mask, correct_outline(given.astype(np.float32), [((34, 24), True)]))


@pytest.mark.parametrize("hard", [False, True])
def test_a_missed_piece_is_added_and_a_false_one_removed_while_the_others_stay(hard):
    shape = (80, 60)
    kept, false = soft_ball((20, 20), 6, shape, softness=2), soft_ball((20, 45), 4, shape, softness=2)
    probability = np.maximum(kept, false)

    mask = correct_outline(probability > 0.5 if hard else probability, [((45, 20), True), ((20, 45), False)])

    assert np.array_equal(mask[:30], kept[:30] > 0.5)
    assert ndimage.label(mask)[1] == 2
    assert 9 <= mask[30:].sum() <= 200


def test_the_outline_keeps_clear_of_a_neighbour_until_a_click_claims_it():
    shape = (48, 48)
    probability, neighbours = soft_ball((24, 24), 8, shape, softness=4), np.zeros(shape, dtype=np.uint8)
    neighbours[33:, 26:], neighbours[33:, :22] = 2, 3
    click = ((35, 24), True)

    assert set(neighbours[correct_outline(probability, [click])]) == {0, 2, 3}
    assert set(neighbours[correct_outline(probability, [click], blocked=neighbours)]) == {0}
    whole_label = np.where(probability > 0.5, 1, neighbours)
    whole_label[32, 24] = 1
    assert np.array_equal(
        correct_outline(probability, [click], blocked=whole_label),
        correct_outline(probability, [click], blocked=neighbours),
    )
    claiming = correct_outline(probability, [click, ((34, 27), True)], blocked=neighbours)
    assert (neighbours[claiming] == 2).sum() > 5
    assert not (neighbours[claiming] == 3).any()


def test_the_result_follows_the_anatomy_and_not_the_order_of_the_axes_or_the_unit():
    shape, spacing = (30, 26, 10), np.array([1.0, 1.0, 4.0])
    probability = soft_ball((15, 13, 5), 8, shape, spacing, softness=2)
    mask = correct_outline(probability, [((25, 13, 5), True)], spacing)

    turned = correct_outline(probability.T[:, :, ::-1], [((5, 13, 4), True)], spacing[::-1] / 1000)

    assert np.array_equal(turned[:, :, ::-1].T, mask)
    assert mask.sum() > (probability > 0.5).sum() + 50
    assert not np.array_equal(mask, correct_outline(probability, [((25, 13, 5), True)]))


def test_a_picture_may_have_a_third_axis_and_a_crop_with_the_reach_gives_the_same():
    probability = np.maximum(soft_ball((150, 150), 60, (360, 360), softness=4), soft_ball((20, 20), 15, (360, 360)))
    mask = correct_outline(probability, [((150, 215), True)])
    reach = reach_of_click((1, 1))[0]
    crop = np.s_[150 - reach : 151 + reach, 215 - reach : 216 + reach]

    assert np.array_equal(correct_outline(probability[..., None], [((150, 215, 0), True)], (1, 1, 0.1))[..., 0], mask)
    assert np.array_equal(correct_outline(probability[crop], [((reach, reach), True)]), mask[crop])


def test_coarse_cells_give_nearly_the_outline_of_single_voxels(monkeypatch):
    probability = soft_ball((100, 100), 70, (200, 201), softness=3)
    clicks = [((178, 100), True), ((100, 36), False)]
    fine = correct_outline(probability, clicks)

    monkeypatch.setattr(module, "_MAX_CELLS", 5000)
    coarse = correct_outline(probability, clicks)

    assert dice(coarse ^ (probability > 0.5), fine ^ (probability > 0.5)) > 0.85


@pytest.mark.parametrize("order", ["C", "F"])
def test_cells_pool_and_interpolate_like_plain_loops(order):
    rng, cells = np.random.default_rng(0), Cells((31, 20, 4), np.array([3, 2, 1]))
    mask, field = np.asarray(rng.random(cells.shape) < 0.1, order=order), rng.normal(size=(11, 10, 4))
    plain = [mask[3 * i : 3 * i + 3, 2 * j : 2 * j + 2, k].any() for i, j, k in np.ndindex(field.shape)]
    everywhere, is_above = cells.at(field, np.argwhere(np.ones(cells.shape))), np.zeros(cells.shape, dtype=bool)

    for box, fine in cells.where_above(field, 1.5):
        is_above[box] = fine > 1.5

    assert cells.pooled(mask, np.logical_or).ravel().tolist() == plain
    assert np.array_equal(is_above.ravel(), everywhere > 1.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clicks": [((8, 2), True)]}, r"click at \[8, 2\]"),
        ({"clicks": [((-1, 2), True)]}, r"click at \[-1, 2\]"),
        ({"clicks": [((1.5, 2), True)]}, "not the index of a voxel"),
        ({"clicks": [((1, 2, 0), True)]}, "not the index of a voxel"),
        ({"clicks": [((1, 2), "outside")]}, "is no click"),
        ({"clicks": ((1, 2), True)}, "is no click"),
        ({"clicks": [(1, 1)]}, "not the index of a voxel"),
        ({"spacing": (1, 0)}, "positive number for each axis"),
        ({"probability": np.full((8, 8), 2.0)}, "between 0 and 1"),
        ({"probability": np.full((8, 8), np.nan)}, "between 0 and 1"),
        ({"probability": np.zeros((2, 8, 8, 8))}, "one structure's"),
        ({"blocked": np.zeros((4, 4))}, "blocked has the shape"),
    ],
)
def test_what_cannot_be_meant_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        correct_outline(**{"probability": np.zeros((8, 8)), "clicks": [((1, 2), True)]} | changes)

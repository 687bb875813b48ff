from dataclasses import replace

import numpy as np
import pytest
from helpers import volume

import monai_uq
from monai_uq import CaseMaps, InputError


@pytest.fixture
def cases():
    rng, shapes = np.random.default_rng(0), [(4, 5, 6), (9, 8, 7), (3, 3, 3)]
    variances = [
        (rng.uniform(0, 0.25, shape) ** (i + 1), rng.uniform(0, 0.01, shape)) for i, shape in enumerate(shapes)
    ]
    return [CaseMaps(str(i), volume(0 * a), volume(a), volume(e)) for i, (a, e) in enumerate(variances)]


def all_voxels(cases):
    return [
        np.concatenate([getattr(case, key).numpy().ravel() for case in cases]) for key in ("aleatoric", "epistemic")
    ]


def test_means_pool_voxels_not_cases(cases):
    aleatoric, epistemic = all_voxels(cases)
    means = monai_uq.compute_mean_uncertainty(cases)
    assert means.voxels == len(aleatoric)
    assert (means.aleatoric, means.epistemic) == pytest.approx((aleatoric.mean(), epistemic.mean()))
    assert means.uncertain_share == pytest.approx((aleatoric + epistemic > 0.0475).mean())


def test_bands_are_conditional_means(cases):
    aleatoric, epistemic = all_voxels(cases)
    bands = monai_uq.compute_uncertainty_by_band(cases)
    assert list(bands) == [(0.05, 0.1), (0.1, 0.15), (0.15, 0.2), (0.2, 0.25)]
    for (low, high), means in bands.items():
        inside = [e for a, e in zip(aleatoric, epistemic, strict=True) if low < a < high]
        assert (means.voxels, means.epistemic) == pytest.approx((len(inside), np.mean(inside)))
    assert np.isnan(monai_uq.compute_uncertainty_by_band(cases, (1, 2))[1, 2].epistemic)


@pytest.mark.parametrize("fraction", [0.01, 0.3, 1])
def test_the_most_uncertain_voxels_are_those_of_a_full_sort(cases, fraction):
    points = sorted(zip(*all_voxels(cases), strict=True), reverse=True)
    expected = points[: int(np.ceil(fraction * len(points)))]
    np.testing.assert_array_equal(monai_uq.find_most_uncertain(cases[::-1], fraction), expected)


def test_regions_of_a_case_worked_by_hand():
    truth = [0, 0, 1, 1, 1, 1, 0, 0, 1, 0, 0]
    prediction = [0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0]
    position = np.arange(11)
    case = CaseMaps("line", *(volume(np.reshape(x, (11, 1, 1))) for x in (prediction, position, 0 * position)))
    regions = monai_uq.compute_uncertainty_by_region([replace(case, truth=volume(np.reshape(truth, (11, 1, 1))))])
    expected = {
        "boundary": [1, 2, 5, 6, 7, 8, 9],
        "interior": [3, 4],
        "found": [3, 4, 5],
        "missed": [2, 8],
        "missed_whole": [8],
        "false_alarm": [6],
        "background": [0, 1, 7, 9, 10],
    }
    for name, voxels in expected.items():
        assert (regions[name].voxels, regions[name].aleatoric) == pytest.approx((len(voxels), np.mean(voxels)))
    with pytest.raises(InputError, match="line: has no true labels"):
        monai_uq.compute_uncertainty_by_region([case])

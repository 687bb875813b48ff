import numpy as np
import pytest
from scipy.stats import chi2

from monai_uq import InputError, SurfaceCalibration


@pytest.mark.parametrize("dims", [1, 2])
def test_heavy_tailed_errors_are_covered_at_every_level(dims):
    rng = np.random.default_rng(dims)
    seen, fresh = (3 * rng.standard_normal((2, 40_000, dims))) ** 2 / rng.chisquare(4, (2, 40_000, 1))
    calibration = SurfaceCalibration.fit(seen.sum(axis=1), seen.sum(axis=1), dims)
    assert calibration.variance_scale == pytest.approx(seen.mean())
    radii = np.sqrt(fresh.sum(axis=1) / calibration.variance_scale)
    for level in (0.02, 0.3, 0.45, 0.5, 0.95, 0.995):
        assert np.mean(radii <= calibration.radius(level, dims)) == pytest.approx(level, abs=0.01)
    assert np.mean(radii <= SurfaceCalibration().radius(0.3, dims)) > 0.36


def test_without_calibration_radii_are_gaussian():
    assert SurfaceCalibration().radius(0.95, 2) ** 2 == pytest.approx(chi2.ppf(0.95, 2))
    assert np.isnan(SurfaceCalibration().interval("area", 10, 1)).all()
    with pytest.raises(InputError, match="between 0 and 1"):
        SurfaceCalibration().radius(95, 2)


def test_an_areas_interval_reaches_by_its_bound_in_uncalibrated_deviations():
    calibration = SurfaceCalibration.fit(np.full(5, 8.0), np.ones(5), 2).with_areas({"enough": 19.0}, 0.9)
    assert np.isnan(calibration.interval("few", 100, 2)).all()
    # A predicted deviation of 1 becomes 2 under the variance scale of 4.
    assert calibration.interval("enough", 100, 2) == pytest.approx((81, 119))

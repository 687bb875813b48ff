"""Making predicted regions and intervals hold the share of the truth that they claim."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.stats import chi

from monai_uq.base.errors import InputError
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL

_LEVELS = np.array([0.05, *np.arange(0.1, 0.91, 0.1), 0.95, 0.975, 0.99])


@dataclass(frozen=True)
class SurfaceCalibration:
    """Calibration of the confidence regions around a surface's vertices.

    The defaults change nothing, and mean uncalibrated.

    Attributes:
        variance_scale: multiplies every covariance.
        radius_factors: errors have heavier tails than a Gaussian, so each level has its own factor on the
            Gaussian's radius. They are for 5%, 10%, 20% and so on to 90%, then 95%, 97.5% and 99%.
        constant_variance: the one variance a coordinate, in mm², that fits the errors best. It is the baseline.
        interval_factors: for each named area in a slice, the standard deviations that its interval spans each way.
        interval_level: the share of true areas that those intervals hold.
    """

    variance_scale: float = 1.0
    radius_factors: list[float] | None = None
    constant_variance: float = math.nan
    interval_factors: dict[str, float] = field(default_factory=dict)
    interval_level: float = INTERVAL_LEVEL

    @classmethod
    def fit(cls, squared_radii: np.ndarray, squared_errors: np.ndarray, dims: int) -> "SurfaceCalibration":
        """Fit the vertices' regions to the uncalibrated predictions for cases that training never saw.

        Args:
            squared_radii: (N,) squared Mahalanobis distances of the true vertices.
            squared_errors: (N,) their squared distances in mm².
            dims: dimensions of one error: 2 for an ellipse, 1 for a band along the normal.
        """
        if not len(squared_radii) or not np.isfinite(squared_radii).all():
            raise InputError("The calibration cases have no vertices, or some are not finite. Check their labels.")
        scale = float(np.mean(squared_radii)) / dims
        factors = np.quantile(np.sqrt(squared_radii / scale), _LEVELS) / chi.ppf(_LEVELS, dims)
        return cls(scale, factors.tolist(), float(np.mean(squared_errors)) / dims)

    def with_areas(self, bounds: Mapping[str, float], level: float) -> "SurfaceCalibration":
        """Return it with intervals at this level, from bounds on each area's error in uncalibrated deviations."""
        factors = {name: bound / math.sqrt(self.variance_scale) for name, bound in bounds.items()}
        return replace(self, interval_factors=factors, interval_level=level)

    @property
    def is_fitted(self) -> bool:
        return self.radius_factors is not None

    def without_promises(self) -> "SurfaceCalibration":
        """Return it without its regions and intervals, for a void scan. Its scale stays, so confidences compare."""
        return replace(self, radius_factors=None, interval_factors={})

    def radius(self, level: float, dims: int) -> float:
        """Return the Mahalanobis radius, under the scaled covariance, that holds this share of true vertices."""
        if not 0 < level < 1:
            raise InputError(f"level is {level}, but must lie between 0 and 1, such as 0.95.")
        if self.radius_factors is None:
            return float(chi.ppf(level, dims))
        radii = chi.ppf(_LEVELS, dims)
        inner = np.clip(level, _LEVELS[0], _LEVELS[-1])
        fitted = np.interp(chi.ppf(inner, dims), radii, radii * self.radius_factors)
        return float(fitted * chi.ppf(level, dims) / chi.ppf(inner, dims))

    def interval(self, name: str, size: float, std: float) -> tuple[float, float]:
        """Return an area's interval, or NaN if it is uncalibrated. ``std`` comes from the scaled covariance."""
        reach = std * self.interval_factors.get(name, math.nan)
        return float(np.maximum(size - reach, 0.0)), size + reach

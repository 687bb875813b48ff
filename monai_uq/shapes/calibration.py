"""Making predicted regions and intervals hold the share of the truth that they claim."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.stats import chi

from monai_uq.base.errors import InputError
from monai_uq.uncertainty.conformal import CONFIDENCE, INTERVAL_LEVEL, Guarantee

_LEVELS = np.array([0.05, *np.arange(0.1, 0.91, 0.1), 0.95, 0.975, 0.99])


@dataclass(frozen=True)
class SurfaceCalibration:
    """What held-out cases say about a model's spread. The defaults change nothing, and mean uncalibrated.

    Attributes:
        variance_scale: multiplies every covariance.
        radius_factors: errors have heavier tails than a Gaussian, so each level has its own factor on the
            Gaussian's radius. They are for 5%, 10%, 20% and so on to 90%, then 95%, 97.5% and 99%.
        constant_variance: the one variance a coordinate, in mm², that fits the errors best. It is the baseline.
        interval_factors: for each named area or volume, the standard deviations that its interval spans each way.
        num_members: the dropout samples or networks behind each prediction. The covariance depends on their number.
        interval_level: the share of true sizes that the intervals hold.
        key: what else the predictions were made with. The figures hold for no other.
        verdicts: a ``VerdictFit`` as plain values.
        margins: a ``MarginFit`` as plain values.
        measure_factors: as the ``interval_factors``, for diameters and the user's own measures.
    """

    variance_scale: float = 1.0
    radius_factors: list[float] | None = None
    constant_variance: float = math.nan
    interval_factors: dict[str, float] = field(default_factory=dict)
    num_members: int | None = None
    interval_level: float = INTERVAL_LEVEL
    key: dict[str, Any] = field(default_factory=dict)
    verdicts: dict[str, Any] = field(default_factory=dict, repr=False)
    margins: dict[str, Any] = field(default_factory=dict)
    measure_factors: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        squared_radii: np.ndarray,
        squared_errors: np.ndarray,
        dims: int,
        size_errors: Mapping[str, np.ndarray] | None = None,
        level: float = INTERVAL_LEVEL,
        confidence: float = CONFIDENCE,
        patients: Mapping[str, Sequence[int]] | None = None,
    ) -> "SurfaceCalibration":
        """Fit to the uncalibrated predictions for cases that training never saw.

        Args:
            squared_radii: (N,) squared Mahalanobis distances of the true vertices.
            squared_errors: (N,) their squared distances in mm².
            dims: dimensions of one error: 2 for an ellipse, 1 for a band along the normal.
            size_errors: for each named size, its absolute errors in predicted standard deviations. One with
                fewer patients than a conformal interval needs, 16 by default, stays uncalibrated.
            level: of the intervals.
            confidence: with which they reach that level.
            patients: for each named size, whose each error is. By default each is another patient's.
        """
        if not len(squared_radii) or not np.isfinite(squared_radii).all():
            raise InputError("The calibration cases have no vertices, or some are not finite. Check their labels.")
        scale = float(np.mean(squared_radii)) / dims
        factors = np.quantile(np.sqrt(squared_radii / scale), _LEVELS) / chi.ppf(_LEVELS, dims)
        bounds: dict[str, float] = {}
        for name, errors in (size_errors or {}).items():
            owners = patients[name] if patients else range(len(errors))
            bounds |= Guarantee(level, confidence).bounds([{name: error} for error in errors], owners)
        intervals = {name: bound / math.sqrt(scale) for name, bound in bounds.items()}
        return cls(scale, factors.tolist(), float(np.mean(squared_errors)) / dims, intervals, interval_level=level)

    @property
    def is_fitted(self) -> bool:
        return self.radius_factors is not None

    @property
    def whole_key(self) -> dict[str, Any]:
        return self.key | ({"num_members": self.num_members} if self.num_members else {})

    def without_promises(self) -> "SurfaceCalibration":
        """For a scan on which the regions and intervals do not hold. The scale stays, so that confidences compare."""
        return replace(self, radius_factors=None, interval_factors={})

    def radius(self, level: float, dims: int) -> float:
        """Mahalanobis radius, under the scaled covariance, of the region that holds this share of true vertices."""
        if not 0 < level < 1:
            raise InputError(f"level is {level}, but must lie between 0 and 1, such as 0.95.")
        if self.radius_factors is None:
            return float(chi.ppf(level, dims))
        radii = chi.ppf(_LEVELS, dims)
        inner = np.clip(level, _LEVELS[0], _LEVELS[-1])
        fitted = np.interp(chi.ppf(inner, dims), radii, radii * self.radius_factors)
        return float(fitted * chi.ppf(level, dims) / chi.ppf(inner, dims))

    def interval(self, name: str, size: float, std: float) -> tuple[float, float]:
        """The interval of an area or volume, whose ``std`` comes from the scaled covariance. NaN if uncalibrated."""
        reach = std * self.interval_factors.get(name, math.nan)
        return float(np.maximum(size - reach, 0.0)), size + reach

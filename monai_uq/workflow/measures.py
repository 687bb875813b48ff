"""Any measure of a structure, with an interval from its spread over plausible outlines."""

import logging
import math
from collections.abc import Callable, Mapping
from functools import cache
from itertools import islice

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.functions import function_checksum
from monai_uq.io.images import source_of
from monai_uq.io.pictures import ROWS_FIRST_KEY
from monai_uq.metrics.diameter import longest_diameter
from monai_uq.prediction.margins import box_around, mask_in_box
from monai_uq.prediction.outlines import Box
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.truth import TrueVoxels
from monai_uq.report.review import report_id

logger = logging.getLogger(__name__)

NUM_DRAWS = 16
# Of the measure itself. Outlines that all agree would otherwise make any error infinitely many spreads.
_LEAST_SPREAD = 0.01


class CaseMeasures:
    """The longest diameter of each structure that was found, and the user's own measures of it.

    The outlines are those of the uncalibrated prediction, so that a measure's spread is known before any fit.

    Args:
        functions: by name, each of a mask, the image and the spacing.
        image: (C, X, Y, Z) as its files hold it. Only those functions need it.
    """

    def __init__(
        self, prediction: Prediction, functions: Mapping[str, Callable[..., float]], image: MetaTensor | None
    ) -> None:
        self.prediction, self.functions = prediction, functions
        self._checksums = {name: function_checksum(function) for name, function in functions.items()}
        self.outlined, self.spacing = prediction.outlined(), prediction.grid.spacing_or_pixels
        self.diameter_name = "diameter_mm" if prediction.grid.measured_axes else "diameter_pixels"
        self.image = None if image is None else image.numpy()
        if self.image is not None and self.outlined.shape[2:] in ((), (1,)):
            self.image = self.image[..., 0]
        if self.image is not None:
            # Each call must see the same image.
            self.image.flags.writeable = False
        found = {value: voxels for value, voxels in self.outlined.voxels.items() if len(voxels)}
        self.values = {value: self._of_voxels(voxels) for value, voxels in found.items()}
        self.spreads = self._spreads()

    def columns(self, value: int, factors: Mapping[str, float]) -> dict[str, float]:
        """Those of ``structures.csv``. Only a measure with one of the calibration's ``factors`` has an interval."""
        columns: dict[str, float] = {}
        for name, measured in self.values.get(value, {}).items():
            if factors and self._key(name, value) not in factors:
                _warn_once(name)
            reach = factors.get(self._key(name, value), math.nan) * self.spreads[value][name]
            low = float(np.maximum(measured - reach, 0)) if name == self.diameter_name else measured - reach
            columns |= {name: measured, f"{name}_low": low, f"{name}_high": measured + reach}
        return columns

    def errors(self, truth: TrueVoxels) -> dict[str, float]:
        """In spreads, by the key of each factor. A measure that the truth lacks, as a mean of nothing, has none."""
        errors = {}
        for value in self.values.keys() & truth.keys():
            for name, true in self._of_voxels(truth[value]).items():
                errors[self._key(name, value)] = abs(self.values[value][name] - true) / self.spreads[value][name]
        return {key: error for key, error in errors.items() if math.isfinite(error)}

    def scores(self, truth: TrueVoxels, factors: Mapping[str, float]) -> dict[str, float]:
        return {
            f"{key.partition(' ')[0]}_interval_coverage": float(error <= factors[key])
            for key, error in sorted(self.errors(truth).items())
            if key in factors
        }

    def _key(self, name: str, value: int) -> str:
        """Once a function has changed, its factor is no longer found."""
        return f"{name}_{value} {self._checksums[name]}" if name in self.functions else f"{name}_{value}"

    def _spreads(self) -> dict[int, dict[str, float]]:
        drawn: dict[int, list[dict[str, float]]] = {value: [] for value in self.values}
        rng = np.random.default_rng(report_id(self.prediction.image))
        for masks in islice(self.prediction.plausible_masks(rng), NUM_DRAWS if drawn else 0):
            for value in drawn.keys() & masks.keys():
                drawn[value].append(self._of_mask(*masks[value]))
        spreads: dict[int, dict[str, float]] = {value: {} for value in drawn}
        for value, draws in drawn.items():
            for name, measured in self.values[value].items():
                finite = [draw[name] for draw in draws if math.isfinite(draw.get(name, math.nan))]
                deviation = float(np.std(finite)) if finite else 0.0
                spreads[value][name] = math.hypot(deviation, _LEAST_SPREAD * measured, 1e-9)
        return spreads

    def _of_voxels(self, voxels: np.ndarray) -> dict[str, float]:
        if not len(voxels):
            return {self.diameter_name: 0.0}
        box = box_around(voxels, self.outlined.shape, 0)
        return self._of_mask(box, mask_in_box(voxels, self.outlined.shape, box))

    def _of_mask(self, box: Box, mask: np.ndarray) -> dict[str, float]:
        if not mask.any():
            return {self.diameter_name: 0.0}
        measured = {self.diameter_name: longest_diameter(mask, self.spacing)}
        for name, function in self.functions.items():
            whole = self._on_the_files_grid(box, mask)
            try:
                number = function(whole, self.image, self.spacing[: whole.ndim].copy())
            except Exception as error:  # The user's own code may raise anything.
                raise InputError(f"The measure {name} has failed with {error!r}. Mend that function.") from error
            if number is None or np.ndim(number):
                raise InputError(f"The measure {name} returns {type(number).__name__}. Make it return one number.")
            measured[name] = float(number)
        return measured

    def _on_the_files_grid(self, box: Box, mask: np.ndarray) -> np.ndarray:
        whole = np.zeros(self.outlined.shape, dtype=bool)
        whole[box] = mask
        if self.prediction.image.meta.get(ROWS_FIRST_KEY):
            whole = whole.swapaxes(0, 1)
        if self.image is None or whole.squeeze().shape != self.image[0].squeeze().shape:
            raise InputError(
                f"{source_of(self.prediction.image)}: measures of your own need the image as its file holds it, on the "
                "grid of the maps. Pass them to monai_uq.predict, calibrate or evaluate."
            )
        return whole.reshape(self.image.shape[1:])


@cache
def _warn_once(name: str) -> None:
    logger.warning("The calibration does not know the measure %s as it is now, so that has no interval.", name)

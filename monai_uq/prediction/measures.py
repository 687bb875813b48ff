"""Any measure of a structure, and its spread over plausible outlines."""

import math
from collections.abc import Mapping
from itertools import islice

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.functions import function_checksum
from monai_uq.base.regions import Mask, Region
from monai_uq.io.images import source_of
from monai_uq.io.pictures import ROWS_FIRST_KEY
from monai_uq.metrics.diameter import longest_diameter
from monai_uq.prediction.options import Measure
from monai_uq.prediction.prediction import Prediction

NUM_DRAWS = 16
# Of the measure itself. Outlines that all agree would otherwise make any error infinitely many spreads.
_LEAST_SPREAD = 0.01


class CaseMeasures:
    """The longest diameter of each structure that was found, and the user's own measures of it.

    Args:
        prediction: an uncalibrated one, so that a measure's spread is known before any fit.
        functions: the user's own, by name.
        image: (C, X, Y, Z) as its files hold it. Only those functions need it.

    Attributes:
        values, spreads: by the id of each region that has measures, and then by the measure's name.
    """

    def __init__(self, prediction: Prediction, functions: Mapping[str, Measure], image: MetaTensor | None) -> None:
        self.prediction, self.functions, self.spacing = prediction, functions, prediction.grid.spacing_or_pixels
        self._checksums = {name: function_checksum(function) for name, function in functions.items()}
        self.length_unit = "mm" if prediction.grid.measured_axes else "pixels"
        self.diameter_name = f"diameter_{self.length_unit}"
        self.longest_possible = math.hypot(*np.multiply(prediction.shape, self.spacing[: len(prediction.shape)]))
        self.image = None if image is None else image.numpy().view()
        if self.image is not None:
            self.image = self.image[..., 0] if prediction.shape[2:] in ((), (1,)) else self.image
            # Each call must see the same image.
            self.image.flags.writeable = False
        self.values = {region.id: self.of_voxels(region.voxels) for region in prediction.regions if len(region.voxels)}
        self.spreads = self._spreads()

    def key_of(self, name: str, region: Region) -> str:
        """Return the name of a measure's factor in a calibration. That of a changed function is not found."""
        return f"{name}_{region.id} {self._checksums[name]}" if name in self.functions else f"{name}_{region.id}"

    def of_voxels(self, voxels: np.ndarray) -> dict[str, float]:
        """Return the measures of any flat indices, such as a truth's. Of none, there is only a diameter of 0."""
        return self._of_mask(Mask.of_voxels(0, voxels, self.prediction.shape))

    def _spreads(self) -> dict[str, dict[str, float]]:
        drawn: dict[str, list[dict[str, float]]] = {region: [] for region in self.values}
        rng = np.random.default_rng(self.prediction.report_id)
        for masks in islice(self.prediction.outlines(rng), NUM_DRAWS if drawn else 0):
            for mask in masks:
                if str(mask.value) in drawn:
                    drawn[str(mask.value)].append(self._of_mask(mask))
        spreads: dict[str, dict[str, float]] = {region: {} for region in drawn}
        for region, draws in drawn.items():
            for name, measured in self.values[region].items():
                finite = [draw[name] for draw in draws if math.isfinite(draw.get(name, math.nan))]
                deviation = float(np.std(finite)) if finite else 0.0
                spreads[region][name] = math.hypot(deviation, _LEAST_SPREAD * measured, 1e-9)
        return spreads

    def _of_mask(self, mask: Mask) -> dict[str, float]:
        if not mask.inside.any():
            return {self.diameter_name: 0.0}
        measured = {self.diameter_name: longest_diameter(mask.inside, self.spacing)}
        for name, function in self.functions.items():
            whole, image = self._on_the_files_grid(mask)
            try:
                number = function(whole, image, self.spacing[: whole.ndim].copy())
            except Exception as error:  # The user's own code may raise anything.
                raise InputError(f"The measure {name} has failed with {error!r}. Mend that function.") from error
            if number is None or np.ndim(number):
                raise InputError(f"The measure {name} returns {type(number).__name__}. Make it return one number.")
            measured[name] = float(number)
        return measured

    def _on_the_files_grid(self, mask: Mask) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask and the image, as a function of the user's own gets them."""
        whole = np.zeros(self.prediction.shape, dtype=bool)
        whole[mask.box] = mask.inside
        if self.prediction.image.meta.get(ROWS_FIRST_KEY):
            whole = whole.swapaxes(0, 1)
        if self.image is None or whole.squeeze().shape != self.image[0].squeeze().shape:
            raise InputError(
                f"{source_of(self.prediction.image)}: measures of your own need the image as its file holds it, on the "
                "grid of the maps. Pass them to monai_uq.predict, calibrate or evaluate."
            )
        return whole.reshape(self.image.shape[1:]), self.image

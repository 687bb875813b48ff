"""What any model makes of one scan, before it is measured or calibrated."""

from abc import ABC, abstractmethod
from typing import Any

from monai.data import MetaTensor

from monai_uq.base.grid import Grid
from monai_uq.io.input_grid import input_grid

# What decides a prediction's numbers, by name: "model", "source", "num_samples", "windows" and so on. JSON values.
CalibrationKey = dict[str, Any]


class Prediction(ABC):
    """Voxels or a surface.

    Attributes:
        image: (C, *spatial), to show beneath it. It has the metadata of the input, and may lie on another grid.
        names: of its structures, by label value, as far as they are known.
        key: as much of the calibration's key as is known of it.
    """

    image: MetaTensor
    names: dict[int, str]
    key: CalibrationKey

    @property
    def grid(self) -> Grid:
        """The input's shape, affine and units."""
        return input_grid(self.image)

    def name_of(self, value: int) -> str:
        return self.names.get(value, f"label {value}")

    @abstractmethod
    def map(self, name: str) -> MetaTensor | None:
        """The map (C, *spatial) of this name, such as "seg" or "epistemic". None if this prediction has none."""

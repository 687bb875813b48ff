"""What any model makes of one scan, before it is measured or calibrated."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.grid import Grid
from monai_uq.io.input_grid import input_grid
from monai_uq.prediction.outlines import BoxedMasks

# What decides a prediction's numbers, by name: "model", "source", "num_samples", "windows" and so on. JSON values.
CalibrationKey = dict[str, Any]


@dataclass(frozen=True)
class Outlined:
    """For each label value, its flat indices into a grid of this shape and 4 x 4 affine."""

    voxels: dict[int, np.ndarray]
    shape: tuple[int, ...]
    affine: np.ndarray


class Prediction(ABC):
    """The voxels or the surface that a model has found in one scan. All of its tensors lie on the CPU.

    Attributes:
        image: (C, *spatial), to show beneath it. It has the metadata of the input, and may lie on another grid.
        image_is_as_stored: whether the order of that image's axes is the file's, and means nothing to the model.
        has_probabilities: whether it has the model's own probability of each structure.
        names: of its structures, by label value, as far as they are known.
        key: as much of the calibration's key as is known of it.
    """

    image: MetaTensor
    image_is_as_stored = False
    has_probabilities = False
    names: dict[int, str]
    key: CalibrationKey

    @property
    def grid(self) -> Grid:
        """The input's shape, affine and units."""
        return input_grid(self.image)

    def name_of(self, value: int) -> str:
        return self.names.get(value, f"label {value}")

    @abstractmethod
    def plausible_masks(self, rng: np.random.Generator) -> Iterator[BoxedMasks]:
        """Uncalibrated outlines on the grid of :meth:`outlined`, without end; or none, if it cannot draw any."""

    @abstractmethod
    def outlined(self) -> Outlined:
        """The voxels of each of its structures."""

    @abstractmethod
    def map(self, name: str) -> MetaTensor | None:
        """The map (C, *spatial) of this name, such as "seg" or "epistemic". None if this prediction has none."""

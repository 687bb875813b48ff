"""The image beneath a case's outline."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_uq.base.grid import Grid
from monai_uq.io.pictures import is_picture
from monai_uq.report.planes import Plane
from monai_uq.runs.volumes import is_same_grid, read_volume

# The lowest and highest Hounsfield unit of each.
_CT_WINDOWS = {
    "CT soft tissue": (-160, 240),
    "CT lung": (-1350, 150),
    "CT bone": (-500, 1300),
    "CT brain": (0, 80),
    "CT liver": (-20, 160),
}
# No other modality has much below this value, which is about that of air.
_AIR = -800
_SAMPLED_VOXELS = 200_000


@dataclass(frozen=True)
class Channel:
    """One sequence of a scan.

    Attributes:
        values: (X, Y, Z), or (X, Y, 1, 3) in colour.
        grid: its own.
        is_resampled: whether that is another than the maps'.
    """

    name: str
    values: np.ndarray
    grid: Grid
    is_resampled: bool = False

    @property
    def is_in_colour(self) -> bool:
        return self.values.ndim == 4

    def picture(self, plane: Plane) -> np.ndarray:
        """Return a slice as (rows, columns) of float32, or in colour as (rows, columns, 3) of bytes."""
        if self.is_in_colour:
            return np.dstack([plane.picture(colour) for colour in np.moveaxis(self.values, 3, 0)])
        picture = plane.picture(self.values, self.grid.affine if self.is_resampled else None)
        return np.nan_to_num(picture.astype(np.float32))

    def describe(self) -> dict[str, object]:
        """Return its "name" and its "windows", each with its lowest and highest value. The first is the default."""
        if self.is_in_colour:
            return {"name": self.name, "windows": {}}
        # An odd step does not keep to the same columns of the usual even grids.
        sample = np.nan_to_num(self.values.ravel(order="K")[:: self.values.size // _SAMPLED_VOXELS | 1])
        lowest, low, high, highest = np.percentile(sample.astype(np.float32), [0, 0.5, 99.5, 100]).tolist()
        windows = {"Automatic": (low, high if high > low else highest), "Full range": (lowest, highest)}
        is_ct = low < _AIR and highest > 0
        return {"name": self.name, "windows": _CT_WINDOWS | windows if is_ct else windows | _CT_WINDOWS}


def read_channels(path: Path, phase: int | None, grid: Grid) -> list[Channel]:
    """Return the channels of one file, to be shown on ``grid``."""
    volume = read_volume(path, phase)
    is_resampled = volume.grid.shape != grid.shape if is_picture(path) else not is_same_grid(volume.grid, grid)
    if volume.is_in_colour:
        return [Channel(path.name, volume.values, volume.grid, is_resampled)]
    count = volume.values.shape[3]
    return [
        Channel(f"{path.name}, {number}" if count > 1 else path.name, values, volume.grid, is_resampled)
        for number, values in enumerate(np.moveaxis(volume.values, 3, 0), start=1)
    ]

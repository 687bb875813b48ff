"""A structure as it is handed to another program."""

from dataclasses import dataclass

import numpy as np

from monai_uq.base.colours import colour_of


@dataclass(frozen=True)
class ExportedStructure:
    """Its ``voxels`` are flat indices on the grid that is written, and its ``note`` says how far to trust it."""

    value: int
    name: str
    voxels: np.ndarray
    note: str = ""

    @property
    def printable_name(self) -> str:
        """On one line, so that it cannot break out of a header's field."""
        return " ".join("".join(letter if letter.isprintable() else " " for letter in self.name).split())

    @property
    def colour(self) -> tuple[int, ...]:
        """Red, green and blue, from 0 to 255."""
        return tuple(bytes.fromhex(colour_of(self.value).removeprefix("#")))

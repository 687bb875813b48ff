"""The outline that a reader judges, and how to tell that it has changed."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum
from monai_uq.base.grid import Grid
from monai_uq.io.marks import mark_of
from monai_uq.io.receipts import Receipt
from monai_uq.runs.masks import Mask, count_voxels, digest_of, masks_of
from monai_uq.runs.volumes import open_volume, read_masks, read_volume

if TYPE_CHECKING:
    from monai_uq.runs.reader import Run


class OutlineFile:
    """A case's label. A pipeline of the user's own saves it under its own name, or leaves only our probabilities.

    Attributes:
        checksum: of the file's content. It is empty if there is no file.
        is_of_probabilities: whether there is no label, so that the most probable class stands in.
        notice: what a reader must know of where the outline comes from.
    """

    def __init__(self, run: "Run", case: str) -> None:
        self.run, self.case, self.notice = run, case, ""
        self.path, self.is_of_probabilities = run.path_of(case, "seg.nii.gz"), False
        if not self.path.is_file():
            self._choose_another()
        self.checksum = _stored_crc(self.path)

    @property
    def is_as_written(self) -> bool | None:
        """Whether the file is the one that the run wrote. It is None if it is missing, or no receipt lists it."""
        written = Receipt(self.run.output_dir, self.case).checksums.get(self.path.absolute())
        return checksum(self.path) in written if written and self.path.is_file() else None

    @property
    def is_in_pixels(self) -> bool:
        """Whether the run counts pixels, since the scan has no known spacing."""
        return any(row.get("pixels") for row in self.run.structure_rows[self.case])

    def read(self, grid: Grid | None = None) -> list[Mask]:
        """Return a mask for each label value, on ``grid`` or else on the file's own."""
        if not self.path.is_file():
            raise InputError(f"{self.path}: is missing. Restore it, or predict the case again.")
        names = self.run.names_of(self.case)
        if not self.is_of_probabilities:
            return read_masks(self.path, grid or open_volume(self.path).grid, names)
        probabilities = read_volume(self.path).values
        if probabilities.shape[3] > len(names):
            return masks_of(np.array([0, *names])[probabilities.argmax(axis=3, keepdims=True)])
        return masks_of(probabilities > 0.5, list(names))

    def digests(self, masks: list[Mask]) -> dict[str, str]:
        """Return a digest of the voxels of each structure by its name, and under "" that of the whole case."""
        parts = {row["structure"]: self.masks_in(row["label"], masks) for row in self.run.structure_rows[self.case]}
        return {name: digest_of(part) for name, part in (parts | {"": masks}).items()}

    def sizes(self, labels: Iterable[str]) -> dict[str, float]:
        """Return the size in the file of each label such as "1" or "1+2", in the unit of the run's tables."""
        grid = open_volume(self.path).grid
        masks, voxel_size = self.read(grid), 1 if self.is_in_pixels else grid.voxel_size
        return {label: voxel_size * count_voxels(self.masks_in(label, masks), grid.shape) for label in set(labels)}

    def masks_in(self, label: str, masks: list[Mask]) -> list[Mask]:
        """Return those of the file's ``masks`` that make up a label."""
        values = self.run.values_in(self.case, label)
        return [mask for mask in masks if mask.value in values]

    def _choose_another(self) -> None:
        stem = f"{Path(self.case).name}_"
        found = self.path.parent.glob(f"{glob.escape(stem)}*.nii.gz")
        ours = Receipt(self.run.output_dir, self.case).checksums
        theirs = [path for path in found if path.absolute() not in ours and not mark_of(path)]
        if len(theirs) == 1:
            self.path = self.run.path_of(self.case, theirs[0].name.removeprefix(stem))
            self.notice = f"The outline is that of {self.path.name}."
        elif (probabilities := self.run.path_of(self.case, "prob.nii.gz")).is_file():
            self.notice = (
                f"There is no {self.path.name}, so the outline follows the probabilities, without any postprocessing. "
                "It may differ from the one that was measured."
            )
            self.path, self.is_of_probabilities = probabilities, True


def _stored_crc(path: Path) -> str:
    """Return the checksum of its content with which a gzip file ends, so that 2,000 are compared in a moment."""
    try:
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            return file.read(4).hex()
    except OSError:
        return ""

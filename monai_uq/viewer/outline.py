"""The outline that a reader judges, and how to tell that it has changed."""

import glob
import os
from pathlib import Path

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.marks import mark_of
from monai_uq.io.receipts import Receipt
from monai_uq.viewer.masks import Mask, digest_of, masks_of
from monai_uq.viewer.run import ReviewedRun
from monai_uq.viewer.volumes import open_volume, read_masks, read_volume


class OutlineFile:
    """A case's label. A pipeline of the user's own saves it under its own name, or leaves only our probabilities.

    Attributes:
        checksum: of the file's content. It is empty if there is no file.
        notice: what a reader must know of where the outline comes from.
    """

    def __init__(self, run: ReviewedRun, case: str) -> None:
        self.run, self.case, self.notice = run, case, ""
        self.path, self._probabilities = run.path_of(case, "seg.nii.gz"), run.path_of(case, "prob.nii.gz")
        if not self.path.is_file():
            self._choose_another()
        self.checksum = _stored_crc(self.path)

    def read(self, grid: Grid | None = None) -> list[Mask]:
        if not self.path.is_file():
            raise InputError(f"{self.path}: is missing. Restore it, or predict the case again.")
        names = self.run.names_of(self.case)
        if self.path != self._probabilities:
            return read_masks(self.path, grid or open_volume(self.path).grid, names)
        probabilities = read_volume(self.path).values
        if probabilities.shape[3] > len(names):
            return masks_of(np.array([0, *names])[probabilities.argmax(axis=3, keepdims=True)])
        return masks_of(probabilities > 0.5, list(names))

    def digests(self, masks: list[Mask]) -> dict[str, str]:
        """Of its voxels: by structure, and under "" for the whole case."""
        names = [row["structure"] for row in self.run.structures[self.case]]
        values = {name: self.run.values_of(self.case, name) for name in names}
        own = {name: digest_of([mask for mask in masks if mask.value in values[name]]) for name in names}
        return own | {"": digest_of(masks)}

    def _choose_another(self) -> None:
        stem = f"{Path(self.case).name}_"
        found = self.path.parent.glob(f"{glob.escape(stem)}*.nii.gz")
        ours = Receipt(self.run.folder, self.case).checksums
        theirs = [path for path in found if path.absolute() not in ours and not mark_of(path)]
        if len(theirs) == 1:
            self.path = self.run.path_of(self.case, theirs[0].name.removeprefix(stem))
            self.notice = f"The outline is that of {self.path.name}."
        elif self._probabilities.is_file():
            self.notice = (
                f"There is no {self.path.name}, so the outline follows the probabilities, without any postprocessing. "
                "It may differ from the one that was measured."
            )
            self.path = self._probabilities


def _stored_crc(path: Path) -> str:
    """A gzip file ends with a checksum of its content and its length, so that 2,000 are compared in a moment."""
    try:
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            return file.read(4).hex()
    except OSError:
        return ""

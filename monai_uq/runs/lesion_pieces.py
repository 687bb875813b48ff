"""The separate lesions of one case, as the run has numbered them."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.runs.masks import Mask, masks_of
from monai_uq.runs.outline import content_checksum
from monai_uq.runs.volumes import read_volume

if TYPE_CHECKING:
    from monai_uq.runs.reader import Run


class LesionPieces:
    """The pieces in a case's ``CASE_lesions``, candidates included.

    Attributes:
        checksum: of that file's content. It is empty if there is no file.
    """

    def __init__(self, run: "Run", case: str) -> None:
        self.run, self.case, self.path = run, case, run.path_of(case, "lesions.nii.gz")
        self.checksum = content_checksum(self.path)

    def mask(self, number: int) -> Mask:
        """Return the voxels of the lesion with this number, with the label value of its structure."""
        if number not in self._masks:
            raise InputError(f"{self.case}: has no lesion {number}.")
        return self._masks[number]

    @cached_property
    def _masks(self) -> dict[int, Mask]:
        if not self.path.is_file():
            raise InputError(f"{self.path}: is missing. Predict the case again with --lesions.")
        rows = self.run.lesion_rows[self.case]
        value_of = {int(row["lesion"]): int(row["label"]) for row in rows if row.get("lesion")}
        # Pieces that overlap lie in further volumes.
        volumes = np.moveaxis(read_volume(self.path).values, 3, 0)
        numbered = [mask for volume in volumes for mask in masks_of(volume[..., None]) if mask.value in value_of]
        return {mask.value: Mask(value_of[mask.value], mask.box, mask.inside) for mask in numbered}

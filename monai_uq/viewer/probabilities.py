"""The probability of each structure of a case, kept only around the structure, so that a large CT fits in memory."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.base.regions import Box
from monai_uq.io.formats import naming_damage
from monai_uq.runs.volumes import is_same_grid, open_volume
from monai_uq.viewer.boxes import corner_of, overlap_of, shape_of, tight_mask, within

# Where every probability is lower, a structure is taken to be impossible.
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class _Patch:
    box: Box
    values: np.ndarray


class Probabilities:
    """A case's ``CASE_prob.nii.gz``, of which a channel is read when it is first needed. It is safe for threads.

    Args:
        structures: their label values, in the order of the file's channels. Any background comes before them.
    """

    def __init__(self, path: Path, grid: Grid, structures: Sequence[int]) -> None:
        header = open_volume(path)
        if not is_same_grid(header.grid, grid) or header.volumes - len(structures) not in (0, 1):
            raise InputError(f"{path}: does not fit the case's label, and is not used. Predict the case again.")
        self._path, self._shape, self._lock = path, grid.shape, threading.Lock()
        self._channels = {value: channel for channel, value in enumerate(structures, header.volumes - len(structures))}
        self._patches: dict[int, _Patch | None] = {}

    def __contains__(self, structure: int) -> bool:
        return structure in self._channels

    def read(self, structures: Collection[int]) -> None:
        """Read these structures' channels now, in one pass through the file."""
        with self._lock:
            missing = [value for value in self._channels if value in structures and value not in self._patches]
            if not missing:
                return
            with naming_damage(self._path), igzip.open(self._path) as stream:
                channels = cast(ArrayProxy, nib.Nifti1Image.from_stream(stream).dataobj).reshape((*self._shape, -1))
                for value in missing:
                    self._patches[value] = _patch_of(channels[..., self._channels[value]])

    def within(self, structure: int, box: Box) -> np.ndarray:
        """Return a structure's probability in each voxel of a box."""
        patch, values = self._patch(structure), np.zeros(shape_of(box), np.float32, order="F")
        if patch and (shared := overlap_of(patch.box, box)):
            values[within(shared, box)] = patch.values[within(shared, patch.box)]
        return values

    def likeliest(self, structure: int) -> list[int] | None:
        """Return the voxel in which a structure is most probable, or None if it is impossible everywhere."""
        patch = self._patch(structure)
        if patch is None:
            return None
        return (np.unravel_index(patch.values.argmax(), patch.values.shape) + corner_of(patch.box)).tolist()

    def _patch(self, structure: int) -> _Patch | None:
        if structure not in self._patches:
            self.read([structure])
        return self._patches.get(structure)


def _patch_of(probability: np.ndarray) -> _Patch | None:
    possible = tight_mask(0, tuple(slice(0, size) for size in probability.shape), probability > _NEGLIGIBLE)
    return _Patch(possible.box, np.nan_to_num(probability[possible.box].astype(np.float32))) if possible else None

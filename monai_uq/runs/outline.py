"""The outline that a reader judges, and how to tell that it has changed."""

import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.formats import is_nifti
from monai_uq.io.marks import mark_of
from monai_uq.io.receipts import Receipt
from monai_uq.runs.correction_files import CorrectionFiles, checksum_of
from monai_uq.runs.masks import Mask, count_voxels, digest_of, masks_of, without_overlaps
from monai_uq.runs.volumes import open_volume, read_masks, read_volume

if TYPE_CHECKING:
    from monai_uq.runs.reader import Run

# The labels whose masks a run keeps in memory: the model's and the reader's, of the cases that a viewer has open.
_LABELS_KEPT = 6


class OutlineFile:
    """The model's label of a case. The user's own pipeline saves it under any name, or leaves only our probabilities.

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
        self.checksum = content_checksum(self.path)

    @property
    def is_corrected(self) -> bool:
        """Whether the file is the reader's work."""
        return not self.is_of_probabilities and self.is_as_written is False

    @cached_property
    def grid(self) -> Grid:
        """The grid of the model's label."""
        self._require_file()
        return open_volume(self.path).grid

    @cached_property
    def has_channels(self) -> bool:
        """Whether the model gives each of several structures a channel, so that they may overlap."""
        num_structures, num_volumes = len(self.run.names_of(self.case)), open_volume(self.path).volumes
        return num_structures > 1 and (num_volumes == num_structures if self.is_of_probabilities else num_volumes > 1)

    @property
    def is_as_written(self) -> bool | None:
        """Whether the file is the one that the run wrote. It is None if it is missing, or no receipt lists it."""
        written = Receipt(self.run.output_dir, self.case).checksums.get(self.path.absolute())
        return checksum_of(self.path) in written if written and self.path.is_file() else None

    @property
    def is_readable(self) -> bool:
        """Whether the file gives masks. Each version of it is read at most once for that."""
        if (self.path, self.checksum) not in self.run.readable_labels:
            try:
                self.read()
            except InputError:
                return False
        return True

    @property
    def is_in_pixels(self) -> bool:
        """Whether the run counts pixels, since the scan has no known spacing."""
        return any(row.get("pixels") for row in self.run.structure_rows[self.case])

    def read(self, grid: Grid | None = None) -> list[Mask]:
        """Return a mask for each label value, on ``grid`` or else on the model's. Their arrays must not be changed."""
        self._require_file()
        grid = grid or self.grid
        masks = self.run.masks_in_memory.get(self._key(grid))
        if masks is None:
            masks = self._read(grid)
            if content_checksum(self.path) != self.checksum:
                return masks  # The file has been replaced meanwhile, so they may not be those of this checksum.
        self.remember(masks, grid)
        return list(masks)

    def remember(self, masks: list[Mask], grid: Grid | None = None) -> None:
        """Keep the file's ``masks`` in memory, so that it need not be read."""
        key = self._key(grid or self.grid)
        self.run.readable_labels.add((self.path, self.checksum))
        others = [entry for entry in self.run.masks_in_memory.items() if entry[0][0] != self.path]
        # A new dictionary, since other threads may be reading the present one.
        self.run.masks_in_memory = dict([*others, (key, masks)][-_LABELS_KEPT:])

    def digests(self, masks: list[Mask]) -> dict[str, str]:
        """Return a digest of the voxels of each structure by its name, and under "" that of the whole case."""
        parts = {row["structure"]: self.masks_in(row["label"], masks) for row in self.run.structure_rows[self.case]}
        return {name: digest_of(part) for name, part in (parts | {"": masks}).items()}

    def sizes(self, labels: Iterable[str]) -> dict[str, float]:
        """Return the size in the file of each label such as "1" or "1+2", in the unit of the run's tables."""
        grid = self.grid
        masks, voxel_size = self.read(), 1 if self.is_in_pixels else grid.voxel_size
        return {label: voxel_size * count_voxels(self.masks_in(label, masks), grid.shape) for label in set(labels)}

    def reaches_the_edge(self, label: str) -> bool:
        """Whether a label such as "1" or "1+2" has a voxel on a face of the grid. A picture has four faces."""
        return any(
            size > 1 and (side.start == 0 or side.stop == size)
            for mask in self.masks_in(label, self.read())
            for side, size in zip(mask.box, self.grid.shape, strict=True)
        )

    def masks_in(self, label: str, masks: list[Mask]) -> list[Mask]:
        """Return those of the file's ``masks`` that make up a label."""
        values = self.run.values_in(self.case, label)
        return [mask for mask in masks if mask.value in values]

    def _require_file(self) -> None:
        if not self.path.is_file():
            raise InputError(f"{self.path}: is missing. Restore it, or predict the case again.")

    def _key(self, grid: Grid) -> tuple[Path, str]:
        return self.path, f"{self.checksum} {grid.shape} {(grid.affine.round(3) + 0.0).tolist()}"

    def _read(self, grid: Grid) -> list[Mask]:
        names = self.run.names_of(self.case)
        if not self.is_of_probabilities:
            return read_masks(self.path, grid, names)
        probabilities = read_volume(self.path).values
        if probabilities.shape[3] > len(names):
            return masks_of(np.array([0, *names])[probabilities.argmax(axis=3, keepdims=True)])
        return masks_of(probabilities > 0.5, list(names))

    def _choose_another(self) -> None:
        stem = f"{Path(self.case).name}_"
        found = self.path.parent.glob(f"{glob.escape(stem)}*.nii.gz")
        ours = Receipt(self.run.output_dir, self.case).checksums
        theirs = [path for path in found if path.absolute() not in ours and not mark_of(path)]
        theirs = [path for path in theirs if path.name != f"{stem}corrected.nii.gz"]
        if len(theirs) == 1:
            self.path = self.run.path_of(self.case, theirs[0].name.removeprefix(stem))
            self.notice = f"The outline is that of {self.path.name}."
        elif (probabilities := self.run.path_of(self.case, "prob.nii.gz")).is_file():
            self.notice = (
                f"There is no {self.path.name}, so the outline follows the probabilities, without any postprocessing. "
                "It may differ from the one that was measured."
            )
            self.path, self.is_of_probabilities = probabilities, True


class CorrectedOutline(OutlineFile):
    """The reader's label of a case, from the viewer or from another program, on the grid of the ``model``'s."""

    def __init__(self, model: OutlineFile, files: CorrectionFiles, path: Path) -> None:
        self.run, self.case, self.model, self._files = model.run, model.case, model, files
        self.path, self.is_of_probabilities = self.run.file_of(self.case, path.name), False
        self.checksum = content_checksum(self.path)
        is_usual = path.name == f"{files.stem}_corrected.nii.gz"
        self.notice = "" if is_usual else f"The outline is the corrected one in {path.name}."

    @property
    def is_corrected(self) -> bool:
        return True

    @property
    def is_as_written(self) -> None:
        return None

    @cached_property
    def grid(self) -> Grid:
        return self.model.grid if self.model.path.is_file() else open_volume(self.path).grid

    @cached_property
    def has_channels(self) -> bool:
        return self.model.path.is_file() and self.model.has_channels

    def _read(self, grid: Grid) -> list[Mask]:
        self._files.require_readable_record()
        # The reader may have drawn a structure that the model found only in other cases.
        names = self.run.names_of(self.case) if self.has_channels else self.run.names
        masks = read_masks(self.path, grid, names, self._scan(), strict=True)
        if not (is_nifti(self.path) or self.has_channels):
            masks = without_overlaps(masks, grid.shape)
        known = {value for label in names for value in self.run.values_in(self.case, str(label))}
        unknown = [mask.value for mask in masks if mask.value not in known]
        if unknown and not (is_nifti(self.path) and mark_of(self.path)):
            if len(masks) == len(known) == 1:  # A mask of one structure, such as one in black and white.
                return [Mask(min(known), masks[0].box, masks[0].inside)]
            raise InputError(
                f"{self.path}: holds the label value {unknown[0]}, but the run's are {sorted(known)}. Save it with "
                "the values of the model's label."
            )
        return masks

    def _scan(self) -> Path | None:
        for file in self.run.inputs[self.case].images:
            with suppress(InputError):
                return file.find(self.run.output_dir)
            return file.path
        return None


def present_outline(run: "Run", case: str) -> OutlineFile:
    """Return the reader's corrected label of a case, or the model's if there is none."""
    model, files = OutlineFile(run, case), CorrectionFiles(run, case)
    outline = CorrectedOutline(model, files, files.label) if files.label and files.label != model.path else model
    outline.notice = f"{outline.notice} {files.notice}".strip()
    return outline


def content_checksum(path: Path) -> str:
    """Return eight digits for a file's content, or "" without the file.

    Those of a gzip file are the checksum with which it ends, so that 2,000 are compared in a moment.
    """
    try:
        if path.suffix != ".gz":
            return checksum_of(path)[:8]
        with path.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            return file.read(4).hex()
    except OSError:
        return ""

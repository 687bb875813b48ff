"""One case in memory: its scan, maps and label, of which the page asks for slices."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Mask
from monai_uq.io.pictures import is_picture
from monai_uq.io.receipts import Receipt
from monai_uq.report.planes import Plane, slice_axis, upright_affine
from monai_uq.runs.lesion_pieces import LesionPieces
from monai_uq.runs.reader import Run
from monai_uq.runs.volumes import is_of_logits, is_same_grid, open_volume, read_volume
from monai_uq.viewer.boxes import holds
from monai_uq.viewer.descriptions import is_candidate
from monai_uq.viewer.ellipses import Ellipses
from monai_uq.viewer.label import Label
from monai_uq.viewer.notices import Notices
from monai_uq.viewer.overlays import Overlays
from monai_uq.viewer.probabilities import Probabilities
from monai_uq.viewer.scan import Channel, read_channels

VARIANCES = ("aleatoric", "epistemic")
_SURFACES = ("contours.json", "mesh.vtk")
# The maps of doubt that a case may have: its variances, or a second opinion's disagreement with its mask.
MAPS = (*VARIANCES, "disagreement")


class OpenCase:
    """A case in memory, on the grid of its maps. What cannot be read is left out, and ``notices`` say why.

    Attributes:
        outline_file, label: the reader's corrected label, or else the model's. Only these change, under the ``lock``.
        upright: the matrix by which a 2D picture is turned, and None for any other scan.
        scale: what its ``maps`` hold: "variance", "logit_variance" or "disagreement".
    """

    def __init__(self, run: Run, name: str, moved_to: Path | None) -> None:
        self.run, self.name, self.inputs, self._moved_to = run, name, run.inputs[name], moved_to
        self.model_file, self.outline_file = run.model_outline_of(name), run.outline_of(name)
        self.notices, self.lock = Notices(), threading.RLock()
        # A reader may draw a structure that the model has found only in other cases.
        self.names = run.names_of(name) if self._may_overlap else run.names | run.names_of(name)
        paths = {key: path for key in MAPS if (path := self._path(key)).is_file()}
        paths = {key: path for key, path in paths.items() if key in VARIANCES or len(paths) == 1}
        self.grid = open_volume(self._any_of([*paths.values(), self.model_file.path, self.outline_file.path])).grid
        self._warn_of_changed_files()
        self.upright: np.ndarray | None = None
        # Unpacking them takes most of the time, and frees the interpreter.
        with ThreadPoolExecutor() as pool:
            maps = {key: pool.submit(self.notices.attempt, self._read_map, path) for key, path in paths.items()}
            label = pool.submit(self._read_label)
            self.channels = self._read_scan()
        label.result()
        self.maps = {key: values for key, job in maps.items() if (values := job.result()) is not None}
        self.scale = "logit_variance" if any(is_of_logits(paths[key]) for key in self.maps) else "variance"
        self.scale = "disagreement" if "disagreement" in self.maps else self.scale
        surfaces = filter(Path.is_file, (run.path_of(name, ending) for ending in _SURFACES))
        self.ellipses = next((self.notices.attempt(Ellipses.read, path, self.grid) for path in surfaces), None)
        self.overlays = Overlays(run, name, self.grid, self.label.masks, self._scan_path, moved_to, self.notices)

    @property
    def is_oriented(self) -> bool:
        return self.upright is None and (self.channels[0].grid if self.channels else self.grid).is_oriented

    @property
    def axes(self) -> list[int]:
        """The axes across which it is cut, with that of the acquired slices first. A 2D image has one."""
        first = slice_axis(self.grid.affine, self.grid.shape)
        return [first] if min(self.grid.shape) == 1 else [first, *(axis for axis in (2, 1, 0) if axis != first)]

    @property
    def layers(self) -> list[str]:
        """The names of the layers that it has."""
        has = {
            "outline": self.has_outline,
            "margins": bool(self.overlays.values_with_margins),
            "outlines": self.overlays.has_plausible_outlines,
            "opinion": self.overlays.has_second_opinion,
            "ellipses": self.ellipses is not None,
            "candidates": any(map(is_candidate, self.run.lesion_rows[self.name])),
            "truth": bool(self.inputs.labels),
        }
        return [*self.maps, *filter(has.__getitem__, has)]

    @cached_property
    def model_label(self) -> Label:
        """The label as the model gave it. It is empty if that cannot be read."""
        return replace(self.label, masks=self.notices.attempt(self.model_file.read, self.grid) or [])

    @cached_property
    def probabilities(self) -> Probabilities | None:
        """None for a model that writes none, such as one of hard masks or of many classes."""
        path, structures = self._path("prob"), list(self.run.names_of(self.name))
        return self.notices.attempt(Probabilities, path, self.grid, structures) if path.is_file() else None

    @cached_property
    def lesions(self) -> dict[int, Mask]:
        """The mask of each lesion and candidate by its number, with the label value of its structure."""
        numbers = [int(row["lesion"]) for row in self.run.lesion_rows[self.name] if row.get("lesion")]
        pieces = LesionPieces(self.run, self.name)
        return self.notices.attempt(lambda: {number: pieces.mask(number) for number in numbers}) or {}

    @cached_property
    def candidates(self) -> list[Mask]:
        """The lesions that may have been missed."""
        numbers = (int(row["lesion"]) for row in self.run.lesion_rows[self.name] if is_candidate(row))
        return [self.lesions[number] for number in numbers if number in self.lesions]

    def follow_file(self) -> None:
        """Read the label again if another tab, viewer or program has saved it."""
        with self.lock:
            present = self.run.outline_of(self.name)
            if present.checksum != self.outline_file.checksum:
                self.outline_file = present
                self._read_label()

    def label_of(self, structure: str) -> str:
        """Return the label of a structure or union by its name, such as "1" or "1+2", or "" for the whole case."""
        of_run = (str(value) for value, name in self.names.items() if name == structure)
        label = self.run.label_of(self.name, structure) or next(of_run, "")
        if structure and not label:
            raise InputError(f"{self.name}: has no structure {structure!r}.")
        return label

    def values_in(self, structure: str) -> list[int]:
        """Return the values in the label that make up a structure or union, by its name. The whole case has none."""
        return self.run.values_in(self.name, self.label_of(structure))

    def structures_in(self, structure: str) -> list[int]:
        """Return the label of a structure by its name, those of a union's parts, or for the whole case all."""
        return list(map(int, self.label_of(structure).split("+"))) if structure else list(self.names)

    def plane(self, axis: int, index: int) -> Plane:
        if axis not in range(3) or index not in range(self.grid.shape[axis]):
            raise InputError(f"{self.name}: has no slice {index} along axis {axis}.")
        return Plane.whole(self.grid.shape, self.grid.affine, axis, index, self.upright)

    def at(self, voxel: Sequence[int], channel: int) -> dict[str, object]:
        """Return the structures, maps, image value and position of one voxel."""
        values = [mask.value for mask in self.label.masks if holds([mask], voxel)]
        names = [self.names.get(value, f"label {value}") for value in values]
        found = {key: float(doubt[tuple(voxel)]) for key, doubt in self.maps.items()}
        shown = self.channels[channel] if self.channels else None
        if shown and not (shown.is_in_colour or shown.is_resampled):
            found["value"] = float(shown.values[tuple(voxel)])
        position = apply_affine(self.grid.viewer_affine, voxel).tolist() if self.is_oriented else None
        finite = {key: value for key, value in found.items() if np.isfinite(value)}
        return {**finite, "structures": names, "mm": position}

    @cached_property
    def _may_overlap(self) -> bool:
        return bool(self.model_file.path.is_file() and self.notices.attempt(lambda: self.model_file.has_channels))

    def _path(self, map_name: str) -> Path:
        return self.run.path_of(self.name, f"{map_name}.nii.gz")

    def _any_of(self, paths: list[Path]) -> Path:
        for path in filter(Path.is_file, paths):
            if self.notices.attempt(open_volume, path) is not None:
                return path
        raise InputError(f"{paths[-1].parent}: holds no label or map. Restore the folder, or predict the case again.")

    def _warn_of_changed_files(self) -> None:
        missing = [path.name for path in Receipt(self.run.output_dir, self.name).checksums if not path.exists()]
        if missing:
            self.notices.add(f"These files of the case are missing: {', '.join(missing)}. Predict it again for them.")
        if self.model_file.is_as_written is False:
            self.notices.add(f"{self.model_file.path.name} has changed since the run. The maps are of before.")

    def _read_label(self) -> None:
        self.notices.add(self.outline_file.notice)
        masks = self.notices.attempt(self.outline_file.read, self.grid)
        nested = {int(label): values for label, values in self.inputs.regions.items()}
        self.has_outline, self.label = masks is not None, Label(masks or [], self.grid.shape, self._may_overlap, nested)

    def _read_map(self, path: Path) -> np.ndarray:
        volume = read_volume(path)
        if not is_same_grid(volume.grid, self.grid):
            raise InputError(f"{path}: lies on another grid than the case's other maps. Predict the case again.")
        return volume.values[..., 0] if volume.values.shape[3] == 1 else volume.values.sum(axis=3)

    def _read_scan(self) -> list[Channel]:
        files = self.inputs.images
        if not files:
            self.notices.add(
                "The run does not record where this scan is. Predict it again to see it under its outline."
            )
        paths = [self.notices.attempt(file.find, self.run.output_dir, self._moved_to) for file in files]
        self._scan_path = next(iter(paths), None)
        if is_picture(files[0].path) if files else self.run.path_of(self.name, "seg.png").is_file():
            # A picture's label is turned as the picture is.
            self.upright = upright_affine(self._scan_path or self.run.path_of(self.name, "seg.png"))
        read = [self.notices.attempt(read_channels, path, self.inputs.phase, self.grid) for path in paths if path]
        channels = [channel for of_file in read for channel in of_file or ()]
        if channels and channels[0].is_resampled:
            self.notices.add(f"{channels[0].name} lies on another grid than the maps, and is placed by coordinates.")
        return channels

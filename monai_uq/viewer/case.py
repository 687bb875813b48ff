"""One case in memory: its scan, maps and outlines, of which the page asks for slices."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, reduce
from pathlib import Path
from typing import TypeVar

import numpy as np
from nibabel.affines import apply_affine

from monai_uq.base.colours import colour_of
from monai_uq.base.errors import InputError
from monai_uq.io.pictures import is_picture
from monai_uq.io.receipts import Receipt
from monai_uq.report.encoding import outline_rings, ring_path
from monai_uq.report.planes import Plane, slice_axis, upright_affine
from monai_uq.runs.masks import Mask
from monai_uq.runs.reader import Run
from monai_uq.runs.volumes import is_of_logits, is_same_grid, open_volume, read_masks, read_volume
from monai_uq.viewer.ellipses import Ellipses
from monai_uq.viewer.places import doubtful_places, notable_voxels
from monai_uq.viewer.scan import Channel, read_channels

VARIANCES = ("aleatoric", "epistemic")
_SURFACES = ("contours.json", "mesh.vtk")
_MAX_OUTLINES, _MAX_MARGINS = 16, 8
# Of all plausible outlines' boxes together.
_MAX_OUTLINE_VOXELS = 400_000_000

Part = TypeVar("Part")


class OpenCase:
    """A case in memory, on the grid of its maps. What cannot be read is left out, and ``notices`` say why.

    Attributes:
        upright: the matrix by which a 2D picture is turned, and None for any other scan.
        scale: "variance" or "logit_variance".
    """

    def __init__(self, run: Run, name: str, moved_to: Path | None) -> None:
        self.run, self.name, self.inputs, self._moved_to = run, name, run.inputs[name], moved_to
        self.outline_file, self.names = run.outline_of(name), run.names_of(name)
        self.notices = [self.outline_file.notice] if self.outline_file.notice else []
        maps = {key: path for key in VARIANCES if (path := self._path(key)).is_file()}
        self.grid = open_volume(self._any_of([*maps.values(), self.outline_file.path])).grid
        self._warn_of_changed_files()
        self._masks_of_files: dict[Path, list[Mask]] = {}
        self.upright: np.ndarray | None = None
        # Unpacking them takes most of the time, and frees the interpreter.
        with ThreadPoolExecutor() as pool:
            variances = {key: pool.submit(self._attempt, self._read_variance, path) for key, path in maps.items()}
            masks = pool.submit(self._attempt, self.outline_file.read, self.grid)
            self.channels = self._read_scan()
        self.masks = masks.result() or []
        self.has_outline = masks.result() is not None
        self.variances = {key: values for key, job in variances.items() if (values := job.result()) is not None}
        self.scale = "logit_variance" if any(is_of_logits(maps[key]) for key in self.variances) else "variance"
        surfaces = filter(Path.is_file, (run.path_of(name, ending) for ending in _SURFACES))
        self.ellipses = next((self._attempt(Ellipses.read, path, self.grid) for path in surfaces), None)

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
            "margins": bool(self._values_with_margins),
            "outlines": bool(self._outline_paths),
            "ellipses": self.ellipses is not None,
            "truth": bool(self.inputs.labels),
        }
        return [*self.variances, *filter(has.__getitem__, has)]

    @cached_property
    def digests(self) -> dict[str, str]:
        return self.outline_file.digests(self.masks)

    def plane(self, axis: int, index: int) -> Plane:
        if axis not in range(3) or index not in range(self.grid.shape[axis]):
            raise InputError(f"{self.name}: has no slice {index} along axis {axis}.")
        return Plane.whole(self.grid.shape, self.grid.affine, axis, index, self.upright)

    def places(self) -> list[list[int]]:
        """Return the voxels to look at, the most doubtful first, or without doubt one in each large structure."""
        places = doubtful_places(*self._doubt, self.grid.spacing)
        largest = sorted(self.masks, key=lambda mask: -mask.inside.size)[:_MAX_MARGINS]
        return places or [_middle_of(mask) for mask in largest] or [[size // 2 for size in self.grid.shape]]

    def place_in(self, structure: str) -> list[int] | None:
        """Return a structure's most doubtful voxel, or None if it was not found."""
        masks = self.outline_file.masks_in(self.run.label_of(self.name, structure), self.masks)
        if not masks:
            return None
        parts = [self._doubt_within(mask) for mask in masks]
        voxels, doubts = (np.concatenate(part) for part in zip(*parts, strict=True))
        return next(iter(doubtful_places(voxels, doubts, self.grid.spacing, 1)), None) or _middle_of(masks[0])

    def at(self, voxel: Sequence[int], channel: int) -> dict[str, object]:
        """Return the structures, variances, image value and position of one voxel."""
        values = {mask.value for mask in self.masks if mask.holds(np.array([voxel]))[0]}
        names = [self.names.get(value, f"label {value}") for value in sorted(values)]
        found = {key: float(variance[tuple(voxel)]) for key, variance in self.variances.items()}
        shown = self.channels[channel] if self.channels else None
        if shown and not (shown.is_in_colour or shown.is_resampled):
            found["value"] = float(shown.values[tuple(voxel)])
        position = apply_affine(self.grid.viewer_affine, voxel).tolist() if self.is_oriented else None
        finite = {key: value for key, value in found.items() if np.isfinite(value)}
        return {**finite, "structures": names, "mm": position}

    def paths(self, plane: Plane, layers: Sequence[str], structure: str) -> list[dict[str, object]]:
        """Return the "layer", "colour" and SVG "path" of each line in a slice, and if its structure is "chosen"."""
        chosen = self.run.values_in(self.name, self.run.label_of(self.name, structure))
        groups = {"outlines": self._plausible_masks() if "outlines" in layers else []}
        for side in ("inner", "outer") if "margins" in layers else ():
            groups[side] = self._margin_masks(side, chosen)
        groups["outline"] = self.masks if "outline" in layers else []
        # Dashed and on top, so that both show where they agree.
        groups["truth"] = self._true_masks if "truth" in layers else []
        paths: list[dict[str, object]] = [
            {"layer": layer, "colour": colour_of(mask.value), "path": path, "chosen": mask.value in chosen}
            for layer, masks in groups.items()
            for mask in masks
            if (path := _outline_of(mask, plane))
        ]
        if self.ellipses and "ellipses" in layers:
            paths.insert(0, {"layer": "ellipses", "path": self.ellipses.outline(plane)})
        return paths

    def _attempt(self, read: Callable[..., Part], *arguments: object) -> Part | None:
        try:
            return read(*arguments)
        except InputError as error:
            self._notice(str(error))
            return None

    def _notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def _path(self, map_name: str) -> Path:
        return self.run.path_of(self.name, f"{map_name}.nii.gz")

    def _any_of(self, paths: list[Path]) -> Path:
        for path in filter(Path.is_file, paths):
            if self._attempt(open_volume, path) is not None:
                return path
        raise InputError(f"{paths[-1].parent}: holds no label or map. Restore the folder, or predict the case again.")

    def _warn_of_changed_files(self) -> None:
        missing = [path.name for path in Receipt(self.run.output_dir, self.name).checksums if not path.exists()]
        if missing:
            self._notice(f"These files of the case are missing: {', '.join(missing)}. Predict it again to get them.")
        if self.outline_file.is_as_written is False:
            self._notice(f"{self.outline_file.path.name} has been changed since the run. The maps are those of before.")

    def _read_variance(self, path: Path) -> np.ndarray:
        volume = read_volume(path)
        if not is_same_grid(volume.grid, self.grid):
            raise InputError(f"{path}: lies on another grid than the case's other maps. Predict the case again.")
        return volume.values[..., 0] if volume.values.shape[3] == 1 else volume.values.sum(axis=3)

    def _read_scan(self) -> list[Channel]:
        files = self.inputs.images
        if not files:
            self._notice("The run does not record where this scan is. Predict it again to see it under its outline.")
        paths = [self._attempt(file.find, self.run.output_dir, self._moved_to) for file in files]
        self._scan_path = next(iter(paths), None)
        if is_picture(files[0].path) if files else self.run.path_of(self.name, "seg.png").is_file():
            # A picture's label is turned as the picture is.
            self.upright = upright_affine(self._scan_path or self.run.path_of(self.name, "seg.png"))
        read = [self._attempt(read_channels, path, self.inputs.phase, self.grid) for path in paths if path]
        channels = [channel for of_file in read for channel in of_file or ()]
        if channels and channels[0].is_resampled:
            self._notice(f"{channels[0].name} lies on another grid than the maps, and is placed by its coordinates.")
        return channels

    @cached_property
    def _doubt(self) -> tuple[np.ndarray, np.ndarray]:
        """The voxels (N, 3) that are worth a look, and the doubt in each."""
        if self.variances:
            return notable_voxels(reduce(np.add, self.variances.values()))
        if self.ellipses:
            voxels = self.ellipses.centres.round().astype(int).clip(0, np.array(self.grid.shape) - 1)
            return voxels, self.ellipses.doubts
        return np.zeros((0, 3), dtype=int), np.zeros(0)

    def _doubt_within(self, mask: Mask) -> tuple[np.ndarray, np.ndarray]:
        if self.variances:
            voxels, doubts = notable_voxels(mask.inside * sum(values[mask.box] for values in self.variances.values()))
            return voxels + mask.corner, doubts
        voxels, doubts = self._doubt
        is_held = mask.holds(voxels)
        return voxels[is_held], doubts[is_held]

    def _masks_in(self, path: Path, names: Mapping[int, str]) -> list[Mask]:
        if path not in self._masks_of_files:
            self._masks_of_files[path] = self._attempt(read_masks, path, self.grid, names, self._scan_path) or []
        return self._masks_of_files[path]

    @cached_property
    def _outline_paths(self) -> list[Path]:
        count = min(_MAX_OUTLINES, _MAX_OUTLINE_VOXELS // (1 + sum(mask.inside.size for mask in self.masks)))
        paths = [self._path(f"outline_{number}") for number in range(1, max(count, 2) + 1)]
        return list(filter(Path.is_file, paths))

    def _plausible_masks(self) -> list[Mask]:
        return [mask for path in self._outline_paths for mask in self._masks_in(path, self.names)]

    @cached_property
    def _values_with_margins(self) -> list[int]:
        return [value for value in self.names if self._path(f"outer_{value}").is_file()]

    def _margin_masks(self, side: str, chosen: list[int]) -> list[Mask]:
        """Return the margins. Each is a file as large as the scan, so of many structures only the chosen get them."""
        values = self._values_with_margins
        if len(values) > _MAX_MARGINS:
            values = [value for value in values if value in chosen]
            self._notice("With so many structures, the margins are shown for the chosen one alone.")
        return [
            Mask(value, mask.box, mask.inside)
            for value in values
            for mask in self._masks_in(self._path(f"{side}_{value}"), {})
        ]

    @cached_property
    def _true_masks(self) -> list[Mask]:
        """The masks of every rater."""
        paths = [self._attempt(file.find, self.run.output_dir, self._moved_to) for file in self.inputs.labels]
        return [mask for path in paths if path for mask in self._masks_in(path, self.names)]


def _outline_of(mask: Mask, plane: Plane) -> str:
    """Return an SVG path round the mask in the plane's pixels, which is empty where the plane misses it."""
    across = mask.box[plane.axis]
    if not across.start <= plane.index < across.stop:
        return ""
    paths = []
    for ring in outline_rings(mask.inside.transpose(plane.axis, *plane.axes)[plane.index - across.start]):
        voxels = np.zeros((len(ring), 3))
        voxels[:, plane.axes] = ring
        paths.append(ring_path(plane.in_pixels(voxels + mask.corner)))
    return "".join(paths)


def _middle_of(mask: Mask) -> list[int]:
    """Return the voxel of the mask that is nearest to the middle of its largest slice."""
    index = int(mask.inside.sum(axis=(0, 1)).argmax())
    pixels = np.argwhere(mask.inside[:, :, index])
    nearest = pixels[np.linalg.norm(pixels - pixels.mean(axis=0), axis=1).argmin()]
    return (mask.corner + np.append(nearest, index)).tolist()

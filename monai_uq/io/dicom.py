"""Stacking a DICOM series by the positions and phases of its slices."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.dicom_files import series_at
from monai_uq.io.dicom_headers import Slice
from monai_uq.io.dicom_tags import frame_number, read_tags, reading_dicom, stored_pixels
from monai_uq.io.formats import LPS_TO_RAS, ImageHeader, normal_of

# Some scanners write positions with one decimal.
_ROUNDING_MM = 0.06


@dataclass(frozen=True)
class Stack:
    """A series on its grid, whose axes run along a row, along a column, and through the slices.

    Attributes:
        phases: each one's slices, in the order of the third axis.
    """

    grid: Grid
    phases: list[list[Slice]]

    def read(self, phase: int | None) -> np.ndarray:
        """Return the rescaled voxels (X, Y, Z, phases) of one phase or, with None, of all."""
        phases = self.phases if phase is None else [self.phases[phase]]
        voxels = np.empty((len(phases), *self.grid.shape[::-1]), dtype=np.float32)
        by_file = defaultdict(list)
        for slices, volume in zip(phases, voxels, strict=True):
            for plane, target in zip(slices, volume, strict=True):
                by_file[plane.path].append((plane.frame or 0, target))
        for path, frames in by_file.items():
            with reading_dicom(path):
                tags = read_tags(path)
                pixels = stored_pixels(path, tags)
                for frame, target in frames:
                    slope = frame_number(tags, frame, "RescaleSlope") or 1.0
                    target[...] = pixels[frame] * slope + frame_number(tags, frame, "RescaleIntercept")
        return voxels.T


def open_dicom(path: Path) -> ImageHeader:
    stack = stack_at(path)
    return ImageHeader(stack.grid, len(stack.phases), stack.read, in_time=True)


def stack_at(path: Path) -> Stack:
    """Return the stack of the only series in a folder, or of the series that a file belongs to."""
    slices = series_at(path)
    first = slices[0]
    for plane in slices:
        if plane.fault:
            raise InputError(plane.fault)
        if plane.shape != first.shape or np.abs(np.subtract(plane.steps, first.steps)).max() > 1e-3:
            raise InputError(
                f"{first.path} and {plane.path}: are of one series, but differ in size or orientation. "
                "Keep only parallel slices of one size in the folder."
            )
    places = _by_place_and_time(path, slices)
    affine = LPS_TO_RAS @ _even_grid(path, places, np.reshape(first.steps, (2, 3)))
    return Stack(Grid((*first.shape, len(places)), affine, affine), list(map(list, zip(*places, strict=True))))


def _even_grid(path: Path, places: list[list[Slice]], steps: np.ndarray) -> np.ndarray:
    """Return the voxel-to-LPS matrix that fits the slices' rounded positions best."""
    positions, numbers = np.array([[plane.position for plane in place] for place in places]), np.arange(len(places))
    # The step comes from the positions, not from the normal, so that a tilted gantry gives a sheared affine.
    step, normal = np.polyfit(numbers, positions[:, 0], 1)[0], normal_of(steps)
    distance = float(step @ normal)
    if np.linalg.norm(step - distance * normal) * numbers[-1] < 2 * _ROUNDING_MM:
        step = distance * normal
    origin = positions[:, 0].mean(axis=0) - step * numbers.mean()
    to_lps = from_matvec(np.column_stack([*steps, step]), origin)
    voxels = (positions - origin) @ np.linalg.inv(to_lps[:3, :3]).T
    tolerance = np.clip(1.5 * _ROUNDING_MM / distance, 0.1, 0.2)
    if np.abs(voxels[..., 2].T - numbers).max() > tolerance or np.abs(voxels[..., :2]).max() > 0.5:
        gaps = np.linalg.norm(np.diff(positions[:, 0], axis=0), axis=1)
        below, above = (places[gaps.argmax() + side][0].path.name for side in (0, 1))
        raise InputError(
            f"{path}: its slices are not evenly stacked: they lie {gaps.min():.4g} to {gaps.max():.4g} mm apart, most "
            f"between {below} and {above}. Restore any that are missing, or resample the series to an even grid."
        )
    return to_lps


def _phase_of(plane: Slice) -> tuple[int, float]:
    return plane.repetition, plane.time


def _by_place_and_time(path: Path, slices: list[Slice]) -> list[list[Slice]]:
    """Return for each place along the normal its slices, in the order of their phases."""
    normal = normal_of(slices[0].steps)
    slices = sorted(slices, key=lambda plane: normal @ plane.position)
    same_place_mm = min(2 * _ROUNDING_MM, np.linalg.norm(slices[0].steps[:3]) / 4)
    numbers = np.cumsum([0, *(np.diff([normal @ plane.position for plane in slices]) > same_place_mm)])
    grid: list[list[Slice]] = [[] for _ in range(numbers[-1] + 1)]
    for number, plane in sorted(zip(numbers, slices, strict=True), key=lambda pair: _phase_of(pair[1])):
        twin = next((other for other in grid[number] if _phase_of(other) == _phase_of(plane)), None)
        if twin:
            raise InputError(
                f"{twin.path} and {plane.path}: are two images of one slice, and no trigger time tells them apart. "
                "Remove the repeated one or, if they are echoes or diffusion weightings, convert the series to NIfTI."
            )
        grid[number].append(plane)
    if len(grid) < 2:
        raise InputError(f"{path}: holds a single slice. Put all the slices of the stack in one folder.")
    fewest, most = min(grid, key=len), max(grid, key=len)
    if len(fewest) != len(most):
        raise InputError(
            f"{path}: the slice of {most[0].path.name} has {len(most)} phases, but that of {fewest[0].path.name} has "
            f"{len(fewest)}. Give every slice the same phases."
        )
    is_by_trigger = len({plane.repetition for plane in most}) == 1 and (len(most) > 1 or most[0].is_cine)
    for phase in zip(*grid, strict=True) if is_by_trigger else ():
        times = [plane.time for plane in phase]
        # The heart rate, and with it the time of a phase, differs between breath-holds.
        if np.ptp(times) > max(60, 0.35 * max(times)):
            raise InputError(
                f"{path}: mixes cardiac phases: slices of one stack were taken {min(times):.0f} to {max(times):.0f} ms "
                "after the trigger. Give every slice the same phases."
            )
    return grid

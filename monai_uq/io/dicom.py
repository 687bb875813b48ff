"""Stacking a DICOM series by the positions and cardiac phases of its slices."""

from functools import partial
from pathlib import Path

import numpy as np
from monai.data.utils import orientation_ras_lps
from nibabel.affines import from_matvec

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.dicom_files import Slice, read_tags, reading_dicom, series_at
from monai_uq.io.formats import ImageHeader

_SAME_PLACE_MM = 0.02


def open_dicom(path: Path) -> ImageHeader:
    slices = series_at(path)
    first = slices[0]
    for plane in slices:
        if plane.fault:
            raise InputError(plane.fault)
        if plane.shape != first.shape or not np.allclose(plane.steps, first.steps, atol=1e-3):
            raise InputError(
                f"{first.path} and {plane.path}: are of one series, but differ in size or orientation. "
                "Keep only parallel slices of one size in the folder."
            )
    steps = np.reshape(first.steps, (2, 3))
    grid = _by_place_and_time(path, slices, np.cross(*steps) / np.linalg.norm(np.cross(*steps)))
    # The step comes from the positions, not from the normal, so that a tilted gantry gives a sheared affine.
    positions = np.array([[plane.position for plane in place] for place in grid])
    origin, step = positions[0, 0], (positions[-1, 0] - positions[0, 0]) / (len(grid) - 1)
    to_lps = from_matvec(np.column_stack([*steps, step]), origin)
    voxels = (positions - origin) @ np.linalg.inv(to_lps[:3, :3]).T
    if np.abs(voxels[..., 2].T - np.arange(len(grid))).max() > 0.1 or np.abs(voxels[..., :2]).max() > 0.5:
        gaps = np.linalg.norm(np.diff(positions[:, 0], axis=0), axis=1)
        below, above = (grid[gaps.argmax() + side][0].path.name for side in (0, 1))
        raise InputError(
            f"{path}: its slices are not evenly stacked: they lie {gaps.min():.4g} to {gaps.max():.4g} mm apart, most "
            f"between {below} and {above}. Restore any that are missing, or resample the series to an even grid."
        )
    affine = np.asarray(orientation_ras_lps(to_lps))
    voxel_grid = Grid((*first.shape, len(grid)), affine, affine)
    return ImageHeader(voxel_grid, len(grid[0]), partial(_read_grid, grid), in_time=True)


def _by_place_and_time(path: Path, slices: list[Slice], normal: np.ndarray) -> list[list[Slice]]:
    """For each place along the normal, its slices in the order of their phases."""
    slices = sorted(slices, key=lambda plane: normal @ plane.position)
    numbers = np.cumsum([0, *(np.diff([normal @ plane.position for plane in slices]) > _SAME_PLACE_MM)])
    grid: list[list[Slice]] = [[] for _ in range(numbers[-1] + 1)]
    for number, plane in sorted(zip(numbers, slices, strict=True), key=lambda pair: pair[1].time):
        twin = next((other for other in grid[number] if other.time == plane.time), None)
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
    for phase in zip(*grid, strict=True) if len(most) > 1 or most[0].is_cine else ():
        times = [plane.time for plane in phase]
        # The heart rate, and with it the time of a phase, differs between breath-holds.
        if np.ptp(times) > max(60, 0.35 * max(times)):
            raise InputError(
                f"{path}: mixes cardiac phases: slices of one stack were taken {min(times):.0f} to {max(times):.0f} ms "
                "after the trigger. Give every slice the same phases."
            )
    return grid


def _read_grid(grid: list[list[Slice]], phase: int | None) -> np.ndarray:
    phases = range(len(grid[0])) if phase is None else [phase]
    return np.array([[_read_pixels(place[index].path) for place in grid] for index in phases]).T


def _read_pixels(path: Path) -> np.ndarray:
    with reading_dicom(path):
        tags = read_tags(path)
        if "JPEG" in tags.file_meta.TransferSyntaxUID.name:
            import itk  # It has the codecs for which pydicom would need plug-ins.

            pixels = itk.array_from_image(itk.imread(str(path), itk.F, imageio=itk.GDCMImageIO.New()))
            return pixels.reshape(tags.Rows, tags.Columns)
        slope, intercept = float(tags.get("RescaleSlope") or 1), float(tags.get("RescaleIntercept") or 0)
        return (tags.pixel_array * slope + intercept).astype(np.float32)

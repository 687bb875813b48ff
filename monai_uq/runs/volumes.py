"""Reading scans, maps and labels as they are stored. Only what is neither NIfTI nor a picture waits for torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.formats import ImageHeader, is_nifti, naming_damage
from monai_uq.io.label_tables import value_names
from monai_uq.io.nifti import open_nifti, read_nifti_header
from monai_uq.io.pictures import is_picture, open_picture, read_colours
from monai_uq.io.structure_names import match_values
from monai_uq.runs.masks import Mask, masks_of


@dataclass(frozen=True)
class Volume:
    """A file's ``values`` (X, Y, Z, C) on its grid. Those of a picture in colour are red, green and blue bytes."""

    values: np.ndarray
    grid: Grid
    is_in_colour: bool = False


def open_volume(path: Path) -> ImageHeader:
    if is_nifti(path):
        with naming_damage(path):
            return open_nifti(path)
    from monai_uq.io.images import open_image

    return open_image(path)


def read_volume(path: Path, phase: int | None = None) -> Volume:
    with naming_damage(path):
        if is_picture(path) and path.is_file():
            return _read_picture(path)
        header = open_volume(path)
        values = header.read(phase)
    return Volume(values.astype(np.float32) if values.dtype == np.float64 else values, header.grid)


def is_of_logits(path: Path) -> bool:
    """Whether a map's header says that it holds the variance of logits, and not that of probabilities."""
    with naming_damage(path):
        return b"logit_variance" in read_nifti_header(path)["descrip"].item().split()


def is_same_grid(first: Grid, second: Grid) -> bool:
    """Whether two grids agree to within a twentieth of a voxel."""
    corners = np.array(list(np.ndindex(2, 2, 2))) * first.shape
    offsets = apply_affine(np.linalg.solve(first.affine, second.affine), corners) - corners
    return first.shape == second.shape and bool(np.abs(offsets).max() < 0.05)


def read_masks(
    path: Path, grid: Grid, names: Mapping[int, str], scan: Path | None = None, strict: bool = False
) -> list[Mask]:
    """Return the masks on ``grid`` of a label in any form that an evaluation takes.

    Args:
        names: of the structures, by label value and in the order of a label's channels.
        scan: the series that a DICOM label refers to.
        strict: refuse a segment of 3D Slicer's that is none of the structures.
    """
    if is_nifti(path) and is_same_grid(open_volume(path).grid, grid):
        return _by_name(masks_of(read_volume(path).values, list(names)), names, path)
    from monai_uq.io.labels import mask_files, read_label, read_label_on
    from monai_uq.io.placing import blank_on
    from monai_uq.io.segments import read_segments, segment_names

    image = blank_on(grid, scan or path)
    if segment_names(path):
        segments = read_segments(path, names, image, strict)
        return [Mask.of_voxels(value, voxels, grid.shape) for value, voxels in segments.items() if len(voxels)]
    if path.is_dir():
        return [mask for file in mask_files(path) for mask in read_masks(file, grid, {}, scan)]
    label = read_label(path) if is_picture(path) else read_label_on([image], path, allow_masks=True)
    if label.shape[1:] != grid.shape:
        raise InputError(f"{path}: has another size than the case's maps. Predict the case again.")
    return _by_name(masks_of(np.moveaxis(label.numpy(), 0, 3), list(names)), names, path)


def _by_name(masks: list[Mask], names: Mapping[int, str], path: Path) -> list[Mask]:
    """Return the masks with the values that ``names`` gives them, where the file's header or table names its own."""
    value_of = {old: new for new, olds in match_values(names, value_names(path)).items() for old in olds}
    return [Mask(value_of.get(mask.value, mask.value), mask.box, mask.inside) for mask in masks]


def _read_picture(path: Path) -> Volume:
    pixels = read_colours(path)[0][:, :, None, :3]
    is_in_colour = bool((pixels != pixels[..., :1]).any())
    if not is_in_colour or pixels.shape[3] < 3:
        grey = pixels[..., :1]
        is_plain = grey.dtype in (np.uint8, np.uint16)
        return Volume(grey if is_plain else grey.astype(np.float32), open_picture(path).grid)
    if pixels.dtype != np.uint8:
        # Deeper colours are stretched to the bytes of a screen.
        pixels = np.interp(pixels, (pixels.min(), pixels.max()), (0, 255)).round().astype(np.uint8)
    return Volume(pixels, open_picture(path).grid, is_in_colour)

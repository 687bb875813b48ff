"""NRRD and MetaImage files. ITK reads their voxels, but ignores units and fills in what a header leaves out."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import nrrd
import numpy as np
from nibabel.affines import from_matvec

from monai_uq.base.grid import Grid
from monai_uq.io.formats import LPS_TO_RAS, NRRD_ENDINGS, ImageHeader, in_millimetres, millimetres_in, select_volume

if TYPE_CHECKING:
    import itk

# The signs that turn each of NRRD's anatomical spaces into RAS.
_SPACES = {
    ("right-anterior-superior", "ras", "rast"): (1, 1, 1),
    ("left-anterior-superior", "las", "last"): (-1, 1, 1),
    ("left-posterior-superior", "lps", "lpst"): (-1, -1, 1),
}
_HEADER_BYTES = 1 << 20


@dataclass(frozen=True)
class _Stated:
    """What the text of a header says. ``affine`` is to RAS, in its own units, where ITK's may be wrong."""

    has_spacing: bool
    is_oriented: bool
    units: list[str]
    affine: np.ndarray | None = None


def open_itk(path: Path) -> ImageHeader:
    import itk

    is_nrrd = path.name.lower().endswith(NRRD_ENDINGS)
    # Left to choose by the file's ending, ITK knows only lower case.
    io = (itk.NrrdImageIO if is_nrrd else itk.MetaImageIO).New()
    io.SetFileName(str(path))
    io.ReadImageInformation()
    num_axes = io.GetNumberOfDimensions()
    sizes = (*map(io.GetDimensions, range(num_axes)), 1, 1)
    stated = _stated_in_nrrd(path) if is_nrrd else _stated_in_metaimage(path)
    affine = _itk_affine(io) if stated.affine is None else stated.affine
    units_mm = [millimetres_in(unit) for unit in stated.units[: min(num_axes, 3)]]
    measured_axes, unmeasured = 3, ""
    if not stated.has_spacing:
        measured_axes, unmeasured = 0, "gives no voxel size. Save it with its voxel size and orientation."
    elif None in units_mm:
        unit = stated.units[units_mm.index(None)]
        measured_axes, unmeasured = 0, f"gives its voxel size in {unit!r}, which is no known length. Save it in mm."
    else:
        affine = in_millimetres(affine, np.array([*units_mm, 1, 1, 1][:3]))
        if num_axes < 3:
            measured_axes, unmeasured = 2, "is a 2D image, without a slice thickness. Give a volume."
    grid = Grid(sizes[:3], affine, affine, measured_axes, stated.is_oriented)
    volumes = math.prod(sizes[3:]) * io.GetNumberOfComponents()
    return ImageHeader(grid, volumes, partial(_read_voxels, path, io, sizes[:3]), unmeasured=unmeasured)


def read_nrrd_header(path: Path | str) -> Mapping[str, object]:
    """Return the standard fields of a NRRD file's header."""
    return nrrd.read_header(_header_lines(path))


def read_nrrd_texts(path: Path) -> dict[str, str]:
    """Return the ``key:=value`` pairs that a program has added to a NRRD file's header. Other formats have none."""
    lines = _header_lines(path) if path.name.lower().endswith(NRRD_ENDINGS) else []
    return dict(line.strip().split(":=", 1) for line in lines if ":=" in line)


def _header_lines(path: Path | str) -> list[str]:
    # Slicer writes its segments' names in UTF-8, of which pynrrd drops all that is not ASCII.
    with Path(path).open("rb") as file:
        return [line.decode("utf-8", "replace") for line in itertools.takewhile(bytes.strip, file)]


def _stated_in_nrrd(path: Path) -> _Stated:
    header = nrrd.read_header(_header_lines(path))
    space = header.get("space", "").lower().replace(" ", "-").removesuffix("-time")
    signs = next((signs for names, signs in _SPACES.items() if space in names), None)
    units = list(header.get("space units", []))
    if "space directions" not in header:
        is_spaced = np.isfinite(header.get("spacings", []))
        units = [unit for unit, spaced in zip(header.get("units", []), is_spaced, strict=False) if spaced]
        return _Stated(bool(is_spaced.sum() >= min(header["dimension"], 3)), False, units)
    steps = np.array([step[:3] for step in header["space directions"] if step is not None and np.nansum(step[:3] ** 2)])
    if signs is None or steps.shape != (3, 3):
        return _Stated(True, signs is not None, units)
    # ITK takes every space with a time axis for LPS.
    origin = np.nan_to_num(header.get("space origin", np.zeros(3))[:3])
    return _Stated(True, True, units, np.diag([*signs, 1]) @ from_matvec(steps.T, origin))


def _stated_in_metaimage(path: Path) -> _Stated:
    with path.open("rb") as file:
        text = file.read(_HEADER_BYTES).partition(b"ElementDataFile")[0].decode("utf-8", "replace")
    fields = dict(re.findall(r"^\s*(\w+)\s*[=:]\s*(.*?)\s*$", text, re.MULTILINE))
    has_spacing = "ElementSpacing" in fields or "ElementSize" in fields
    is_oriented = any(name in fields for name in ("TransformMatrix", "Orientation", "Rotation"))
    return _Stated(has_spacing, is_oriented, [fields.get("DistanceUnits", "").strip("?")] * 3)


def _itk_affine(io: "itk.ImageIOBase") -> np.ndarray:
    num_axes, matrix, origin = min(io.GetNumberOfDimensions(), 3), np.eye(3), np.zeros(3)
    for axis in range(num_axes):
        matrix[:num_axes, axis] = np.array(io.GetDirection(axis))[:3] * io.GetSpacing(axis)
        origin[axis] = io.GetOrigin(axis)
    return LPS_TO_RAS @ from_matvec(matrix, origin)


def _read_voxels(path: Path, io: "itk.ImageIOBase", shape: tuple[int, ...], volume: int | None) -> np.ndarray:
    import itk

    kind = itk.VectorImage if io.GetNumberOfComponents() > 1 else itk.Image
    reader = itk.ImageFileReader[kind[itk.F, max(2, io.GetNumberOfDimensions())]].New(FileName=str(path), ImageIO=io)
    reader.Update()
    array = itk.array_from_image(reader.GetOutput()).T
    array = np.moveaxis(array, 0, -1) if kind is itk.VectorImage else array
    return select_volume(array.reshape(*shape, -1, order="F"), volume)

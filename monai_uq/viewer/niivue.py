"""NiiVue's script, and what it draws: NIfTI files of one slice, turned for the screen and centred on the origin.

A whole CT in NiiVue takes many seconds to open, and again for each window, on a computer without a graphics card.
"""

import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec
from scipy.ndimage import maximum_filter

from monai_uq.base.errors import InputError
from monai_uq.report.encoding import variance_shares
from monai_uq.report.planes import Plane
from monai_uq.viewer.case import OpenCase

# The largest side of a 3D texture that all graphics cards take.
_MAX_PIXELS = 2048
_RGB = np.dtype([("R", "u1"), ("G", "u1"), ("B", "u1")])
_PLANE_NAMES = {"RLAP": "Axial", "RLSI": "Coronal", "APSI": "Sagittal"}
_FIX = 'Run: pip install "ipyniivue>=2.4.4,<2.5"'


@cache
def niivue_module() -> bytes:
    """Return JavaScript that exports the class ``Niivue``. Its makers' Python package exports only a widget."""
    try:
        source = Path(str(distribution("ipyniivue").locate_file("ipyniivue/static/widget.js"))).read_bytes()
    except (PackageNotFoundError, OSError) as error:
        raise InputError(f"The viewer needs NiiVue, which is not installed. {_FIX}") from error
    found = re.search(rb"Creating new Niivue instance.{0,200}?=new ([\w$]+)\(", source)
    if found is None:
        raise InputError(f"This version of ipyniivue packs NiiVue in a way that is not known. {_FIX}")
    return source + b"\nexport { " + found[1] + b" as Niivue };\n"


def describe_plane(case: OpenCase, axis: int) -> dict[str, object]:
    """Return how the page lays out the slices across an axis. Pairs are for its columns, then its rows."""
    plane = case.plane(axis, 0)
    return {
        "axis": axis,
        "name": _PLANE_NAMES[plane.letters] if case.is_oriented else "",
        "letters": plane.letters if case.is_oriented else "",
        "axes": plane.axes[::-1],
        "steps": plane.steps[::-1],
        "pixel": _pixel_size(plane).tolist(),
    }


def scan_slice(case: OpenCase, plane: Plane, channel: int) -> bytes:
    """Return a slice of one of the scan's channels, or a black one if there is no scan."""
    shape = tuple(map(len, plane.voxels))
    return _as_nifti(case.channels[channel].picture(plane) if case.channels else np.zeros(shape, np.float32), plane)


def map_slice(case: OpenCase, plane: Plane, names: Sequence[str]) -> bytes:
    """Return a slice of the sum of the named maps, as places on the colour bar from 0 to 255."""
    total = np.zeros(tuple(map(len, plane.voxels)), np.float32)
    for name in case.maps.keys() & set(names):
        total += plane.picture(case.maps[name])
    # Leaving out pixels must not hide a thin line of doubt.
    total = maximum_filter(total, _shrinking(total))
    shares = total.clip(0, 1) if case.scale == "disagreement" else variance_shares(total, case.scale)
    return _as_nifti((255 * shares).round().astype(np.uint8), plane)


def _pixel_size(plane: Plane) -> np.ndarray:
    """Return a pixel's sides in units of the grid's finest, so that microscopy and CT are alike to NiiVue."""
    return plane.pixel_mm / nib.affines.voxel_sizes(plane.affine).min()


def _shrinking(picture: np.ndarray) -> int:
    return -(-max(picture.shape) // _MAX_PIXELS)


def _as_nifti(picture: np.ndarray, plane: Plane) -> bytes:
    size = np.array(picture.shape[1::-1])
    counts = -(-size // _shrinking(picture))
    columns, rows = (
        ((np.arange(count) + 0.5) * side / count).astype(int) for side, count in zip(size, counts, strict=True)
    )
    values = np.ascontiguousarray(picture[np.ix_(rows[::-1], columns)])
    values = values.view(_RGB)[..., 0] if values.ndim == 3 else values
    steps = _pixel_size(plane) * size / counts
    affine = from_matvec(np.diag([*steps, 1]), [*(steps * (1 - counts) / 2), 0])
    return nib.Nifti1Image(values.T[..., None], affine).to_bytes()

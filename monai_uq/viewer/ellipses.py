"""The 95% regions of a surface's vertices, read from its contours or its mesh."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.report.encoding import ellipses_path
from monai_uq.report.planes import Plane

# In one slice. More would hide the scan.
_MAX_SHOWN = 40


@dataclass(frozen=True)
class Ellipses:
    """Regions in voxel indices: the unit ellipsoids of ``spreads`` (N, 3, 3) around ``centres`` (N, 3).

    Attributes:
        doubts: (N,), the squared size of each in mm².
        is_calibrated: if not, they are only the model's own spread.
    """

    centres: np.ndarray
    spreads: np.ndarray
    doubts: np.ndarray
    is_calibrated: bool

    @classmethod
    def read(cls, path: Path, grid: Grid) -> Self:
        """Return the regions in ``CASE_contours.json`` or ``CASE_mesh.vtk``."""
        try:
            text = path.read_text(encoding="utf-8")
            points, spreads, is_calibrated = _of_contours(text) if path.suffix == ".json" else _of_mesh(text)
        except (ValueError, LookupError) as error:
            raise InputError(f"{path}: is damaged ({error!r}). Predict the case again.") from error
        to_voxels = np.linalg.inv(grid.viewer_affine)
        turn = to_voxels[:3, :3]
        return cls(
            apply_affine(to_voxels, points), turn @ spreads @ turn.T, np.einsum("nii->n", spreads), is_calibrated
        )

    def outline(self, plane: Plane) -> str:
        """Return an SVG path in the plane's pixels, of the regions whose vertices lie in its slice."""
        here = np.flatnonzero(self.centres[:, plane.axis].round() == plane.index)
        here = here[:: 1 + len(here) // _MAX_SHOWN]
        turn = plane.in_pixels(np.eye(3)) - plane.in_pixels(np.zeros(3))
        return ellipses_path(plane.in_pixels(self.centres[here]), turn.T @ self.spreads[here] @ turn, 1)


def _of_contours(text: str) -> tuple[np.ndarray, np.ndarray, bool]:
    stored = json.loads(text)
    points = np.reshape([point for contour in stored["contours"] for point in contour["mean"]], (-1, 3))
    covariances = np.reshape([matrix for contour in stored["contours"] for matrix in contour["covariance"]], (-1, 3, 3))
    return points, stored["radii"]["0.95"] ** 2 * covariances, bool(stored.get("calibrated"))


def _of_mesh(text: str) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return a mesh's vertices and spreads. A band is a region without width, along its vertex's normal."""

    def section(name: str) -> np.ndarray:
        return np.array(re.findall(rf"(?m)^{name} .*\n([-+.\de\s]+)$", text)[0].split(), dtype=float)

    points, faces = section("POINTS").reshape(-1, 3), section("POLYGONS").astype(int).reshape(-1, 4)[:, 1:]
    first, second, third = points[faces.T]
    normals = np.zeros_like(points)
    np.add.at(normals, faces, np.cross(second - first, third - first)[:, None])
    steps = normals * (section("band_95_mm") / np.linalg.norm(normals, axis=1).clip(min=1e-12))[:, None]
    return points, steps[:, :, None] * steps[:, None, :], "calibrated" in text.split("\n", 2)[1].split()

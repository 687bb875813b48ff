"""Writing predicted contours and meshes, in RAS mm as viewers place the image."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from monai_uq.io.markups import write_markups
from monai_uq.io.tables import write_json
from monai_uq.io.writer import new_file
from monai_uq.shapes.geometry import vertex_normals
from monai_uq.shapes.placed import PlacedSurface
from monai_uq.shapes.sizes import structure_sizes

FORMAT_VERSION = 1
_LEVELS = (0.3, 0.5, 0.9, 0.95, 0.99)


def surface_paths(folder: Path, case: str, dims: int, num_samples: int) -> list[Path]:
    """Return the files of contours (``dims`` is 2), or those of a mesh and its samples."""
    if dims == 2:
        return [folder / f"{case}_contours.json", folder / f"{case}_contours.mrk.json"]
    return [folder / f"{case}_mesh.vtk", *(folder / f"{case}_sample_{n}.vtk" for n in range(1, num_samples + 1))]


def write_contours(surface: PlacedSurface, folder: Path, case: str) -> None:
    """Write ``CASE_contours.json`` and ``CASE_contours.mrk.json``."""
    result, calibration, axes = surface.result, surface.calibration, surface.viewer_axes
    means = surface.to_viewer(result.aleatoric.mean)
    total, epistemic = (axes @ part.vertex_covariance().numpy() @ axes.T for part in (result.total, result.epistemic))
    contours, curves = [], {}
    sizes = structure_sizes(surface)
    for index in np.flatnonzero(surface.present):
        for structure, part in surface.parts.items():
            area, std = (float(values[index]) for values in sizes[structure])
            low, high = calibration.interval(f"area_{structure}", area, std)
            curves[f"{structure} {int(surface.slices[index])}"] = means[index, part]
            contours.append(
                {
                    "slice": int(surface.slices[index]),
                    "structure": structure,
                    "presence": float(surface.presence[index]),
                    "area_mm2": area,
                    "area_mm2_low": low,
                    "area_mm2_high": high,
                    "area_mm2_spread": std,
                    "mean": means[index, part].tolist(),
                    "covariance": total[index, part].tolist(),
                    "epistemic_covariance": epistemic[index, part].tolist(),
                }
            )
    header = {
        "format_version": FORMAT_VERSION,
        "space": "RAS",
        "calibrated": calibration.is_fitted,
        "interval_level": calibration.interval_level,
        "radii": {str(level): calibration.radius(level, 2) for level in _LEVELS},
    }
    json_path, markups_path = surface_paths(folder, case, 2, 0)
    write_json({**header, "contours": contours}, json_path, indent=None)
    write_markups(curves, markups_path)


def write_meshes(surface: PlacedSurface, folder: Path, case: str, num_samples: int, seed: int | None) -> None:
    """Write ``CASE_mesh.vtk``, with each vertex's uncertainty along its normal, and ``CASE_sample_N.vtk``."""
    result, total = surface.result, surface.result.total
    normals = vertex_normals(total.mean, surface.cells)
    parts = {"std_mm": total, "aleatoric_std_mm": result.aleatoric, "epistemic_std_mm": result.epistemic}
    arrays = {name: part.std_along(normals)[0].numpy() for name, part in parts.items()}
    arrays["band_95_mm"] = surface.calibration.radius(0.95, 1) * arrays["std_mm"]
    faces = surface.cells.numpy()[:, :: 1 if np.linalg.det(surface.viewer_axes) > 0 else -1]
    state = "calibrated" if surface.calibration.is_fitted else "uncalibrated"
    mesh_path, *sample_paths = surface_paths(folder, case, 3, num_samples)
    _write_vtk(surface.to_viewer(total.mean)[0], faces, arrays, state, mesh_path)
    for path, sample in zip(sample_paths, total.sample(num_samples, seed), strict=True):
        _write_vtk(surface.to_viewer(sample)[0], faces, {}, state, path)


def _write_vtk(points: np.ndarray, faces: np.ndarray, arrays: Mapping[str, np.ndarray], state: str, path: Path) -> None:
    with new_file(path) as partial, partial.open("w", encoding="ascii", newline="\n") as file:
        # Without SPACE=RAS in the title, Slicer takes the points as LPS and mirrors the mesh.
        file.write(
            f"# vtk DataFile Version 3.0\nmonai_uq {FORMAT_VERSION} {state} SPACE=RAS\nASCII\nDATASET POLYDATA\n"
        )
        np.savetxt(file, points, "%.4f", header=f"POINTS {len(points)} float", comments="")
        np.savetxt(file, faces, "3 %d %d %d", header=f"POLYGONS {len(faces)} {4 * len(faces)}", comments="")
        if arrays:
            # VTK reads only the first of several SCALARS by default, but every array of a FIELD.
            file.write(f"POINT_DATA {len(points)}\nFIELD uncertainty {len(arrays)}\n")
        for name, values in arrays.items():
            np.savetxt(file, values, "%.5g", header=f"{name} 1 {len(values)} float", comments="")

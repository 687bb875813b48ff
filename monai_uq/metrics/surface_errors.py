"""How far a predicted surface lies from the truth, and whether its spread said so."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from monai.metrics import compute_average_surface_distance
from nibabel.affines import voxel_sizes

from monai_uq.metrics.overlap import dice
from monai_uq.metrics.raters import mean_over_raters, pool_raters
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.geometry import enclosed_size, ring_cells, vertex_normals
from monai_uq.shapes.meshes import distance_along
from monai_uq.shapes.placed import PlacedSurface
from monai_uq.shapes.sizes import structure_sizes

LEVELS = (0.3, 0.5, 0.95)


@dataclass(frozen=True)
class TrueSurface:
    """The nested masks (S, X, Y, Z) of a label on the input's grid, and any contours' vertices (Z, V, 3) in mm."""

    masks: np.ndarray
    vertices: np.ndarray | None


@dataclass(frozen=True)
class SliceScores:
    """A row of ``slices.csv``: one contour against the true one. The rater is numbered from 1, if there are several."""

    slice: int
    structure: str
    filled_dice: float
    rmse_mm: float
    rater: int | None = None


@dataclass(frozen=True)
class SurfaceErrors:
    """One case's errors.

    A contour's vertex errs by its offset from the true vertex, in slices that have both. A mesh's
    vertex errs by the distance along its normal to the true mask's surface.

    Attributes:
        dims: of one vertex's error: 2 or 1.
        squared_errors: (N,) in mm².
        squared_radii: (N,) Mahalanobis.
        log_determinants: (N,) of the covariances in mm².
        areas: for each named area, rows of prediction, standard deviation and truth.
        scores: of the whole case.
        slices: scores of each structure in each slice that has a true contour.
    """

    dims: int
    squared_errors: np.ndarray
    squared_radii: np.ndarray
    log_determinants: np.ndarray
    areas: dict[str, np.ndarray]
    scores: Mapping[str, float]
    slices: list[SliceScores]

    @classmethod
    def of_raters(cls, raters: Sequence["SurfaceErrors"]) -> "SurfaceErrors":
        """Pool several raters' vertices, areas and slices, and average their scores."""
        if len(raters) == 1:
            return raters[0]
        return cls(
            raters[0].dims,
            np.concatenate([own.squared_errors for own in raters]),
            np.concatenate([own.squared_radii for own in raters]),
            np.concatenate([own.log_determinants for own in raters]),
            {name: np.concatenate(rows) for name, rows in pool_raters([own.areas for own in raters]).items()},
            mean_over_raters([own.scores for own in raters]),
            [replace(row, rater=number) for number, own in enumerate(raters, start=1) for row in own.slices],
        )


def measure_surface(surface: PlacedSurface, truth: TrueSurface) -> SurfaceErrors:
    """Return the errors of a mesh's vertices, or of the contours' vertices and areas."""
    predicted = surface.fill()
    if truth.vertices is None:
        return _measure_mesh(surface, predicted[0], truth.masks[0])
    predicted, true = (np.moveaxis(masks, 1 + surface.slice_axis, -1) for masks in (predicted, truth.masks))
    return _measure_contours(surface, predicted, true, truth.vertices)


def summarize_spread(errors: SurfaceErrors, calibration: SurfaceCalibration) -> dict[str, float]:
    """Return the regions' coverage, size and likelihood over the vertices, beside those of one constant variance."""
    dims, squared_errors, summary = errors.dims, errors.squared_errors, {}
    unit_ball, size_name = (math.pi, "area_mm2") if dims == 2 else (2, "width_mm")
    constant = np.full_like(squared_errors, calibration.constant_variance)
    models = {
        "": (errors.squared_radii, errors.log_determinants, calibration),
        "constant_": (squared_errors / constant, dims * np.log(constant), SurfaceCalibration()),
    }
    for prefix, (radii, determinants, radii_of) in models.items():
        if len(radii) and np.isfinite(radii).all():
            summary[f"{prefix}nll"] = float(np.mean(radii + determinants + dims * math.log(2 * math.pi)) / 2)
            for level in LEVELS:
                radius, percent = radii_of.radius(level, dims), round(100 * level)
                summary[f"{prefix}coverage_{percent}"] = float(np.mean(radii <= radius**2))
                sizes = unit_ball * radius**dims * np.exp(determinants / 2)
                summary[f"{prefix}{size_name}_{percent}"] = float(sizes.mean())
    return summary


def region_bins(errors: SurfaceErrors, calibration: SurfaceCalibration) -> list[list[float]]:
    """Return (3, levels): the true vertices that each level's regions should hold, those that they hold, and all."""
    levels, count = np.arange(0.05, 1, 0.1), len(errors.squared_radii)
    inside = [np.sum(errors.squared_radii <= calibration.radius(level, errors.dims) ** 2) for level in levels]
    return np.array([count * levels, inside, np.full_like(levels, count)]).tolist()


def summarize_areas(name: str, rows: np.ndarray, calibration: SurfaceCalibration) -> dict[str, float]:
    """Return the error, coverage and width of a named area, from rows of prediction, standard deviation and truth."""
    low, high = np.array([calibration.interval(name, size, std) for size, std, _ in rows]).T
    is_held = np.where(np.isnan(low), math.nan, (low <= rows[:, 2]) & (rows[:, 2] <= high))
    return {
        f"{name}_mean_error": float(np.abs(rows[:, 0] - rows[:, 2]).mean()),
        f"{name}_interval_coverage": float(is_held.mean()),
        f"{name}_interval_width": float(np.mean(high - low)),
    }


def _measure_mesh(surface: PlacedSurface, y_pred: np.ndarray, y: np.ndarray) -> SurfaceErrors:
    total = surface.result.total
    normals, points = vertex_normals(total.mean, surface.cells), surface.to_voxels(total.mean)[0]
    distances = distance_along(y, points, surface.to_voxels(total.mean + normals)[0] - points)
    variances = total.std_along(normals)[0].numpy() ** 2
    first, second = (torch.from_numpy(mask)[None, None] for mask in (y_pred, y))
    spacing = voxel_sizes(surface.affine).tolist()
    between = compute_average_surface_distance(first, second, include_background=True, symmetric=True, spacing=spacing)
    scores = {"surface_distance_mm": between.item(), "normal_distance_mm": float(distances.mean())}
    return SurfaceErrors(1, distances**2, distances**2 / variances, np.log(variances), {}, scores, [])


def _measure_contours(surface: PlacedSurface, y_pred: np.ndarray, y: np.ndarray, world: np.ndarray) -> SurfaceErrors:
    vertices = torch.from_numpy(surface.from_world(world[surface.slices]))
    closed = vertices.isfinite().all(dim=2).all(dim=1).numpy()
    both, total = closed & surface.present, surface.result.total
    squared_errors = (total.mean - vertices).square().sum(dim=2).numpy()
    sizes, slices = {}, list[SliceScores]()
    for layer, (name, (areas, stds)) in enumerate(structure_sizes(surface).items()):
        part = surface.parts[name]
        true_areas = enclosed_size(vertices[:, part], ring_cells(part.stop - part.start))
        sizes[f"area_{name}"] = np.stack([areas, stds, true_areas.numpy()], axis=1)[both]
        for index in np.flatnonzero(closed):
            z = int(surface.slices[index])
            rmse = math.sqrt(squared_errors[index, part].mean()) if both[index] else math.nan
            overlap = dice(y_pred[layer, ..., z], y[layer, ..., z])
            slices.append(SliceScores(z, name, overlap, rmse))
    empty = ~y[..., surface.slices].any(axis=(0, 1, 2))
    scores = {"missed_slices": int((closed & ~both).sum()), "extra_slices": int((empty & surface.present).sum())}
    radii = total[both].squared_radii(vertices[both]).flatten().numpy()
    determinants = total[both].vertex_covariance().logdet().flatten().numpy()
    return SurfaceErrors(2, squared_errors[both].flatten(), radii, determinants, sizes, scores, slices)

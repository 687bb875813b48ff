"""How far a predicted surface lies from the truth, and whether its spread said so."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from monai.metrics import compute_average_surface_distance
from nibabel.affines import voxel_sizes

from monai_uq.metrics.overlap import dice
from monai_uq.metrics.raters import mean_over_raters, pool_raters
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.geometry import enclosed_size, ring_cells, vertex_normals
from monai_uq.shapes.meshes import distance_along
from monai_uq.shapes.placed import PlacedSurface, shells
from monai_uq.shapes.sizes import label_volumes, structure_sizes

LEVELS = (0.3, 0.5, 0.95)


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
        sizes: for each named area or volume, rows of prediction, standard deviation and truth.
        scores: of the whole case.
        slices: scores of each structure in each slice that has a true contour.
    """

    dims: int
    squared_errors: np.ndarray
    squared_radii: np.ndarray
    log_determinants: np.ndarray
    sizes: dict[str, np.ndarray]
    scores: dict[str, float]
    slices: list[dict[str, Any]]

    @classmethod
    def of_raters(cls, raters: Sequence["SurfaceErrors"]) -> "SurfaceErrors":
        """All their vertices, sizes and slices, and their mean scores."""
        if len(raters) == 1:
            return raters[0]
        return cls(
            raters[0].dims,
            np.concatenate([own.squared_errors for own in raters]),
            np.concatenate([own.squared_radii for own in raters]),
            np.concatenate([own.log_determinants for own in raters]),
            {name: np.concatenate(rows) for name, rows in pool_raters([own.sizes for own in raters]).items()},
            mean_over_raters([own.scores for own in raters]),
            [row | {"rater": number} for number, own in enumerate(raters, start=1) for row in own.slices],
        )

    def to_plain(self) -> dict[str, Any]:
        return json.loads(json.dumps(vars(self), default=lambda array: array.tolist()))

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "SurfaceErrors":
        arrays = (np.array(plain[name]) for name in ("squared_errors", "squared_radii", "log_determinants"))
        errors, radii, determinants = arrays
        sizes = {name: np.reshape(rows, (-1, 3)) for name, rows in plain["sizes"].items()}
        return cls(plain["dims"], errors, radii, determinants, sizes, plain["scores"], plain["slices"])


def measure_surface(surface: PlacedSurface, truth: Mapping[str, Any]) -> SurfaceErrors:
    """Compare with the "masks" on the input's grid and, for contours, the "vertices" of ``TraceContoursd``."""
    predicted, true = surface.fill(), np.asarray(truth["masks"].cpu()) > 0.5
    if surface.dims == 2:
        predicted, true = (np.moveaxis(masks, 1 + surface.slice_axis, -1) for masks in (predicted, true))
    # A field of a few slices is not judged on the others.
    seen = surface.slices if surface.dims == 2 else slice(None)
    scores, sizes, voxel_ml = {}, {}, abs(np.linalg.det(surface.affine)) / 1000
    pairs = zip(shells(predicted[..., seen]), shells(true[..., seen]), strict=True)
    for (value, volume), (y_pred, y) in zip(label_volumes(surface).items(), pairs, strict=True):
        scores[f"dice_{value}"] = dice(y_pred, y)
        sizes[f"volume_{value}"] = np.array([[*volume, y.sum() * voxel_ml]])
    if surface.dims == 3:
        return _measure_mesh(surface, predicted[0], true[0], sizes, scores)
    return _measure_contours(surface, predicted, true, np.asarray(truth["vertices"].cpu()), sizes, scores)


def summarize_spread(cases: Sequence[SurfaceErrors], calibration: SurfaceCalibration) -> dict[str, float]:
    """Coverage, size and likelihood over all vertices, beside those of one constant variance."""
    squared_errors, squared_radii, log_determinants = (
        np.concatenate([getattr(case, name) for case in cases])
        for name in ("squared_errors", "squared_radii", "log_determinants")
    )
    dims, summary = cases[0].dims, {}
    unit_ball, size_name = (math.pi, "area_mm2") if dims == 2 else (2, "width_mm")
    constant = np.full_like(squared_errors, calibration.constant_variance)
    models = {
        "": (squared_radii, log_determinants, calibration),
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


def summarize_sizes(sizes: Mapping[str, np.ndarray], calibration: SurfaceCalibration) -> dict[str, float]:
    """Error, coverage and width, from rows of prediction, standard deviation and truth for each named size."""
    summary = {}
    for name, rows in sizes.items():
        if len(rows):
            low, high = np.array([calibration.interval(name, size, std) for size, std, _ in rows]).T
            summary[f"{name}_mean_error"] = float(np.abs(rows[:, 0] - rows[:, 2]).mean())
            is_held = np.where(np.isnan(low), math.nan, (low <= rows[:, 2]) & (rows[:, 2] <= high))
            summary[f"{name}_interval_coverage"] = float(is_held.mean())
            summary[f"{name}_interval_width"] = float(np.mean(high - low))
    return summary


def _measure_mesh(
    surface: PlacedSurface, y_pred: np.ndarray, y: np.ndarray, sizes: dict, scores: dict
) -> SurfaceErrors:
    total = surface.result.total
    normals, points = vertex_normals(total.mean, surface.cells), surface.to_voxels(total.mean)[0]
    distances = distance_along(y, points, surface.to_voxels(total.mean + normals)[0] - points)
    variances = total.std_along(normals)[0].numpy() ** 2
    first, second = (torch.from_numpy(mask)[None, None] for mask in (y_pred, y))
    spacing = voxel_sizes(surface.affine).tolist()
    between = compute_average_surface_distance(first, second, include_background=True, symmetric=True, spacing=spacing)
    scores = scores | {"surface_distance_mm": between.item(), "normal_distance_mm": float(distances.mean())}
    return SurfaceErrors(1, distances**2, distances**2 / variances, np.log(variances), sizes, scores, [])


def _measure_contours(
    surface: PlacedSurface, y_pred: np.ndarray, y: np.ndarray, world: np.ndarray, sizes: dict, scores: dict
) -> SurfaceErrors:
    vertices = torch.from_numpy(surface.from_world(world[surface.slices]))
    closed = vertices.isfinite().all(dim=2).all(dim=1).numpy()
    both, total = closed & surface.present, surface.result.total
    squared_errors, slices = (total.mean - vertices).square().sum(dim=2).numpy(), []
    for layer, (name, (areas, stds)) in enumerate(structure_sizes(surface).items()):
        part = surface.parts[name]
        true_areas = enclosed_size(vertices[:, part], ring_cells(part.stop - part.start))
        sizes[f"area_{name}"] = np.stack([areas, stds, true_areas.numpy()], axis=1)[both]
        for index in np.flatnonzero(closed):
            z = int(surface.slices[index])
            rmse = math.sqrt(squared_errors[index, part].mean()) if both[index] else math.nan
            overlap = dice(y_pred[layer, ..., z], y[layer, ..., z])
            slices.append({"slice": z, "structure": name, "filled_dice": overlap, "rmse_mm": rmse})
    empty = ~y[..., surface.slices].any(axis=(0, 1, 2))
    scores = scores | {"missed_slices": (closed & ~both).sum(), "extra_slices": (empty & surface.present).sum()}
    radii = total[both].squared_radii(vertices[both]).flatten().numpy()
    determinants = total[both].vertex_covariance().logdet().flatten().numpy()
    return SurfaceErrors(2, squared_errors[both].flatten(), radii, determinants, sizes, scores, slices)

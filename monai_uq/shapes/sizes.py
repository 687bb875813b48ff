"""Areas, volumes and confidence of a predicted surface, with its variance carried through to first order."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from monai_uq.shapes.geometry import area_vectors, vertex_normals
from monai_uq.shapes.placed import PlacedSurface


def structure_sizes(surface: PlacedSurface) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Size inside each structure and its standard deviation, each (B,), in mm² for contours and mm³ for a mesh."""
    gradients = dict(zip(surface.structures, _gradients(surface), strict=True))
    return {name: _size(surface, gradient) for name, gradient in gradients.items()}


def label_volumes(surface: PlacedSurface) -> dict[int, tuple[float, float]]:
    """Volume in ml of each label, and its standard deviation.

    The slices of a stack are taken to err together. Doubt over whether a slice counts at all is added.
    """
    volumes = {}
    doubt = surface.presence * (1 - surface.presence) * surface.calibration.variance_scale
    ml = abs(np.linalg.det(np.column_stack([surface.axes, surface.affine[:3, surface.slice_axis]])[:, :3])) / 1000
    for value, gradient in _label_gradients(surface):
        sizes, stds = _size(surface, gradient)
        variance = stds[surface.present].sum() ** 2 + (doubt * sizes**2).sum()
        volumes[value] = float(ml * sizes[surface.present].sum()), float(ml * math.sqrt(variance))
    return volumes


def label_confidences(surface: PlacedSurface) -> dict[int, float]:
    """The Dice to expect between two sampled surfaces, for each label; 0 if nothing was found."""
    if not surface.present.any():
        return dict.fromkeys(surface.label_values, 0.0)
    total = surface.result.total
    # Two draws of a Gaussian lie 2 / sqrt(pi) standard deviations apart on average.
    gaps = 2 / math.sqrt(math.pi) * total.std_along(vertex_normals(total.mean, surface.cells))
    dices = {}
    for value, gradient in _label_gradients(surface):
        sizes = _size(surface, gradient)[0].clip(min=0)
        differing = (gradient.norm(dim=2) * gaps).sum(dim=1).numpy()[surface.present].sum()
        differing += (2 * surface.presence * (1 - surface.presence) * sizes).sum()
        dices[value] = max(0.0, float(1 - differing / max(2 * sizes[surface.present].sum(), 1e-9)))
    return dices


def _gradients(surface: PlacedSurface) -> Iterator[torch.Tensor]:
    """For each structure, how its size changes with every vertex, (B, V, D)."""
    vectors = area_vectors(surface.result.aleatoric.mean, surface.cells)
    for part in surface.parts.values():
        gradient = torch.zeros_like(vectors)
        gradient[:, part] = vectors[:, part]
        yield gradient


def _label_gradients(surface: PlacedSurface) -> Iterator[tuple[int, torch.Tensor]]:
    inner: torch.Tensor | int = 0
    for value, outer in zip(surface.label_values, _gradients(surface), strict=True):
        yield value, outer - inner
        inner = outer


def _size(surface: PlacedSurface, gradient: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    total = surface.result.total
    return (total.mean * gradient).sum(dim=(1, 2)).numpy() / surface.dims, total.std_of_sum(gradient).numpy()

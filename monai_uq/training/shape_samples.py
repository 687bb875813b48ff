"""Images with their true shapes, in pixels: what a surface network is trained on."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from nibabel.affines import apply_affine

from monai_uq.base.errors import InputError
from monai_uq.shapes.contours import resample_contour
from monai_uq.shapes.geometry import ring_cells
from monai_uq.shapes.mesh_fitting import meshes_from_masks
from monai_uq.shapes.meshes import icosphere, mirror_order

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShapeSample:
    """One 2D or 3D image.

    Attributes:
        image: (C, *spatial).
        masks: (S, *spatial), 255 inside each structure.
        centre: (D,) index of the structures' centre, or of where they are in the nearest slice.
        presence: 1 if the structures are there, 0 if not, and NaN if they are there without a closed outline.
        vertices: (V, D) indices, if there are any.
    """

    image: torch.Tensor
    masks: torch.Tensor
    centre: np.ndarray
    presence: float = 1.0
    vertices: np.ndarray | None = None


@dataclass(frozen=True)
class ShapeSamples:
    """Samples whose vertices correspond.

    Attributes:
        cells: the edges or faces that they share.
        renumber: given vertices that were moved, and whether they were mirrored, makes them correspond again.
            None for landmarks, which keep their numbers.
    """

    samples: list[ShapeSample]
    cells: torch.Tensor
    renumber: Callable[[np.ndarray, bool], np.ndarray] | None


def contour_samples(stacks: Sequence[dict[str, Any]], mid_slices: int | None = None) -> ShapeSamples:
    """Every slice of preprocessed stacks, or only this many from the middle of each ventricle.

    The stacks need "image" and "masks" on one grid, and "vertices" and "presence" from ``TraceContoursd``.
    """
    if not len(stacks):
        # A few patients leave none for validation.
        return ShapeSamples([], torch.zeros(0, 2, dtype=torch.long), None)
    samples: list[ShapeSample] = []
    windings = set()
    for index in range(len(stacks)):
        stack = stacks[index]
        windings.add(stack.get("clockwise", 0))
        if windings not in ({0}, {1}):
            raise InputError(
                f"{_truth(stack)}: its curves and those before do not all run the same way round, "
                "so their landmarks would not correspond. Draw all one way, as seen from the heart's base."
            )
        image, masks, presence = stack["image"].as_tensor(), _as_bytes(stack["masks"]), stack["presence"].numpy()
        if not len(closed := np.flatnonzero(presence == 1)):
            raise InputError(f"{_truth(stack)}: no slice has a closed contour. Check --structures, or remove the case.")
        vertices = apply_affine(np.linalg.inv(stack["image"].affine), stack["vertices"].numpy())[..., :2]
        for z in range(len(presence)) if mid_slices is None else middle_slices(presence, mid_slices):
            centre = vertices[closed[np.abs(closed - z).argmin()]].mean(axis=0)
            own = vertices[z] if presence[z] == 1 else None
            samples.append(ShapeSample(image[..., z].clone(), masks[..., z].clone(), centre, presence[z], own))
    kinds = Counter("open" if math.isnan(sample.presence) else sample.presence for sample in samples)
    logger.info(
        "Slices: %d with closed contours. Left out of the shapes: %d open or solid, %d empty.",
        *(kinds[kind] for kind in (1, "open", 0)),
    )
    renumber = None if "landmarks" in stack else partial(_renumber_contours, len(masks))
    return ShapeSamples(samples, ring_cells(vertices.shape[1] // len(masks), len(masks)), renumber)


def mesh_samples(volumes: Sequence[dict[str, Any]], subdivisions: int | None = 3) -> ShapeSamples:
    """Preprocessed volumes, with "image" and one of "masks" on a grid of cubes, and a mesh fitted to each.

    Args:
        subdivisions: see ``meshes_from_masks``. None fits no meshes, which validation does not need.
    """
    images, masks, solids = [], [], []
    for index in range(len(volumes)):
        volume = volumes[index]
        images.append(volume["image"].as_tensor())
        masks.append(_as_bytes(volume["masks"]))
        solids.append(masks[-1][0].numpy() > 127)
        if len(masks[-1]) != 1 or not solids[-1].any():
            raise InputError(f"{_truth(volume)}: must hold one structure. Check --structures, or remove the case.")
    sphere, faces = icosphere(subdivisions or 0)
    meshes: Any = [None] * len(solids)
    if subdivisions is not None:
        logger.info("Fitting a mesh of %d vertices to each of %d masks.", len(sphere), len(solids))
        meshes = meshes_from_masks(solids, subdivisions)[0]
    samples = [
        ShapeSample(image, mask, np.argwhere(solid).mean(axis=0), vertices=mesh)
        for image, mask, solid, mesh in zip(images, masks, solids, meshes, strict=True)
    ]
    return ShapeSamples(samples, torch.from_numpy(faces), partial(_renumber_mesh, mirror_order(sphere)))


def middle_slices(presence: np.ndarray, count: int) -> range:
    """Up to ``count`` neighbouring slices in the middle of those with closed contours."""
    closed = np.flatnonzero(presence == 1)
    first = max(closed[0], (closed[0] + closed[-1] - count + 2) // 2)
    return range(first, min(first + count, closed[-1] + 1))


def _renumber_contours(num_rings: int, vertices: np.ndarray, mirrored: bool) -> np.ndarray:
    return np.concatenate([resample_contour(ring, len(ring)) for ring in np.split(vertices, num_rings)])


def _renumber_mesh(order: np.ndarray, vertices: np.ndarray, mirrored: bool) -> np.ndarray:
    return vertices[order] if mirrored else vertices


def _as_bytes(masks: torch.Tensor) -> torch.Tensor:
    return (255 * masks.as_subclass(torch.Tensor)).round().to(torch.uint8)


def _truth(case: dict[str, Any]) -> str:
    return case["masks"].meta["filename_or_obj"]

"""What a surface network is trained on: images with their true shapes, and patches in which both move together."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import numpy as np
import torch
from ignite.utils import convert_tensor
from monai.data import MetaTensor
from monai.utils import ensure_tuple_rep, look_up_option
from nibabel.affines import apply_affine
from scipy.spatial.transform import Rotation
from torch.nn import functional

from monai_uq.base.errors import InputError
from monai_uq.shapes.contours import resample_contour
from monai_uq.shapes.geometry import ring_cells
from monai_uq.shapes.mesh_fitting import meshes_from_masks
from monai_uq.shapes.meshes import icosphere, mirror_order
from monai_uq.shapes.shape_model import ShapeModel
from monai_uq.upstream.untyped import Item, Made, NewItem

logger = logging.getLogger(__name__)

CentreOn = Literal["shape", "image"]
_MAX_LANDMARK_ROTATION = 15.0
_SHAPES_FOR_A_MODEL = 2000
# Slices just beyond the structures are rare, and are all that teaches where they end.
_ABSENT_REPEATS = 3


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


def contour_samples(stacks: Sequence[Item], mid_slices: int | None = None) -> ShapeSamples:
    """Return every slice of preprocessed stacks, or only this many from the middle of each ventricle.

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


def mesh_samples(volumes: Sequence[Item], subdivisions: int | None = 3) -> ShapeSamples:
    """Return preprocessed volumes, with "image" and one of "masks" on a grid of cubes, and a mesh fitted to each.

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
    meshes: Sequence[np.ndarray | None] = [None] * len(solids)
    if subdivisions is not None:
        logger.info("Fitting a mesh of %d vertices to each of %d masks.", len(sphere), len(solids))
        meshes = list(meshes_from_masks(solids, subdivisions)[0])
    samples = [
        ShapeSample(image, mask, np.argwhere(solid).mean(axis=0), vertices=mesh)
        for image, mask, solid, mesh in zip(images, masks, solids, meshes, strict=True)
    ]
    return ShapeSamples(samples, torch.from_numpy(faces), partial(_renumber_mesh, mirror_order(sphere)))


def middle_slices(presence: np.ndarray, count: int) -> range:
    """Return up to ``count`` neighbouring slices in the middle of those with closed contours."""
    closed = np.flatnonzero(presence == 1)
    first = max(closed[0], (closed[0] + closed[-1] - count + 2) // 2)
    return range(first, min(first + count, closed[-1] + 1))


def _renumber_contours(num_rings: int, vertices: np.ndarray, mirrored: bool) -> np.ndarray:
    return np.concatenate([resample_contour(ring, len(ring)) for ring in np.split(vertices, num_rings)])


def _renumber_mesh(order: np.ndarray, vertices: np.ndarray, mirrored: bool) -> np.ndarray:
    return vertices[order] if mirrored else vertices


def _as_bytes(masks: torch.Tensor) -> torch.Tensor:
    return (255 * masks.as_subclass(torch.Tensor)).round().to(torch.uint8)


def _truth(item: Mapping[str, MetaTensor]) -> str:
    return item["masks"].meta["filename_or_obj"]


class ShapePatchDataset(torch.utils.data.Dataset):
    """Randomly placed patches, each resampled once. With the defaults nothing is random.

    Items are "image" (C, *patch_size) and "label", a dictionary of "masks" (S, *patch_size), "presence", and
    "vertices" (V, D) in pixels from the patch's centre. Where there are none, the vertices are NaN.

    Args:
        shapes: from ``contour_samples`` or ``mesh_samples``.
        patch_size: in pixels.
        centre_on: the middle of the "shape", or of the whole "image".
        max_shift: from there, in pixels.
        max_rotation: about each axis, in degrees. Landmarks turn by at most 15, since a linear model must follow.
        max_scale: as a fraction. Each axis is stretched by up to a third as much again.
        flip: mirror half the patches in the first axis. Landmarks are never mirrored.
        intensity: strength of the changes of gain, offset, contrast and noise.
        background_fraction: share of the patches that lie anywhere in the image.
    """

    def __init__(
        self,
        shapes: ShapeSamples,
        patch_size: int | Sequence[int],
        centre_on: CentreOn = "shape",
        max_shift: float = 0,
        max_rotation: float = 0,
        max_scale: float = 0,
        flip: bool = False,
        intensity: float = 0,
        background_fraction: float = 0,
    ) -> None:
        if shapes.renumber is None and (flip or max_rotation > _MAX_LANDMARK_ROTATION):
            logger.info("Landmarks are not mirrored, and turn by at most %g degrees.", _MAX_LANDMARK_ROTATION)
            flip, max_rotation = False, min(max_rotation, _MAX_LANDMARK_ROTATION)
        self.shapes = shapes
        self.samples = [
            sample for sample in shapes.samples for _ in range(_ABSENT_REPEATS if sample.presence == 0 else 1)
        ]
        self.centre_on = look_up_option(centre_on, get_args(CentreOn))
        self.max_shift, self.max_rotation, self.max_scale = max_shift, max_rotation, max_scale
        self.flip, self.intensity, self.background_fraction = flip, intensity, background_fraction
        axes = [torch.arange(size) - (size - 1) / 2 for size in ensure_tuple_rep(patch_size, shapes.cells.shape[1])]
        self._points = torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> NewItem:
        sample = self.samples[index]
        size, matrix = np.array(sample.image.shape[1:]), self._draw_matrix()
        is_background = torch.rand(()).item() < self.background_fraction
        centre = sample.centre if self.centre_on == "shape" else (size - 1) / 2
        if is_background:
            centre = (size - 1) * (0.5 + _uniform(0.4, len(size)))
        centre = centre + _uniform(self.max_shift, len(size))
        positions = self._points @ torch.from_numpy(matrix.T).float() + torch.from_numpy(centre).float()
        grid = ((2 * positions + 1) / torch.from_numpy(size) - 1).flip(-1)
        both = torch.cat([sample.image, sample.masks / 255])
        patch = functional.grid_sample(both[None], grid[None], align_corners=False)[0]
        image, masks = patch.split([len(sample.image), len(sample.masks)])
        presence = (math.nan if masks.any() else 0) if is_background else sample.presence
        vertices = np.full((int(self.shapes.cells.max()) + 1, len(size)), math.nan)
        if sample.vertices is not None and presence == 1:
            vertices = self._move(sample, centre, matrix)
        label = {"masks": masks, "presence": torch.tensor(presence).float(), "vertices": torch.tensor(vertices).float()}
        return {"image": self._change_intensity(image), "label": label}

    def fit_shape_model(self, num_modes: int) -> ShapeModel:
        """Return the principal components of this data set's shapes, turned, scaled and mirrored as its patches are."""
        samples = [sample for sample in self.shapes.samples if sample.vertices is not None]
        repeats = math.ceil(_SHAPES_FOR_A_MODEL / len(samples))
        shapes = [self._move(sample, sample.centre, self._draw_matrix()) for sample in samples * repeats]
        return ShapeModel.fit(np.stack(shapes), num_modes, self.shapes.cells)

    def _draw_matrix(self) -> np.ndarray:
        """Draw a matrix from offsets in the patch to offsets in the image."""
        dims = self._points.shape[-1]
        angles = _uniform(self.max_rotation, 3) * (1 if dims == 3 else np.array([0, 0, 1]))
        scales = np.exp(_uniform(self.max_scale, 1) + _uniform(self.max_scale / 3, dims))
        scales[0] *= -1 if self.flip and torch.rand(()) < 0.5 else 1
        return Rotation.from_rotvec(angles, degrees=True).as_matrix()[:dims, :dims] * scales

    def _move(self, sample: ShapeSample, centre: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        vertices = (sample.vertices - centre) @ np.linalg.inv(matrix).T
        return self.shapes.renumber(vertices, np.linalg.det(matrix) < 0) if self.shapes.renumber else vertices

    def _change_intensity(self, image: torch.Tensor) -> torch.Tensor:
        if not self.intensity:
            return image
        gain, offset, bend, noise = _uniform(self.intensity, 4)
        image = math.exp(gain) * (image + bend * (image - 1).tanh()) + offset
        return image + max(noise / 2, 0) * torch.randn_like(image)


def prepare_shape_batch(batch: Item, device: torch.device | None = None, non_blocking: bool = False) -> Made:
    """Serve as an engine's ``prepare_batch`` for :class:`ShapePatchDataset`, whose label MONAI's own would drop."""
    return convert_tensor((batch["image"], batch["label"]), device, non_blocking)


def _uniform(limit: float, count: int) -> np.ndarray:
    # From torch's generator, which a DataLoader seeds anew in each worker.
    return limit * (2 * torch.rand(count, dtype=torch.float64).numpy() - 1)

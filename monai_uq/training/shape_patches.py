"""Training patches whose image, masks and vertices move together."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from ignite.utils import convert_tensor
from monai.utils import ensure_tuple_rep, look_up_option
from scipy.spatial.transform import Rotation
from torch.nn import functional

from monai_uq.shapes.shape_model import ShapeModel
from monai_uq.training.shape_samples import ShapeSample, ShapeSamples

logger = logging.getLogger(__name__)

CentreOn = Literal["shape", "image"]
_MAX_LANDMARK_ROTATION = 15.0
_SHAPES_FOR_A_MODEL = 2000
# Slices just beyond the structures are rare, and are all that teaches where they end.
_ABSENT_REPEATS = 3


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

    def __getitem__(self, index: int) -> dict[str, Any]:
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
        """The principal components of this data set's shapes, turned, scaled and mirrored as its patches are."""
        samples = [sample for sample in self.shapes.samples if sample.vertices is not None]
        repeats = math.ceil(_SHAPES_FOR_A_MODEL / len(samples))
        shapes = [self._move(sample, sample.centre, self._draw_matrix()) for sample in samples * repeats]
        return ShapeModel.fit(np.stack(shapes), num_modes, self.shapes.cells)

    def _draw_matrix(self) -> np.ndarray:
        """From offsets in the patch to offsets in the image."""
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


def prepare_shape_batch(batch: Mapping[str, Any], device: Any = None, non_blocking: bool = False) -> Any:
    """An engine's ``prepare_batch`` for :class:`ShapePatchDataset`. MONAI's own drops a label that is no tensor."""
    return convert_tensor((batch["image"], batch["label"]), device, non_blocking)


def _uniform(limit: float, count: int) -> np.ndarray:
    # From torch's generator, which a DataLoader seeds anew in each worker.
    return limit * (2 * torch.rand(count, dtype=torch.float64).numpy() - 1)

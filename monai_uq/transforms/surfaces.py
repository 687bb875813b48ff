"""From a surface inferer's tensors to world space, labels and files."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor
from monai.transforms import Transform
from nibabel.affines import apply_affine, voxel_sizes
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.io.images import onto_grid, source_of, turn_like
from monai_uq.io.input_grid import input_grid
from monai_uq.io.surface_files import surface_paths, write_contours, write_meshes
from monai_uq.io.writer import writing_case
from monai_uq.networks.surface_heads import find_surface_head
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.contours import nest_contours, untangle
from monai_uq.shapes.gaussian import SurfaceResult
from monai_uq.shapes.geometry import enclosed_size
from monai_uq.shapes.placed import PlacedSurface, shells
from monai_uq.shapes.sizes import surface_row

logger = logging.getLogger(__name__)

_MIN_WALL_MM = 0.5


class PlaceSurfaced(Transform):
    """Add "surface", a :class:`PlacedSurface` in mm; "seg", its labels on the input's grid; and its table "row".

    It reads "pred" from ``SurfaceInferer`` (a mesh) or ``ShortAxisInferer`` (contours), and the preprocessed
    "image". Contours are kept from crossing, and count in the likeliest unbroken run of slices.

    Args:
        network: the one that predicted, for its edges or faces.
        structures: the label values inside each, from the innermost to the outermost.
        calibration: a ``ModelSpec``'s ``calibration["surface"]``. None leaves the spread as predicted, and says so.
    """

    def __init__(
        self, network: nn.Module, structures: Mapping[str, Sequence[int]], calibration: Mapping[str, Any] | None = None
    ) -> None:
        self.cells = find_surface_head(network).shape_model.cells.cpu()
        self.structures = {name: list(values) for name, values in structures.items()}
        self.calibration = SurfaceCalibration(**calibration or {})

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        image, dims = data["image"], self.cells.shape[1]
        tensors = {name: tensor.cpu().double() for name, tensor in data["pred"].items()}
        logits = tensors.pop("presence", torch.tensor([torch.inf]))
        result = SurfaceResult.from_tensors({name: it[None] if dims == 3 else it for name, it in tensors.items()})
        affine = image.affine.cpu().numpy()
        spacing = voxel_sizes(affine)[:dims]
        if np.ptp(spacing) > 1e-3 * spacing[0]:
            raise InputError(f"{source_of(image)}: has pixels of {spacing} mm. Resample it to equal sides first.")
        calibration = self.calibration
        if calibration.num_members not in (None, result.num_members):
            message = "%s: is left uncalibrated, since it has %d sample(s) and the calibration had %d."
            logger.warning(message, source_of(image), result.num_members, calibration.num_members)
            calibration = SurfaceCalibration()
        result = result.apply(lambda part: part.scaled(spacing[0], calibration.variance_scale))
        middles = np.tile((np.array(image.shape[1:]) - 1) / 2, (len(logits), 1))
        if dims == 2:
            middles[:, 2] = np.arange(len(logits))
            mean = torch.from_numpy(np.stack([self._nest(vertices) for vertices in result.aleatoric.mean.numpy()]))
            result = result.apply(lambda part: replace(part, mean=mean))
            outermost = np.split(mean.numpy(), len(self.structures), axis=1)[-1]
            # Without locating, every slice is certain, and none is dropped for its contour.
            present = _likeliest_run(logits.numpy(), _jumps(outermost) & logits[1:].isfinite().numpy())
        else:
            # A mesh that finds no edges shrinks until it is inside out.
            present = enclosed_size(result.aleatoric.mean, self.cells).numpy() > 0
        if not present.any():
            logger.warning("%s: no %s was found.", source_of(image), " or ".join(self.structures))
        grid = input_grid(image)
        surface = PlacedSurface(
            result,
            origins=apply_affine(affine, middles),
            axes=affine[:3, :dims] / spacing,
            cells=self.cells,
            structures=self.structures,
            presence=logits.sigmoid().numpy() if dims == 2 else present.astype(float),
            present=present,
            calibration=calibration,
            affine=grid.affine,
            shape=grid.shape,
            world_to_viewer=grid.to_viewer,
        )
        labels = torch.from_numpy(np.tensordot(surface.label_values, shells(surface.fill()), 1))
        seg = MetaTensor(labels[None], meta={**image.meta, "affine": torch.from_numpy(surface.affine)})
        return {**data, **_truth_as_stored(data, surface), "surface": surface, "seg": seg, "row": surface_row(surface)}

    def _nest(self, vertices: np.ndarray) -> np.ndarray:
        rings = np.split(vertices, len(self.structures))
        rings[-1] = untangle(rings[-1], _MIN_WALL_MM)
        for outer in reversed(range(1, len(rings))):
            rings[outer - 1], rings[outer] = nest_contours(rings[outer - 1], rings[outer], _MIN_WALL_MM)
        return np.concatenate(rings)


class SaveSurfaced(Transform):
    """Write the "surface" of a "case" to ``output_dir/CASE``: contours as JSON and markups, a mesh as VTK.

    Args:
        output_dir: created if need be.
        num_meshes: number of sampled meshes.
        seed: fixes them.
    """

    def __init__(self, output_dir: PathLike, num_meshes: int = 5, seed: int | None = 0) -> None:
        self.output_dir = Path(str(output_dir))
        self.num_meshes = num_meshes
        self.seed = seed

    def planned_files(self, case: str) -> list[Path]:
        folder = self.output_dir / case
        return [path for dims in (2, 3) for path in surface_paths(folder, case, dims, self.num_meshes)]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        surface, case = data["surface"], data["case"]
        with writing_case(self.output_dir, case):
            if surface.dims == 2:
                write_contours(surface, self.output_dir / case, case)
            elif surface.present.any():
                write_meshes(surface, self.output_dir / case, case, self.num_meshes, self.seed)
        return dict(data)


def _truth_as_stored(data: Mapping[Hashable, Any], surface: PlacedSurface) -> dict[Hashable, Any]:
    """The truth on the input file's grid and in its order of slices, wherever the preprocessing has turned it."""
    if not isinstance(data.get("masks"), MetaTensor):
        return {}
    if "vertices" not in data:
        stored = MetaTensor(torch.empty(1, *surface.shape), affine=torch.from_numpy(surface.affine))
        return {"masks": MetaTensor(onto_grid(data["masks"].cpu(), stored, "nearest"), affine=stored.affine)}
    runs_back = data["masks"].affine[:3, 2].cpu().numpy() @ surface.affine[:3, surface.slice_axis] < 0
    by_slice: dict[Hashable, Any] = {key: data[key].flip(0) for key in ("vertices", "presence") if runs_back}
    return {"masks": turn_like(data["masks"], surface.affine), **by_slice}


def _jumps(contours: np.ndarray) -> np.ndarray:
    """Whether each of the contours (Z, V, 2) lies clear of the next, so that they outline two different things."""
    centres = contours.mean(axis=1)
    radii = np.linalg.norm(contours - centres[:, None], axis=2).max(axis=1)
    return np.linalg.norm(np.diff(centres, axis=0), axis=1) > radii[:-1] + radii[1:]


def _likeliest_run(logits: np.ndarray, jumps: np.ndarray) -> np.ndarray:
    """Mask of the neighbouring slices, with no jump, whose logits have the largest sum; empty if that is below 0."""
    through, piece = logits.clip(-30, 30).cumsum(), np.concatenate([[0], jumps.cumsum()])
    sums = np.triu(through - np.concatenate([[0], through[:-1]])[:, None]) * (piece == piece[:, None])
    first, last = np.unravel_index(sums.argmax(), sums.shape)
    return (first <= np.arange(len(logits))) & (np.arange(len(logits)) <= last) & (sums.max() > 0)

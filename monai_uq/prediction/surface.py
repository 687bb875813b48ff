"""The prediction of a surface model: a Gaussian over a mesh, or over the contours of a stack, placed in the world."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import apply_affine, voxel_sizes

from monai_uq.base.errors import InputError
from monai_uq.io.images import onto_grid, source_of, turn_like
from monai_uq.prediction.maps import CPU, on_device
from monai_uq.prediction.outlines import BoxedMasks
from monai_uq.prediction.prediction import CalibrationKey, Outlined, Prediction
from monai_uq.prediction.structures import bounding_box
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.contours import nest_contours, untangle
from monai_uq.shapes.gaussian import SurfaceResult
from monai_uq.shapes.geometry import enclosed_size
from monai_uq.shapes.placed import PlacedSurface, shells

_MIN_WALL_MM = 0.5


class SurfacePrediction(Prediction):
    """Contours are kept from crossing, and count in the likeliest unbroken run of slices.

    Args:
        image: as the network saw it.
        output: of ``SurfaceInferer`` (a mesh) or ``ShortAxisInferer`` (contours), decollated.
        cells: the shape model's edges or faces.
        structures: the label values inside each, from the innermost to the outermost.
        labels: name of each label value.
        key: what is known beyond the number of samples.

    Attributes:
        surface: in mm, uncalibrated.
    """

    def __init__(
        self,
        image: MetaTensor,
        output: Mapping[str, torch.Tensor],
        cells: torch.Tensor,
        structures: Mapping[str, Sequence[int]],
        labels: Mapping[int, str] | None = None,
        key: CalibrationKey | None = None,
    ) -> None:
        self.image = on_device(image, CPU)
        self.surface = self._placed(output, cells.cpu(), {name: list(values) for name, values in structures.items()})
        self.names = shell_names(structures, labels or {})
        self.key = {"num_members": self.surface.result.num_members} | (key or {})

    def map(self, name: str) -> MetaTensor | None:
        return self._filled if name == "seg" else None

    def outlined(self) -> Outlined:
        label = self._filled.as_tensor()[0].numpy()
        voxels = {value: np.flatnonzero(label == value) for value in self.surface.label_values}
        return Outlined(voxels, label.shape, self.surface.affine)

    def plausible_masks(self, rng: np.random.Generator, surface: PlacedSurface | None = None) -> Iterator[BoxedMasks]:
        """A calibration gives its own ``surface``."""
        while True:
            masks = shells(np.logical_or.accumulate((surface or self.surface).drawn(rng).fill()))
            boxes = zip(self.surface.label_values, map(bounding_box, masks), masks, strict=True)
            yield {value: (box, mask[box]) for value, box, mask in boxes}

    def as_label(self, surface: PlacedSurface) -> MetaTensor:
        """Its own surface, or a draw of it, filled on the input's grid. A structure holds all within it."""
        masks = shells(np.logical_or.accumulate(surface.fill()))
        labels = torch.from_numpy(np.tensordot(surface.label_values, masks, 1))
        return MetaTensor(labels[None], meta={**self.image.meta, "affine": torch.from_numpy(surface.affine)})

    def truth_in(self, item: Mapping[Hashable, Any]) -> dict[str, Any]:
        """The "masks", "vertices" and "presence" of a preprocessed item, on the input's grid and in its slice order."""
        truth = {name: item[name] for name in ("masks", "vertices", "presence") if name in item}
        if not isinstance(truth.get("masks"), MetaTensor):
            return truth
        surface, masks = self.surface, truth["masks"]
        if "vertices" not in truth:
            stored = MetaTensor(torch.empty(1, *surface.shape), affine=torch.from_numpy(surface.affine))
            return {"masks": MetaTensor(onto_grid(masks.cpu(), stored, "nearest"), affine=stored.affine)}
        if masks.affine[:3, 2].cpu().numpy() @ surface.affine[:3, surface.slice_axis] < 0:
            truth |= {name: truth[name].flip(0) for name in ("vertices", "presence")}
        return truth | {"masks": turn_like(masks, surface.affine)}

    @cached_property
    def _filled(self) -> MetaTensor:
        return self.as_label(self.surface)

    def _placed(
        self, output: Mapping[str, torch.Tensor], cells: torch.Tensor, structures: dict[str, list[int]]
    ) -> PlacedSurface:
        image, dims, grid = self.image, cells.shape[1], self.grid
        tensors = {name: tensor.cpu().double() for name, tensor in output.items()}
        logits = tensors.pop("presence", torch.tensor([torch.inf]))
        if dims == 3:
            tensors = {name: tensor[None] for name, tensor in tensors.items()}
        affine = image.affine.cpu().numpy()
        spacing = voxel_sizes(affine)[:dims]
        if np.ptp(spacing) > 1e-3 * spacing[0]:
            raise InputError(f"{source_of(image)}: has pixels of {spacing} mm. Resample it to equal sides first.")
        result = SurfaceResult.from_tensors(tensors).apply(lambda part: part.scaled(spacing[0]))
        middles = np.tile((np.array(image.shape[1:]) - 1) / 2, (len(logits), 1))
        if dims == 2:
            middles[:, 2] = np.arange(len(logits))
            mean = np.stack([_nested(vertices, len(structures)) for vertices in result.aleatoric.mean.numpy()])
            result = result.apply(lambda part: replace(part, mean=torch.from_numpy(mean)))
            outermost = np.split(mean, len(structures), axis=1)[-1]
            # Without locating, every slice is certain, and none is dropped for its contour.
            present = _likeliest_run(logits.numpy(), _jumps(outermost) & logits[1:].isfinite().numpy())
        else:
            # A mesh that finds no edges shrinks until it is inside out.
            present = enclosed_size(result.aleatoric.mean, cells).numpy() > 0
        return PlacedSurface(
            result,
            origins=apply_affine(affine, middles),
            axes=affine[:3, :dims] / spacing,
            cells=cells,
            structures=structures,
            presence=logits.sigmoid().numpy() if dims == 2 else present.astype(float),
            present=present,
            calibration=SurfaceCalibration(),
            affine=grid.affine,
            shape=grid.shape,
            world_to_viewer=grid.to_viewer,
        )


def shell_names(structures: Mapping[str, Sequence[int]], labels: Mapping[int, str]) -> dict[int, str]:
    """A surface may enclose several labels. It is filled with the lowest, and named after all."""
    names, inner = {}, set[int]()
    for outer in structures.values():
        shell = sorted(set(outer) - inner)
        names[shell[0]] = " + ".join(labels.get(value, f"label {value}") for value in shell)
        inner = set(outer)
    return names


def _nested(vertices: np.ndarray, num_structures: int) -> np.ndarray:
    rings = np.split(vertices, num_structures)
    rings[-1] = untangle(rings[-1], _MIN_WALL_MM)
    for outer in reversed(range(1, len(rings))):
        rings[outer - 1], rings[outer] = nest_contours(rings[outer - 1], rings[outer], _MIN_WALL_MM)
    return np.concatenate(rings)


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

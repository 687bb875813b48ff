"""The prediction of a surface model: a Gaussian over a mesh, or over the contours of a stack, placed in the world."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import apply_affine, voxel_sizes
from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.base.grid import voxel_ml
from monai_uq.base.regions import Doubt, Mask, Region, joined
from monai_uq.base.settings import CalibrationKey
from monai_uq.io.images import onto_grid, source_of, turn_like
from monai_uq.metrics.surface_errors import TrueSurface
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.doubt import bounding_box, ratio
from monai_uq.prediction.maps import CPU, on_device
from monai_uq.prediction.prediction import Prediction
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.contours import nest_contours, untangle
from monai_uq.shapes.gaussian import SurfaceResult
from monai_uq.shapes.geometry import enclosed_size, vertex_normals
from monai_uq.shapes.placed import PlacedSurface, shells
from monai_uq.shapes.sizes import label_confidences, label_volumes

_MIN_WALL_MM = 0.5


class SurfacePrediction(Prediction):
    """A mesh, or a stack of contours. Those are kept from crossing, and count in the likeliest unbroken run of slices.

    Args:
        image: as the network saw it.
        output: of ``SurfaceInferer`` (a mesh) or ``ShortAxisInferer`` (contours), decollated.
        cells: the shape model's edges or faces.
        structures: the label values inside each, from the innermost to the outermost.
        labels: name of each label value.
        key: what is known beyond the number of samples.
    """

    surface: PlacedSurface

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
        self.voxel_size = voxel_ml(self.surface.affine)
        label = np.tensordot(self.surface.label_values, _filled_shells(self.surface), 1)
        meta = {**self.image.meta, "affine": torch.from_numpy(self.surface.affine)}
        self.frame = MetaTensor(torch.from_numpy(label)[None], meta=meta)
        dices = label_confidences(self.surface)
        self.regions = [
            Region("structure", self.name_of(value), (value,), np.flatnonzero(label == value), volume, doubt)
            for value, (volume, std) in sorted(label_volumes(self.surface).items())
            for doubt in [Doubt(std, soft_dice=dices[value], agreement=dices[value])]
        ]

    @property
    def expected_by_default(self) -> Collection[int]:
        return self.values

    @property
    def can_draw(self) -> bool:
        return True

    def map(self, name: str) -> MetaTensor | None:
        return self.frame if name == "seg" else None

    def mean_variances(self) -> dict[str, float]:
        """Return each as the mean over the vertices, along their normals, in mm²."""
        result, present = self.surface.result, self.surface.present
        normals = vertex_normals(result.total.mean, self.surface.cells)
        parts = {"aleatoric": result.aleatoric, "epistemic": result.epistemic}
        return {name: float(part.std_along(normals)[present].square().mean()) for name, part in parts.items()}

    def union(self, name: str, values: tuple[int, ...]) -> Region:
        """Return a union whose spread and soft Dice follow from its parts'. A calibration then scales those."""
        parts = [region for region in self.regions if region.value in values]
        size, doubts = sum(part.size for part in parts), [(part.size, part.doubt) for part in parts if part.doubt]
        soft_dice = ratio(sum(own * doubt.soft_dice for own, doubt in doubts if own > 0), size)
        doubt = Doubt(math.hypot(*(doubt.spread for _, doubt in doubts)), soft_dice)
        return Region("union", name, values, joined(part.voxels for part in parts), size, doubt)

    def with_vertices(self, calibration: SurfaceCalibration) -> Self:
        calibrated = copy.copy(self)
        calibrated.surface = self.surface.calibrated(calibration)
        dices = label_confidences(calibrated.surface)
        # The spread and the soft Dice stay the model's own, since those are what the other fits have seen.
        calibrated.regions = [
            replace(region, doubt=region.doubt and replace(region.doubt, agreement=dices[region.value]))
            for region in self.regions
        ]
        return calibrated

    def outlines(self, rng: np.random.Generator) -> Iterator[list[Mask]]:
        while True:
            masks = _filled_shells(self.surface.drawn(rng))
            boxes = zip(self.surface.label_values, map(bounding_box, masks), masks, strict=True)
            yield [Mask(value, box, mask[box]) for value, box, mask in boxes]

    def truth_of(self, masks: MetaTensor, vertices: torch.Tensor | None) -> Truth:
        """Return the truth on the input's grid, from the preprocessing's nested masks and any traced contours."""
        surface = self.surface
        if vertices is None:
            stored = MetaTensor(torch.empty(1, *surface.shape), affine=torch.from_numpy(surface.affine))
            inside = np.asarray(onto_grid(on_device(masks, CPU), stored, "nearest")) > 0.5
        else:
            if masks.affine[:3, 2].cpu().numpy() @ surface.affine[:3, surface.slice_axis] < 0:
                vertices = vertices.flip(0)
            inside = np.asarray(turn_like(masks, surface.affine).cpu()) > 0.5
            # A field of a few slices is not judged on the others.
            unseen = np.setdiff1d(np.arange(surface.shape[surface.slice_axis]), surface.slices)
            np.moveaxis(inside, 1 + surface.slice_axis, 0)[unseen] = False
        voxels = dict(sorted(zip(surface.label_values, map(np.flatnonzero, shells(inside)), strict=True)))
        return Truth(voxels, TrueSurface(inside, None if vertices is None else np.asarray(vertices.cpu())))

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


def _filled_shells(surface: PlacedSurface) -> np.ndarray:
    """Return the mask (S, X, Y, Z) of each label on the input's grid. A structure holds all that lies within it."""
    return shells(np.logical_or.accumulate(surface.fill()))


def shell_names(structures: Mapping[str, Sequence[int]], labels: Mapping[int, str]) -> dict[int, str]:
    """Name each surface after all the labels that it encloses. It is filled with the lowest."""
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
    """Mark the neighbouring slices, with no jump, whose logits have the largest sum; none if that is below 0."""
    through, piece = logits.clip(-30, 30).cumsum(), np.concatenate([[0], jumps.cumsum()])
    sums = np.triu(through - np.concatenate([[0], through[:-1]])[:, None]) * (piece == piece[:, None])
    first, last = np.unravel_index(sums.argmax(), sums.shape)
    return (first <= np.arange(len(logits))) & (np.arange(len(logits)) <= last) & (sums.max() > 0)

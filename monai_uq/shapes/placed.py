"""A predicted surface together with its place in the world."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from nibabel.affines import apply_affine
from numpy.typing import ArrayLike

from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.shapes.contours import fill_contour
from monai_uq.shapes.gaussian import SurfaceResult
from monai_uq.shapes.meshes import fill_mesh


@dataclass(frozen=True)
class PlacedSurface:
    """Mesh or contours of one case, placed in its image.

    It holds one mesh (B = 1, D = 3), or the contours in each of B slices (D = 2).

    Attributes:
        result: in mm along ``axes`` from ``origins``, with the calibration's scale applied.
        origins: (B, 3) in RAS mm.
        axes: (3, D), unit vectors in RAS.
        cells: edges or faces of all the vertices.
        structures: the label values inside each block of vertices, from the innermost to the outermost.
        presence: (B,) probability that the slice holds the structures.
        present: (B,) whether it is taken to. The other slices' contours only widen the volumes' intervals.
        calibration: gives the radii of regions and the widths of intervals.
        affine: voxel-to-RAS matrix of the input file.
        shape: the size of the input file in voxels.
        world_to_viewer: 4 x 4, from this world to that in which viewers place the input file.
    """

    result: SurfaceResult
    origins: np.ndarray
    axes: np.ndarray
    cells: torch.Tensor
    structures: dict[str, list[int]]
    presence: np.ndarray
    present: np.ndarray
    calibration: SurfaceCalibration
    affine: np.ndarray
    shape: tuple[int, ...]
    world_to_viewer: np.ndarray = field(default_factory=lambda: np.eye(4))

    @property
    def dims(self) -> int:
        return self.axes.shape[1]

    @property
    def slice_axis(self) -> int:
        """Return the input's axis that runs across the contours."""
        return int(np.abs(np.linalg.solve(self.affine[:3, :3], self.axes)).sum(axis=1).argmin())

    @property
    def slices(self) -> np.ndarray:
        """Return the index (B,) of each slice along :attr:`slice_axis`."""
        return apply_affine(np.linalg.inv(self.affine), self.origins)[:, self.slice_axis].round().astype(int)

    @property
    def parts(self) -> dict[str, slice]:
        """Return the vertices of each structure."""
        count = self.result.aleatoric.mean.shape[1] // len(self.structures)
        return {name: slice(index * count, (index + 1) * count) for index, name in enumerate(self.structures)}

    @property
    def label_values(self) -> list[int]:
        """Return, for each structure, the label of what lies inside it and outside the one before."""
        values = list(self.structures.values())
        return [min(set(outer) - set(inner)) for inner, outer in zip([[], *values], values, strict=False)]

    def calibrated(self, calibration: SurfaceCalibration) -> "PlacedSurface":
        """Return this uncalibrated surface with the calibration, and with its variance scaled by that."""
        result = self.result.apply(lambda part: part.scaled(variance=calibration.variance_scale))
        return replace(self, result=result, calibration=calibration)

    def drawn(self, rng: np.random.Generator) -> "PlacedSurface":
        """Return the surface with one draw as its mean. A stack's slices err together, as its volumes assume."""
        total = self.result.total
        mean = total.mean + total.factor @ torch.from_numpy(rng.standard_normal(total.factor.shape[-1])).to(total.mean)
        return replace(self, result=self.result.apply(lambda part: replace(part, mean=mean)))

    def to_world(self, points: ArrayLike) -> np.ndarray:
        """Return the positions (B, V, 3) in RAS mm of points (B, V, D)."""
        return self.origins[:, None] + np.asarray(points) @ self.axes.T

    def to_viewer(self, points: ArrayLike) -> np.ndarray:
        """Return the positions (B, V, 3) in mm of points (B, V, D), for files that a viewer lays over the image."""
        return apply_affine(self.world_to_viewer, self.to_world(points))

    @property
    def viewer_axes(self) -> np.ndarray:
        return self.world_to_viewer[:3, :3] @ self.axes

    def from_world(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origins[:, None]) @ np.linalg.pinv(self.axes).T

    def to_voxels(self, points: ArrayLike) -> np.ndarray:
        """Return the indices (B, V, 3) in the input file of points (B, V, D)."""
        return apply_affine(np.linalg.inv(self.affine), self.to_world(points))

    def fill(self) -> np.ndarray:
        """Return the masks (S, X, Y, Z) of the inside of each structure's mean, on the input's grid."""
        voxels = self.to_voxels(self.result.aleatoric.mean)
        if self.dims == 3:
            return fill_mesh(voxels[0], self.cells.numpy(), self.shape)[None] & self.present[0]
        masks = np.zeros((len(self.structures), *self.shape), dtype=bool)
        stack, in_plane = np.moveaxis(masks, 1 + self.slice_axis, -1), np.delete(voxels, self.slice_axis, axis=-1)
        for vertices, index in zip(in_plane[self.present], self.slices[self.present], strict=True):
            stack[..., index] = [fill_contour(vertices[part], stack.shape[1:3]) for part in self.parts.values()]
        return masks


def shells(masks: np.ndarray) -> np.ndarray:
    """Return nested masks (S, ...), each without the one before: cavity and wall from endocardium and epicardium."""
    return np.concatenate([masks[:1], masks[1:] & ~masks[:-1]])

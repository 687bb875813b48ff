"""True shapes from labels or landmarks. Each transform leaves a case without them as it is."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import shapely
import torch
from monai.data import MetaTensor
from monai.transforms import Transform
from nibabel.affines import apply_affine, voxel_sizes
from scipy.ndimage import binary_erosion, binary_fill_holes

from monai_uq.base.errors import InputError
from monai_uq.io.input_grid import affine_of, input_grid
from monai_uq.io.markups import read_markups
from monai_uq.shapes.contours import contour_from_mask, largest_part, soft_fill
from monai_uq.upstream.untyped import Item, NewItem


class StructureMasksd(Transform):
    """Add "masks" (S, X, Y, Z), the inside of each structure, from the "label" that ``LoadCased`` gives.

    Args:
        structures: the label values inside each. Each must hold the one before, and more.
        label_values: as given to ``LoadCased``.
    """

    def __init__(self, structures: Mapping[str, Sequence[int]], label_values: Iterable[int]) -> None:
        known = sorted(map(int, label_values))
        nested = [set(), *map(set, structures.values()), set(known)]
        if not structures or not all(inner < outer for inner, outer in pairwise(nested)):
            raise InputError(
                f"structures is {dict(structures)}, but each must hold the label values of the one before and "
                f"more, from {known[1:]}. List them from the innermost to the outermost."
            )
        self.classes = [torch.tensor([known.index(value) for value in values]) for values in structures.values()]

    def __call__(self, data: Item) -> NewItem:
        if "label" not in data:
            return dict(data)
        masks = torch.cat([torch.isin(data["label"].as_tensor(), classes) for classes in self.classes])
        return {**data, "masks": MetaTensor(masks.float(), meta=dict(data["label"].meta))}


class TraceContoursd(Transform):
    """Add the true contours of a stack: traced from its "masks", or read from its file of "landmarks".

    "vertices" is (Z, S * V, 3) in RAS mm, and NaN in slices without closed contours. "presence" (Z,) is 1 in
    slices with them, 0 in empty ones, and NaN where the wall is open or has no cavity. Landmarks also give "masks",
    and the share of their curves that ran "clockwise" in voxel indices, which are reversed from their first point.

    Args:
        num_structures: S. A slice's landmarks are that many curves, which are told apart by their areas.
        num_vertices: V.
    """

    def __init__(self, num_structures: int, num_vertices: int = 50) -> None:
        self.num_structures = num_structures
        self.num_vertices = num_vertices

    def __call__(self, data: Item) -> NewItem:
        item, image = dict(data), data["image"]
        if "landmarks" in item:
            contours = self._read_landmarks(Path(item["landmarks"]), image)
            drawn = [ring for rings in contours.values() for ring in rings]
            item["clockwise"] = float(np.mean([not shapely.LinearRing(ring).is_ccw for ring in drawn]))
            contours = {z: list(map(_counter_clockwise, rings)) for z, rings in contours.items()}
            item["masks"] = self._fill(contours, image, item["landmarks"])
        elif "masks" in item:
            contours = self._trace(item["masks"].numpy() > 0.5, voxel_sizes(affine_of(image))[:2])
        else:
            return item
        vertices = np.full((image.shape[3], self.num_structures * self.num_vertices, 3), math.nan)
        presence = np.where(item["masks"].numpy().any(axis=(0, 1, 2)), math.nan, 0)
        for z, rings in contours.items():
            vertices[z] = apply_affine(image.affine, np.pad(np.concatenate(rings), ((0, 0), (0, 1)), constant_values=z))
            presence[z] = 1
        return item | {"vertices": torch.from_numpy(vertices), "presence": torch.from_numpy(presence)}

    def _trace(self, masks: np.ndarray, spacing: np.ndarray) -> dict[int, list[np.ndarray]]:
        contours = {}
        for z in np.flatnonzero(masks.any(axis=(1, 2)).all(axis=0)).tolist():
            box = tuple(slice(indices.min(), indices.max() + 1) for indices in masks[-1, ..., z].nonzero())
            solids = [binary_fill_holes(largest_part(mask[box])) for mask in masks[..., z]]
            if all(binary_erosion(outer)[inner].all() for inner, outer in pairwise(solids)):
                corner = [side.start for side in box]
                contours[z] = [
                    contour_from_mask(solid, self.num_vertices, spacing) / spacing + corner for solid in solids
                ]
        return contours

    def _read_landmarks(self, path: Path, image: MetaTensor) -> dict[int, list[np.ndarray]]:
        contours = defaultdict(list)
        for curve in read_markups(path):
            if len(curve) != self.num_vertices:
                raise InputError(
                    f"{path}: a curve has {len(curve)} points, but num_vertices is {self.num_vertices}. "
                    "Give every curve the same landmarks, and their number with --num_vertices."
                )
            voxels = apply_affine(np.linalg.inv(input_grid(image).to_viewer @ image.affine.numpy()), curve)
            z, ring = round(voxels[0, 2]), shapely.LinearRing(voxels[:, :2])
            if np.abs(voxels[:, 2] - z).max() > 0.5 or voxels.min() < -0.5 or (voxels + 0.5 > image.shape[1:]).any():
                raise InputError(
                    f"{path}: a curve does not lie in one slice of {image.meta['filename_or_obj']}. "
                    "Draw it on that image, in a view that is aligned with its slices."
                )
            if not ring.is_simple:
                raise InputError(f"{path}: a curve in slice {z} crosses itself. Put its points in order.")
            contours[z].append(voxels[:, :2])
        for z, rings in contours.items():
            if len(rings) != self.num_structures:
                raise InputError(
                    f"{path}: slice {z} has {len(rings)} curve(s), but there are {self.num_structures} structures. "
                    "Draw one curve for each, or change --structures."
                )
            rings.sort(key=lambda ring: shapely.Polygon(ring).area)
        return contours

    def _fill(self, contours: Mapping[int, list[np.ndarray]], image: MetaTensor, source: str) -> MetaTensor:
        masks = np.zeros((self.num_structures, *image.shape[1:]), dtype=np.float32)
        for z, rings in contours.items():
            masks[..., z] = [soft_fill(ring, image.shape[1:3]) for ring in rings]
        return MetaTensor(masks, meta={**image.meta, "filename_or_obj": source})


def _counter_clockwise(ring: np.ndarray) -> np.ndarray:
    return ring if shapely.LinearRing(ring).is_ccw else np.roll(ring[::-1], 1, axis=0)

"""The most doubtful slices of a prediction, as arrays that a page or a figure draws."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from skimage.measure import approximate_polygon

from monai_uq.io.images import source_of
from monai_uq.io.input_grid import affine_of
from monai_uq.io.pictures import ROWS_FIRST_KEY, is_picture
from monai_uq.io.planes import read_plane
from monai_uq.io.runs import KIND_KEY
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.prediction import MAX_SAVED_CLASSES, VARIANCES, Prediction
from monai_uq.report.encoding import outline_rings
from monai_uq.report.planes import NOTABLE, Plane, slice_axis, upright_affine
from monai_uq.shapes.geometry import vertex_normals
from monai_uq.shapes.placed import PlacedSurface

_NUM_SLICES = 2
# Closed lines, each (N, 2) in mm to the right of a picture's corner and below it.
Rings = list[np.ndarray]


@dataclass(frozen=True)
class Ellipses:
    """The 95% regions of vertices: their centres (N, 2), their covariances (N, 2, 2), and the Mahalanobis radius."""

    centres: np.ndarray
    covariances: np.ndarray
    radius: float


@dataclass(frozen=True)
class DoubtfulSlice:
    """One slice around what was found. Its pictures are (rows, columns).

    Attributes:
        anatomy: grey values, or colours with a third axis. It is NaN beyond the image.
        outlines: by label value.
        maps: the variances by name, summed over their channels.
    """

    plane: Plane
    anatomy: np.ndarray
    outlines: dict[int, Rings]
    truth: Rings
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    ellipses: Ellipses | None = None


def doubtful_slices(prediction: Prediction, truth: Truth | None) -> list[DoubtfulSlice]:
    """Return up to two slices, the more doubtful first. Without maps, they are those with the most foreground."""
    labels = _drawn(prediction, [region.voxels for region in prediction.regions])
    true_labels = np.zeros((0, *labels.shape[1:]), dtype=bool)
    if truth:
        true_labels = truth.surface.masks if truth.surface else _drawn(prediction, list(truth.voxels.values()))
    if prediction.surface:
        return _slices_of_surface(prediction, prediction.surface, true_labels)
    return _slices_of_maps(prediction, labels, true_labels)


def scale_of(prediction: Prediction) -> str:
    """Return the kind of its variance maps, which decides their colour bar, or "" if it has none."""
    return next((map_.meta[KIND_KEY] for map_ in map(prediction.map, VARIANCES) if map_ is not None), "")


def _slices_of_maps(prediction: Prediction, labels: np.ndarray, true_labels: np.ndarray) -> list[DoubtfulSlice]:
    image, affine, shape = prediction.image, affine_of(prediction.frame), labels.shape[1:]
    summed = {name: _summed(_volumes(map_)) for name in VARIANCES if (map_ := prediction.map(name)) is not None}
    total = np.zeros(shape, dtype=np.float32)
    for variance in summed.values():
        total += variance
    if not total.any():
        total[...] = labels.any(axis=0)
    doubtful, axis, upright = total > NOTABLE * total.max(), slice_axis(affine, shape), None
    if is_picture(source_of(image)):
        upright = upright_affine(Path(source_of(image)), bool(image.meta.get(ROWS_FIRST_KEY)))
    slices = []
    for index in _most_doubtful(total.sum(axis=tuple({0, 1, 2} - {axis}), where=doubtful)):
        shown = _marked_in(axis, index, doubtful[None], labels, true_labels)
        plane = Plane.whole(shape, affine, axis, index, upright).around(shown)
        outlines = {prediction.values[place]: rings for place, rings in _outlines(plane, labels).items()}
        maps = {name: plane.picture(variance) for name, variance in summed.items()}
        slices.append(
            DoubtfulSlice(plane, _anatomy(plane, image, shape), outlines, _all_rings(plane, true_labels), maps)
        )
    return slices


def _slices_of_surface(prediction: Prediction, surface: PlacedSurface, true_labels: np.ndarray) -> list[DoubtfulSlice]:
    """Show contours, or a mesh's outline, with the regions of the vertices in the slice. A mesh's are lines."""
    total, masks = surface.result.total, surface.fill()
    points, vertices = surface.to_world(total.mean)[surface.present], surface.to_voxels(total.mean)[surface.present]
    covariances = (surface.axes @ _calibrated_covariances(surface).numpy() @ surface.axes.T)[surface.present]
    axis = slice_axis(surface.affine, surface.shape) if surface.dims == 3 else surface.slice_axis
    slice_of_vertex, count = vertices[..., axis].round().astype(int), surface.shape[axis]
    doubt = np.bincount(slice_of_vertex.clip(0, count - 1).ravel(), np.einsum("...ii", covariances).ravel(), count)
    radius = surface.calibration.radius(0.95, 2 if surface.dims == 2 else 1)
    to_voxels = np.linalg.inv(surface.affine[:3, :3])
    reaches = radius * np.sqrt(np.einsum("ij,...jk,ik->...i", to_voxels, covariances, to_voxels).clip(min=0))
    slices, size = [], max(surface.shape)
    for index in _most_doubtful(doubt):
        here = slice_of_vertex == index
        # Regions that reached beyond the picture would make the least certain slice look the surest.
        shown = [
            vertices[here] - reaches[here],
            vertices[here] + reaches[here],
            _marked_in(axis, index, masks, true_labels),
        ]
        # No larger than some times the image, however wild they are.
        plane = Plane.whole(surface.shape, surface.affine, axis, index).around(np.vstack(shown).clip(-size, 2 * size))
        centres, turn = (
            plane.project(points[here])[:, :2],
            (plane.project(np.eye(3)) - plane.project(np.zeros(3)))[:, :2],
        )
        ellipses = Ellipses(centres, turn.T @ covariances[here] @ turn, radius)
        outlines = {surface.label_values[place]: rings for place, rings in _outlines(plane, masks).items()}
        if surface.dims == 2 and len(centres):
            outlines = {
                value: [centres[part]] for value, part in zip(surface.label_values, surface.parts.values(), strict=True)
            }
            ellipses = replace(ellipses, centres=centres[::3], covariances=ellipses.covariances[::3])
        anatomy = _anatomy(plane, prediction.image, surface.shape)
        slices.append(DoubtfulSlice(plane, anatomy, outlines, _all_rings(plane, true_labels), ellipses=ellipses))
    return slices


def _calibrated_covariances(surface: PlacedSurface) -> torch.Tensor:
    """Return those (B, V, D, D) of the vertices. A mesh's errors are measured along its normals alone."""
    total = surface.result.total
    if surface.dims == 2:
        return total.vertex_covariance()
    normals = vertex_normals(total.mean, surface.cells)
    steps = normals * total.std_along(normals)[..., None]
    return steps[..., None] * steps[..., None, :]


def _drawn(prediction: Prediction, structures: Sequence[np.ndarray]) -> np.ndarray:
    """Return flat indices as (C, X, Y, Z): each structure's place from 1 or, if they overlap, a mask for each."""
    as_masks = prediction.structures_overlap and 0 < len(structures) <= MAX_SAVED_CLASSES
    drawn = np.zeros((len(structures) if as_masks else 1, *(*prediction.shape, 1)[:3]), dtype=np.int16)
    for place, voxels in enumerate(structures):
        drawn[place if as_masks else 0].flat[voxels] = 1 if as_masks else place + 1
    return drawn


def _marked_in(axis: int, index: int, *volumes: np.ndarray) -> np.ndarray:
    """Return the voxels (N, 3) of one slice that any channel of the volumes (C, X, Y, Z) marks."""
    return np.argwhere(np.any([np.take(volume, [index], axis + 1).any(axis=0) for volume in volumes], axis=0))


def _anatomy(plane: Plane, image: MetaTensor, shape: Sequence[int]) -> np.ndarray:
    """A picture comes from its file, since the preprocessing may have shrunk it and changed its colours."""
    source = source_of(image)
    if is_picture(source) and Path(source).is_file():
        stored = _volumes(read_plane([source]))
        stored = stored.swapaxes(1, 2) if image.meta.get(ROWS_FIRST_KEY) else stored
        if stored.shape[1:] == tuple(shape):
            colours = [plane.picture(colour, beyond=np.nan) for colour in stored]
            return np.dstack(colours) if len(colours) == 3 else colours[0]
    return plane.picture(_volumes(image[:1])[0].astype(np.float32, copy=False), affine_of(image), np.nan)


def _outlines(plane: Plane, labels: np.ndarray) -> dict[int, Rings]:
    """Return the lines around each structure that the plane cuts, by its place among the case's."""
    pictures = [plane.picture(channel.astype(np.int16, copy=False)) for channel in labels]
    return {
        channel + int(value) - 1: [
            (approximate_polygon(ring, 0.2)[:, ::-1] + 0.5) * plane.pixel_mm for ring in outline_rings(picture == value)
        ]
        for channel, picture in enumerate(pictures)
        for value in np.unique(picture[picture != 0])
    }


def _all_rings(plane: Plane, labels: np.ndarray) -> Rings:
    return [ring for rings in _outlines(plane, labels).values() for ring in rings]


def _most_doubtful(doubt: np.ndarray) -> list[int]:
    """Return slices that are no neighbours, or the middle one if nothing is in doubt."""
    chosen: list[int] = []
    for index in np.argsort(-doubt, kind="stable"):
        if doubt[index] > 0 and len(chosen) < _NUM_SLICES and all(abs(index - other) > 1 for other in chosen):
            chosen.append(int(index))
    return chosen or [len(doubt) // 2]


def _summed(channels: np.ndarray) -> np.ndarray:
    """One channel is not copied, since a whole-body CT's would take 300 MB."""
    return channels[0] if len(channels) == 1 else channels.sum(axis=0)


def _volumes(tensor: torch.Tensor) -> np.ndarray:
    """Return the values as (C, X, Y, Z), also of a 2D image."""
    values = np.asarray((tensor.float() if tensor.is_floating_point() else tensor).detach())
    return values.reshape(*values.shape, *[1] * (4 - values.ndim))

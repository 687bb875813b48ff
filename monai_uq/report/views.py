"""The most doubtful slices of a case, as plain values that the page draws."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from nibabel.affines import voxel_sizes

from monai_uq.io.images import source_of
from monai_uq.io.input_grid import input_grid, loaded_affine
from monai_uq.io.pictures import ROWS_FIRST_KEY, is_picture
from monai_uq.io.planes import read_plane
from monai_uq.report.encoding import ellipses_path, encode_anatomy, encode_variance, outline_path, ring_path
from monai_uq.report.planes import NOTABLE, Plane, slice_axis, upright_affine
from monai_uq.shapes.geometry import vertex_normals
from monai_uq.shapes.placed import PlacedSurface

_NUM_SLICES = 2
# A 2D image has its one slice to itself, and may hold lines as thin as a retina's vessels.
_MAX_PIXELS, _MAX_PIXELS_IN_2D = 160, 720


def map_views(
    image: MetaTensor, labels: MetaTensor, variances: Mapping[str, MetaTensor], kind: str, truth: Any = None
) -> list[dict[str, Any]]:
    """Of ``labels``, as indices or masks, and any variance maps, all (C, *spatial) on one grid.

    The image may lie on another. Without maps, the slices are those with the most foreground.
    """
    affine, masks = _affine(labels), _volumes(labels)
    summed = {name: _summed(_volumes(values)) for name, values in variances.items()}
    total = np.zeros(masks.shape[1:], dtype=np.float32)
    for map_ in summed.values():
        total += map_
    if not total.any():
        total[...] = masks.any(axis=0)
    doubtful, axis = total > NOTABLE * total.max(), slice_axis(affine, total.shape)
    interest = doubtful | _foreground(masks, truth)
    upright, max_pixels = None, _MAX_PIXELS_IN_2D if min(total.shape) == 1 else _MAX_PIXELS
    if is_picture(source_of(image)):
        upright = upright_affine(Path(source_of(image)), bool(image.meta.get(ROWS_FIRST_KEY)))
    views = []
    for index in _most_doubtful(total.sum(axis=tuple({0, 1, 2} - {axis}), where=doubtful)):
        whole = Plane.whole(total.shape, affine, axis, index, upright)
        plane = whole.around(np.argwhere(np.take(interest, [index], axis)))
        maps = {name: encode_variance(plane.picture(map_), kind, max_pixels) for name, map_ in summed.items()}
        view = _view(plane, image, truth, _anatomy(plane, image, total.shape), max_pixels)
        views.append(view | {"outlines": _outlines(plane, masks), "maps": maps})
    return views


def surface_views(image: MetaTensor, surface: PlacedSurface, truth: Any = None) -> list[dict[str, Any]]:
    """Contours, or a mesh's outline, with the 95% regions of the vertices in the slice. A mesh's are lines."""
    total, masks = surface.result.total, surface.fill()
    points = surface.to_world(total.mean)[surface.present]
    covariances = (surface.axes @ _calibrated_covariances(surface).numpy() @ surface.axes.T)[surface.present]
    axis = slice_axis(surface.affine, surface.shape) if surface.dims == 3 else surface.slice_axis
    vertices = surface.to_voxels(total.mean)[surface.present]
    slices = vertices[..., axis].round().astype(int)
    count = surface.shape[axis]
    doubt = np.bincount(slices.clip(0, count - 1).ravel(), np.einsum("...ii", covariances).ravel(), count)
    interest = _foreground(masks, truth)
    colours, views = np.argsort(np.argsort(surface.label_values)).tolist(), []
    radius = surface.calibration.radius(0.95, 2 if surface.dims == 2 else 1)
    to_voxels = np.linalg.inv(surface.affine[:3, :3])
    reaches = radius * np.sqrt(np.einsum("ij,...jk,ik->...i", to_voxels, covariances, to_voxels).clip(min=0))
    for index in _most_doubtful(doubt):
        here = slices == index
        # Regions that reached beyond the picture would make the least certain slice look the surest.
        shown = [vertices[here] - reaches[here], vertices[here] + reaches[here]]
        shown.append(np.argwhere(np.take(interest, [index], axis)))
        # No larger than some times the image, however wild they are.
        size = max(surface.shape)
        plane = Plane.whole(surface.shape, surface.affine, axis, index).around(np.vstack(shown).clip(-size, 2 * size))
        centres, turn = (
            plane.project(points[here])[:, :2],
            (plane.project(np.eye(3)) - plane.project(np.zeros(3)))[:, :2],
        )
        outlines, step = _outlines(plane, masks), 1
        if surface.dims == 2 and len(centres):
            outlines, step = (
                [[k, ring_path(centres[part])] for k, part in zip(colours, surface.parts.values(), strict=True)],
                3,
            )
        ellipses = ellipses_path(centres[::step], turn.T @ covariances[here][::step] @ turn, radius)
        view = _view(plane, image, truth, _anatomy(plane, image, surface.shape), _MAX_PIXELS)
        views.append(view | {"outlines": outlines, "ellipses": ellipses, "maps": {}})
    return views


def _calibrated_covariances(surface: PlacedSurface) -> torch.Tensor:
    """(B, V, D, D). A mesh's errors are measured along its normals alone."""
    total = surface.result.total
    if surface.dims == 2:
        return total.vertex_covariance()
    normals = vertex_normals(total.mean, surface.cells)
    steps = normals * total.std_along(normals)[..., None]
    return steps[..., None] * steps[..., None, :]


def _summed(channels: np.ndarray) -> np.ndarray:
    """One channel is not copied, since a whole-body CT's would take 300 MB."""
    return channels[0] if len(channels) == 1 else channels.sum(axis=0)


def _anatomy(plane: Plane, image: MetaTensor, shape: Sequence[int]) -> np.ndarray:
    """A picture comes from its file, since the preprocessing may have shrunk it and changed its colours."""
    source = source_of(image)
    if is_picture(source) and Path(source).is_file():
        stored = _volumes(read_plane([source]))
        stored = stored.swapaxes(1, 2) if image.meta.get(ROWS_FIRST_KEY) else stored
        if stored.shape[1:] == tuple(shape):
            colours = [plane.picture(colour, beyond=np.nan) for colour in stored]
            return np.dstack(colours) if len(colours) == 3 else colours[0]
    return plane.picture(_volumes(image[:1])[0].astype(np.float32, copy=False), _affine(image), np.nan)


def _view(plane: Plane, image: MetaTensor, truth: Any, anatomy: np.ndarray, max_pixels: int) -> dict[str, Any]:
    grid = input_grid(image)
    return {
        "axis": plane.axis,
        "slice": plane.index,
        "size_mm": plane.size_mm.round(2).tolist(),
        "letters": plane.letters if grid.is_oriented else "",
        "is_measured": grid.measured_axes > 0
        and bool(np.allclose(grid.spacing, voxel_sizes(loaded_affine(image)), rtol=1e-3)),
        "anatomy": encode_anatomy(anatomy, max_pixels),
        "is_flat": max_pixels == _MAX_PIXELS_IN_2D,
        "truth": "" if truth is None else "".join(path for _, path in _outlines(plane, _volumes(truth))),
    }


def _outlines(plane: Plane, labels: np.ndarray) -> list[list[Any]]:
    """The place of its structure among the case's, and a path, for each label of each channel."""
    pictures = [plane.picture(channel.astype(np.int16, copy=False)) for channel in labels]
    return [
        [channel + int(value) - 1, outline_path(picture == value, plane.pixel_mm)]
        for channel, picture in enumerate(pictures)
        for value in np.unique(picture[picture != 0])
    ]


def _most_doubtful(doubt: np.ndarray) -> list[int]:
    """Slices that are no neighbours; the middle one if nothing is in doubt."""
    chosen: list[int] = []
    for index in np.argsort(-doubt, kind="stable"):
        if doubt[index] > 0 and len(chosen) < _NUM_SLICES and all(abs(index - other) > 1 for other in chosen):
            chosen.append(int(index))
    return chosen or [len(doubt) // 2]


def _foreground(masks: np.ndarray, truth: Any) -> Any:
    return masks.any(axis=0) | (False if truth is None else _volumes(truth).any(axis=0))


def _volumes(tensor: Any) -> np.ndarray:
    """(C, X, Y, Z), also of a 2D image."""
    values = np.asarray((tensor.float() if tensor.is_floating_point() else tensor).detach().cpu())
    return values.reshape(*values.shape, *[1] * (4 - values.ndim))


def _affine(tensor: MetaTensor) -> np.ndarray:
    return to_affine_nd(3, tensor.affine.cpu().numpy())

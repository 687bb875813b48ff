"""The slices of a prediction that are worth a look, as arrays that a page or a figure draws."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
import torch
from nibabel.orientations import io_orientation

from monai_uq.base.regions import Region, joined
from monai_uq.io.images import source_of
from monai_uq.io.input_grid import affine_of
from monai_uq.io.pictures import ROWS_FIRST_KEY, is_picture
from monai_uq.io.planes import read_plane
from monai_uq.io.runs import KIND_KEY
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.from_opinion import DISAGREEMENT, OpinionPrediction
from monai_uq.prediction.maps import volumes_of
from monai_uq.prediction.prediction import VARIANCES, Prediction
from monai_uq.report.ct_window import in_ct_window, is_in_hounsfield_units
from monai_uq.report.encoding import outline_rings
from monai_uq.report.planes import NOTABLE, Plane, slice_axis, upright_affine
from monai_uq.shapes.geometry import vertex_normals
from monai_uq.shapes.placed import PlacedSurface

_NUM_SLICES = 2
# A close-up shows at least this share of the scan's width, so that its place can be told.
_MIN_CONTEXT = 0.2
# Closed lines, each (N, 2) in mm to the right of a picture's corner and below it.
Rings = list[np.ndarray]


@dataclass(frozen=True)
class Ellipses:
    """The 95% regions of vertices: their centres (N, 2), their covariances (N, 2, 2), and the Mahalanobis radius."""

    centres: np.ndarray
    covariances: np.ndarray
    radius: float


@dataclass(frozen=True)
class Focus:
    """The place of a finding or of a disagreement, to which a picture leads.

    Attributes:
        index: its voxel (i, j, k).
        axis: whose slices the picture must cut through, if any.
    """

    index: Sequence[int]
    axis: int | None = None


@dataclass(frozen=True)
class DoubtfulSlice:
    """One slice around what was found. Its pictures are (rows, columns).

    Attributes:
        anatomy: grey values, or colours with a third axis. It is NaN beyond the image.
        outlines: by label value.
        truths: those of each rater.
        opinions: those of a second opinion, by label value.
        maps: the variances or the disagreement by name, summed over their channels.
        mark: the focus, as a point like those of the lines.
    """

    plane: Plane
    anatomy: np.ndarray
    outlines: dict[int, Rings]
    truths: list[Rings]
    opinions: dict[int, Rings] = field(default_factory=dict)
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    ellipses: Ellipses | None = None
    mark: np.ndarray | None = None


class Slices:
    """Cuts slices from a prediction and from its raters' truths. Its cost follows the marked voxels."""

    def __init__(self, prediction: Prediction, truths: Sequence[Truth]) -> None:
        self.prediction, self.truths = prediction, truths
        self.shape, self.affine = (*prediction.shape, 1)[:3], affine_of(prediction.frame)
        self.axis, self._upright = slice_axis(self.affine, self.shape), None
        if is_picture(source := source_of(prediction.image)):
            self._upright = upright_affine(Path(source), bool(prediction.image.meta.get(ROWS_FIRST_KEY)))
        names = [DISAGREEMENT] if isinstance(prediction, OpinionPrediction) else VARIANCES
        opinions = prediction.opinions if isinstance(prediction, OpinionPrediction) else {}
        self._opinions = {value: own.voxels[own.values > 0.5] for value, own in opinions.items()}
        maps = {name: map_ for name in names if (map_ := prediction.map(name)) is not None}
        self._maps = {name: _summed(volumes_of(map_)) for name, map_ in maps.items()}
        # The kind of its maps decides their colour bar.
        self.scale = next((str(map_.meta[KIND_KEY]) for map_ in maps.values()), "")

    @property
    def is_flat(self) -> bool:
        return self.prediction.surface is None and min(self.shape) == 1

    def most_doubtful(self, focuses: Sequence[tuple[Region, Focus]] = ()) -> list[DoubtfulSlice]:
        """Return up to two slices: through the ``focuses`` of some structures, and then where the doubt is greatest.

        Without maps, that is where the most is marked.
        """
        if self.prediction.surface:
            return self._of_surface(self.prediction.surface)
        structures = {region.value: region.voxels for region in self.prediction.regions}
        truths = [list(truth.voxels.values()) for truth in self.truths]
        total = sum(self._maps.values(), np.zeros((1, 1, 1), dtype=np.float32))
        doubtful = np.flatnonzero(total > NOTABLE * total.max())
        true_voxels = [voxels for rater in truths for voxels in rater]
        doubt = self._sections([doubtful], total.reshape(-1)[doubtful])
        if not any(map(len, structures.values())) and any(map(len, true_voxels)):
            doubt = self._sections(true_voxels)
        elif not len(doubtful):
            doubt = self._sections(structures.values())
        cuts: dict[tuple[int, int], tuple[Region, Focus] | None] = {}
        for region, focus in focuses:
            cuts.setdefault(self._cut_through(focus), (region, focus))
        for index in _most_doubtful(doubt):
            if all(axis != self.axis or abs(index - other) > 1 for axis, other in cuts):
                cuts[self.axis, index] = None
        slices = []
        for cut, pointed in list(cuts.items())[:_NUM_SLICES]:
            shown = [self._in_slice(voxels, *cut) for voxels in (doubtful, *structures.values(), *true_voxels)]
            shown += [self._places(pointed[0].voxels), np.array([pointed[1].index])] if pointed else []
            plane = self._whole(*cut).around(np.vstack(shown))
            slices.append(self._drawn(plane, structures, truths, self._maps, pointed[1] if pointed else None))
        return slices

    def close_up(self, region: Region, focus: Focus | None = None, is_whole: bool = False) -> DoubtfulSlice | None:
        """Return a slice with one structure alone, or None if neither it nor its truth is anywhere.

        Args:
            focus: by default the slice is that in which it is most wrong, most doubtful, or else widest.
            is_whole: whether to show all of the slice, as a wrong side needs.
        """
        truths = [[truth.voxels.get(region.value, joined(()))] for truth in self.truths]
        true_voxels = [voxels for (voxels,) in truths]
        if not (focus or any(map(len, (region.voxels, *true_voxels)))):
            return None
        cut = self._cut_through(focus) if focus else (self.axis, self._worst_slice(region.voxels, true_voxels))
        opinion = self._opinions.get(region.value, joined(()))
        shown = [self._in_slice(voxels, *cut) for voxels in (region.voxels, opinion, *true_voxels)]
        shown += [self._places(region.voxels), np.array([focus.index])] if focus else []
        plane = self._whole(*cut).around(np.zeros((0, 3)) if is_whole else np.vstack(shown), _MIN_CONTEXT)
        drawn = self._drawn(plane, {region.value: region.voxels}, truths, self._maps, focus)
        if not isinstance(self.prediction, OpinionPrediction):
            return drawn
        # The case's map would show the disputes about its neighbours too.
        theirs = self.prediction.opinions[region.value]
        disagreement = np.abs(self._painted(plane, theirs.voxels, theirs.values) - self._mask(plane, region.voxels))
        return replace(drawn, maps={DISAGREEMENT: disagreement})

    def of_lesion(self, lesion: Region) -> DoubtfulSlice:
        """Return the slice through the listed place of a lesion or a candidate, with it alone and with no maps."""
        assert lesion.place
        cut = self._cut_through(Focus(lesion.place.index))
        plane = self._whole(*cut).around(self._in_slice(lesion.voxels, *cut), _MIN_CONTEXT)
        truths = [[truth.voxels.get(lesion.value, joined(()))] for truth in self.truths]
        return self._drawn(plane, {lesion.value: lesion.voxels}, truths, {})

    def _worst_slice(self, voxels: np.ndarray, true_voxels: Sequence[np.ndarray]) -> int:
        """Return the worst of the slices that hold a good part of a structure or, if it was not found, of its truth."""
        sections = self._sections([voxels] if len(voxels) else true_voxels)
        wrong = self._sections(np.setxor1d(voxels, own, assume_unique=True) for own in true_voxels)
        doubt = self._sections([voxels], sum((map_.reshape(-1)[voxels] for map_ in self._maps.values()), 0.0 * voxels))
        worth = next((own for own in (wrong, doubt) if own.any()), sections)
        return int(np.where(sections >= sections.max() / 10, worth, -1).argmax())

    def _cut_through(self, focus: Focus) -> tuple[int, int]:
        """Return the axis and the index of the slice that shows a focus. If the usual cannot, a coronal one does."""
        axis = self.axis
        if focus.axis == axis and min(self.shape) > 1:
            world = io_orientation(self.affine)[:, 0].astype(int).tolist()
            axis = world.index(1 if world[axis] != 1 else 2)
        return axis, int(focus.index[axis])

    def _whole(self, axis: int, index: int) -> Plane:
        return Plane.whole(self.shape, self.affine, axis, index, self._upright)

    def _places(self, voxels: np.ndarray) -> np.ndarray:
        return np.transpose(np.unravel_index(voxels, self.shape))

    def _slice_of(self, voxels: np.ndarray, axis: int) -> np.ndarray:
        return voxels // math.prod(self.shape[axis + 1 :]) % self.shape[axis]

    def _in_slice(self, voxels: np.ndarray, axis: int, index: int) -> np.ndarray:
        """Return the indices (N, 3) of those flat indices that lie in one slice."""
        return self._places(voxels[self._slice_of(voxels, axis) == index])

    def _sections(self, parts: Iterable[np.ndarray], weights: np.ndarray | None = None) -> np.ndarray:
        """Return how many voxels of some sets each of the usual slices holds, or their summed weights."""
        count = self.shape[self.axis]
        return sum(
            (np.bincount(self._slice_of(voxels, self.axis), weights, count) for voxels in parts), np.zeros(count)
        )

    def _drawn(
        self,
        plane: Plane,
        structures: Mapping[int, np.ndarray],
        truths: Sequence[Sequence[np.ndarray]],
        maps: Mapping[str, np.ndarray],
        focus: Focus | None = None,
    ) -> DoubtfulSlice:
        masks = {value: self._mask(plane, voxels) for value, voxels in structures.items()}
        anatomy = self._anatomy(plane)
        return DoubtfulSlice(
            plane,
            in_ct_window(anatomy, list(masks.values())) if self._is_ct else anatomy,
            outlines={value: _rings(plane, mask) for value, mask in masks.items() if mask.any()},
            truths=[[ring for own in rater for ring in _rings(plane, self._mask(plane, own))] for rater in truths],
            opinions={
                value: _rings(plane, self._mask(plane, self._opinions[value])) for value in masks if self._opinions
            },
            maps={name: plane.picture(volume) for name, volume in maps.items()},
            mark=plane.in_pixels(np.array(focus.index)) * plane.pixel_mm if focus else None,
        )

    def _mask(self, plane: Plane, voxels: np.ndarray) -> np.ndarray:
        """Return which of a plane's pixels are among some voxels."""
        return self._painted(plane, voxels, np.ones(len(voxels), dtype=bool))

    def _painted(self, plane: Plane, voxels: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return a plane's picture that has these values at these flat indices, and 0 elsewhere."""
        picture = np.zeros(tuple(map(len, plane.voxels)), dtype=values.dtype)
        is_here = self._slice_of(voxels, plane.axis) == plane.index
        pixels = np.floor(plane.in_pixels(self._places(voxels[is_here]))).astype(int)[:, ::-1]
        is_shown = ((pixels >= 0) & (pixels < picture.shape)).all(axis=1)
        picture[tuple(pixels[is_shown].T)] = values[is_here][is_shown]
        return picture

    @cached_property
    def _is_ct(self) -> bool:
        return self._picture is None and is_in_hounsfield_units(self._image)

    @cached_property
    def _image(self) -> np.ndarray:
        """The first channel (X, Y, Z) of the image."""
        return volumes_of(self.prediction.image)[0]

    def _anatomy(self, plane: Plane) -> np.ndarray:
        if self._picture is not None:
            colours = [plane.picture(colour, beyond=np.nan) for colour in self._picture]
            return np.dstack(colours) if len(colours) == 3 else colours[0]
        return plane.picture(self._image, affine_of(self.prediction.image), np.nan)

    @cached_property
    def _picture(self) -> np.ndarray | None:
        """A picture comes from its file, since the preprocessing may have shrunk it and changed its colours."""
        image = self.prediction.image
        if not (is_picture(source := source_of(image)) and Path(source).is_file()):
            return None
        stored = volumes_of(read_plane([source]))
        stored = stored.swapaxes(1, 2) if image.meta.get(ROWS_FIRST_KEY) else stored
        return stored if stored.shape[1:] == self.shape else None

    def _of_surface(self, surface: PlacedSurface) -> list[DoubtfulSlice]:
        """Show contours, or a mesh's outline, with the regions of the vertices in the slice. A mesh's are lines."""
        total, filled = (
            surface.result.total,
            dict(zip(surface.label_values, map(np.flatnonzero, surface.fill()), strict=True)),
        )
        truths = [
            list(map(np.flatnonzero, truth.surface.masks) if truth.surface else truth.voxels.values())
            for truth in self.truths
        ]
        points, vertices = surface.to_world(total.mean)[surface.present], surface.to_voxels(total.mean)[surface.present]
        covariances = (surface.axes @ _calibrated_covariances(surface).numpy() @ surface.axes.T)[surface.present]
        axis = self.axis if surface.dims == 3 else surface.slice_axis
        slice_of_vertex, count = vertices[..., axis].round().astype(int), surface.shape[axis]
        doubt = np.bincount(slice_of_vertex.clip(0, count - 1).ravel(), np.einsum("...ii", covariances).ravel(), count)
        radius = surface.calibration.radius(0.95, 2 if surface.dims == 2 else 1)
        to_voxels = np.linalg.inv(surface.affine[:3, :3])
        reaches = radius * np.sqrt(np.einsum("ij,...jk,ik->...i", to_voxels, covariances, to_voxels).clip(min=0))
        slices, size = [], max(surface.shape)
        for index in _most_doubtful(doubt):
            here = slice_of_vertex == index
            # Regions that reached beyond the picture would make the least certain slice look the surest.
            shown = [vertices[here] - reaches[here], vertices[here] + reaches[here]]
            shown += [self._in_slice(voxels, axis, index) for own in (filled.values(), *truths) for voxels in own]
            # No larger than some times the image, however wild they are.
            plane = self._whole(axis, index).around(np.vstack(shown).clip(-size, 2 * size))
            centres = plane.project(points[here])[:, :2]
            turn = (plane.project(np.eye(3)) - plane.project(np.zeros(3)))[:, :2]
            ellipses, drawn = (
                Ellipses(centres, turn.T @ covariances[here] @ turn, radius),
                self._drawn(plane, filled, truths, {}),
            )
            if surface.dims == 2 and len(centres):
                parts = zip(surface.label_values, surface.parts.values(), strict=True)
                drawn = replace(drawn, outlines={value: [centres[part]] for value, part in parts})
                ellipses = replace(ellipses, centres=centres[::3], covariances=ellipses.covariances[::3])
            slices.append(replace(drawn, ellipses=ellipses))
        return slices


def _rings(plane: Plane, mask: np.ndarray) -> Rings:
    """Return the lines around a mask of a plane's pixels."""
    lines = [shapely.linestrings(ring) for ring in outline_rings(mask)] if mask.any() else []
    simpler = (shapely.get_coordinates(line.simplify(0.2, preserve_topology=False)) for line in lines)
    return [(ring[:, ::-1] + 0.5) * plane.pixel_mm for ring in simpler]


def _calibrated_covariances(surface: PlacedSurface) -> torch.Tensor:
    """Return those (B, V, D, D) of the vertices. A mesh's errors are measured along its normals alone."""
    total = surface.result.total
    if surface.dims == 2:
        return total.vertex_covariance()
    normals = vertex_normals(total.mean, surface.cells)
    steps = normals * total.std_along(normals)[..., None]
    return steps[..., None] * steps[..., None, :]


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

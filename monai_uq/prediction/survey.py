"""The few plain measurements of each structure from which its findings follow. They need no model and no label."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes

from monai_uq.base.grid import SizeName
from monai_uq.base.regions import Region, joined
from monai_uq.base.voxel_runs import VoxelRuns
from monai_uq.io.anatomy import is_heart_part, is_scattered, usual_pieces
from monai_uq.io.input_grid import affine_of
from monai_uq.prediction.intensities import Intensities, Look
from monai_uq.prediction.prediction import Prediction

# A piece counts if it has this share of its structure, or the lesser one and lies so far from the largest.
_MIN_PIECE, _MIN_FAR_PIECE, _FAR_MM = 0.02, 0.002, 20
# Breathing shifts the slices of a short-axis stack, so that a small end slice may come loose.
_MIN_PIECE_IN_STACK = 0.05
_MAX_MISSING_SLICES = 3
# So far inside the field of view, an organ that only grazes its edge is much wider than at the edge.
_TAPER_MM, _TUBE_TAPER = 10, 0.7
# A section at the edge of the field of view, over the widest. A ball that is cut so has lost less than 1%.
_MIN_CONTACT = 0.1
# A section of this share is wide, however few the slices. Otherwise it must exceed a whole ball's by a margin.
_WIDE_SECTION, _BEYOND_A_BALL = 0.5, 0.05
_THIN_MM = 2
_MAX_STACK_SLICES, _MAX_HEART_MM = 24, 110


@dataclass(frozen=True)
class Contact:
    """Where a structure reaches one face of the field of view.

    Attributes:
        axis: of the grid, across that face.
        is_upper: whether the face has the highest index.
        is_deep: whether it does more than graze the face.
        share: its section there, over its widest section along that axis.
        opposite_share: its section at its other end, over the widest.
        held: the share of its voxels that lie in the pieces which reach the face.
        index: a voxel of it there.
    """

    axis: int
    is_upper: bool
    is_deep: bool
    share: float
    opposite_share: float
    held: float
    index: list[int]


@dataclass(frozen=True)
class End:
    """The first or, if ``is_upper``, the last slice across an ``axis`` that holds a structure.

    Attributes:
        share: its section there, over its widest section along that axis.
        index: a voxel of it there.
    """

    axis: int
    is_upper: bool
    share: float
    index: list[int]


@dataclass(frozen=True)
class Gap:
    """A few slices that hold nothing of a structure, between two that hold it at the same place.

    Attributes:
        first, count: the empty slices across ``axis``.
        num_voxels: in the smaller of the two sections beside the gap.
        share: that section over the widest.
        overlap: the Dice between the two sections.
        index: a voxel in the gap.
    """

    axis: int
    first: int
    count: int
    num_voxels: int
    share: float
    overlap: float
    index: list[int]

    @property
    def is_abrupt(self) -> bool:
        """Whether two like sections face each other. Things that merely lie close together do so with their tips."""
        return self.share >= 0.3 and self.overlap >= 0.6 and self.num_voxels >= 20


@dataclass(frozen=True)
class StructureSurvey:
    """The measurements of one structure that was found. Places and lengths are in RAS mm, or else in pixels.

    Attributes:
        size: as the tables give it.
        radius: the root mean square distance of its voxels from its ``centre``.
        lengths: along the grid's axes.
        num_pieces: those that are no mere specks. Those that leave the field of view through one face count as one,
            since they may be joined beyond it.
        largest_share: of its voxels, in its largest piece.
        stray_index: a voxel of the second largest piece, if there is one.
        gap: the one that looks most like a missing slice.
        ends, look: empty and None unless it is to be compared with others.
    """

    size: float
    centre: list[float]
    radius: float
    lengths: list[float]
    num_pieces: int
    largest_share: float
    stray_index: list[int] | None
    contacts: list[Contact]
    gap: Gap | None
    ends: list[End]
    look: Look | None


@dataclass(frozen=True)
class ScanSurvey:
    """The measurements of one prediction, as plain values that can be stored.

    Attributes:
        names: of all structures, found or not, by label value.
        found: by label value.
        affine: 4 x 4, of the label.
        view: along each axis, the first and the last index that holds image and no padding.
        is_oriented: whether its file says where left and right are.
        stack_axis: the axis across the slices, if it is a short-axis stack of a heart.
    """

    names: dict[int, str]
    found: dict[int, StructureSurvey]
    size_name: SizeName
    affine: list[list[float]]
    view: list[list[int]]
    is_oriented: bool
    stack_axis: int | None

    @property
    def is_flat(self) -> bool:
        return any(first == last for first, last in self.view)

    @property
    def field_mm(self) -> np.ndarray:
        """The lengths of the field of view along the grid's axes."""
        return (np.ptp(self.view, axis=1) + 1) * voxel_sizes(np.array(self.affine))

    def holds(self, point: np.ndarray, margins: np.ndarray | float = 0.0) -> bool:
        """Return whether a point lies in the field of view, by at least these margins along the world's axes."""
        to_index = np.linalg.inv(self.affine)
        index, spare = apply_affine(to_index, point), np.abs(to_index[:3, :3]) @ (margins * np.ones(3))
        firsts, lasts = np.transpose(self.view)
        return bool(((firsts == lasts) | ((index - spare >= firsts - 0.5) & (index + spare <= lasts + 0.5))).all())


def survey_of(prediction: Prediction, with_looks: bool = True) -> ScanSurvey:
    """Measure each structure of a prediction. Its intensities, ``with_looks``, only serve to compare it with others."""
    shape, affine, grid = (*prediction.shape, 1, 1)[:3], affine_of(prediction.frame), prediction.grid
    intensities = Intensities(prediction.image, shape, affine)
    view, stack_axis = intensities.field_of_view(), _stack_axis(prediction.regions, shape, voxel_sizes(affine))
    names = {region.value: region.name for region in prediction.regions}
    scan = ScanSurvey(names, {}, grid.size_name, affine.tolist(), view, grid.is_oriented, stack_axis)
    is_marked = np.zeros(math.prod(shape), dtype=bool)
    for region in prediction.regions if with_looks else ():
        is_marked[region.voxels] = True
    for region in prediction.regions:
        if len(region.voxels):
            look = intensities.look_of(region.voxels, is_marked) if with_looks else None
            scan.found[region.value] = _survey(region, shape, scan, look)
    return scan


def _survey(region: Region, shape: tuple[int, ...], scan: ScanSurvey, look: Look | None) -> StructureSurvey:
    runs, affine = VoxelRuns.of(region.voxels, shape), np.array(scan.affine)
    sections, pieces, spacing = [runs.sections(axis) for axis in range(3)], runs.pieces(), voxel_sizes(affine)
    largest_share, contacts = float(np.bincount(pieces, runs.lengths).max() / len(region.voxels)), []
    for axis, (first, last) in enumerate(scan.view):
        for face in (first, last):
            if first < last and sections[axis][face]:
                is_held = np.isin(pieces, pieces[runs.in_slice(axis, face)])
                held = float(runs.lengths[is_held].sum() / len(region.voxels))
                contact = _contact(runs, sections[axis], axis, face, face == last, spacing[axis], held)
                contacts.append(contact)
                if contact.is_deep and axis != scan.stack_axis and not scan.is_flat:
                    pieces[is_held] = pieces[is_held].min()
    counted = _pieces_that_count(runs, pieces, spacing, _MIN_PIECE if scan.stack_axis is None else _MIN_PIECE_IN_STACK)
    gaps = [gap for axis in range(3) for gap in _gaps(region.voxels, shape, sections[axis], axis)]
    centre = np.array([np.average(np.arange(len(own)), weights=own) for own in sections])
    variances = [
        np.average((np.arange(len(own)) - at) ** 2, weights=own) for own, at in zip(sections, centre, strict=True)
    ]
    return StructureSurvey(
        size=region.size,
        centre=apply_affine(affine, centre).tolist(),
        # A voxel has an extent of its own.
        radius=math.sqrt(np.add(variances, (np.array(shape) > 1) / 12) @ spacing**2),
        lengths=[float((np.ptp(np.flatnonzero(own)) + 1) * side) for own, side in zip(sections, spacing, strict=True)],
        num_pieces=len(counted),
        largest_share=largest_share,
        stray_index=_voxel_of(runs, pieces == counted[1]) if counted[1:] else None,
        contacts=contacts,
        gap=max(gaps, key=lambda gap: gap.num_voxels * (1 + gap.overlap), default=None),
        ends=[_end(runs, sections[axis], axis, is_upper) for axis in range(3) for is_upper in (False, True) if look],
        look=look,
    )


def _contact(
    runs: VoxelRuns, sections: np.ndarray, axis: int, face: int, is_upper: bool, spacing: float, held: float
) -> Contact:
    inwards = sections[face::-1] if is_upper else sections[face:]
    inwards = np.trim_zeros(inwards, "b") / sections.max()
    share, in_next = float(inwards[0]), float(inwards[1:2].sum())
    # A ball of as many slices that just fits in has these shares. With few slices they are large.
    depths = np.array([0.5, 1.5]).clip(max=len(inwards) / 2) / len(inwards)
    of_ball, of_ball_in_next = 4 * depths * (1 - depths) + _BEYOND_A_BALL
    is_wide = share >= min(max(_MIN_CONTACT, of_ball), _WIDE_SECTION)
    # A vessel or a bowel may be thin there, but does not narrow.
    is_tube = share >= max(_MIN_CONTACT / 5, _TUBE_TAPER * inwards[: 1 + math.ceil(_TAPER_MM / spacing)].max())
    # A network often shies away from the very last slice, and marks only a few voxels there.
    is_shied_from = spacing <= _THIN_MM and in_next >= max(_WIDE_SECTION, of_ball_in_next)
    index = _voxel_in_slice(runs, axis, face)
    return Contact(axis, is_upper, bool(is_wide or is_tube or is_shied_from), share, float(inwards[-1]), held, index)


def _end(runs: VoxelRuns, sections: np.ndarray, axis: int, is_upper: bool) -> End:
    at = int(np.flatnonzero(sections)[-1 if is_upper else 0])
    return End(axis, is_upper, float(sections[at] / sections.max()), _voxel_in_slice(runs, axis, at))


def _voxel_in_slice(runs: VoxelRuns, axis: int, at: int) -> list[int]:
    index = _voxel_of(runs, runs.in_slice(axis, at))
    index[axis] = at
    return index


def _voxel_of(runs: VoxelRuns, are_chosen: np.ndarray) -> list[int]:
    """Return the middle of the chosen run that lies nearest to the centre of them all."""
    middles = (runs.firsts + runs.lasts)[:, are_chosen] // 2
    return middles[:, np.square(middles - middles.mean(axis=1, keepdims=True)).sum(axis=0).argmin()].tolist()


def _pieces_that_count(runs: VoxelRuns, pieces: np.ndarray, spacing: np.ndarray, min_share: float) -> list[int]:
    """Return the numbers of the pieces that are no mere specks beside the largest, by falling size."""
    shares = np.bincount(pieces, runs.lengths) / runs.lengths.sum()
    if len(shares) == 1:
        return [0]
    is_main, firsts, lasts = pieces == shares.argmax(), runs.firsts, runs.lasts
    low, high = firsts[:, is_main].min(axis=1, keepdims=True), lasts[:, is_main].max(axis=1, keepdims=True)
    beyond = np.maximum(low - lasts, firsts - high).clip(min=0) * spacing[:, None]
    is_far = np.bincount(pieces, np.linalg.norm(beyond, axis=0) < _FAR_MM) == 0
    counts = shares >= np.where(is_far, _MIN_FAR_PIECE, min_share)
    # Crumbs that are many make fragments too.
    counts |= shares >= (np.sort(shares)[-2] if shares[~counts].sum() >= min_share else shares.max())
    return [int(piece) for piece in np.argsort(-shares, kind="stable") if counts[piece] and shares[piece]]


def _gaps(voxels: np.ndarray, shape: tuple[int, ...], sections: np.ndarray, axis: int) -> list[Gap]:
    """Return the gaps with the widest flanks across one axis."""
    filled = np.flatnonzero(sections)
    flanks = [(a, b) for a, b in pairwise(filled) if 1 < b - a <= _MAX_MISSING_SLICES + 1]
    if not flanks or min(shape) == 1:
        return []
    stride, gaps = math.prod(shape[axis + 1 :]), []
    slice_of_voxel = voxels // stride % shape[axis]
    for before, after in sorted(flanks, key=lambda pair: -sections[list(pair)].min())[:2]:
        # Both sections are moved into the first empty slice.
        moved = [voxels[slice_of_voxel == own] + (before + 1 - own) * stride for own in (before, after)]
        places = [np.array(np.unravel_index(own, shape)) for own in moved]
        low, high = np.max([own.min(axis=1) for own in places], 0), np.min([own.max(axis=1) for own in places], 0)
        if (low <= high).all():
            smaller, shared = min(map(len, moved)), len(np.intersect1d(moved[0], moved[1], assume_unique=True))
            overlap, index = 2 * shared / sum(map(len, moved)), ((low + high) // 2).tolist()
            gaps.append(
                Gap(axis, index[axis], int(after - before - 1), smaller, smaller / int(sections.max()), overlap, index)
            )
    return gaps


def _stack_axis(regions: Sequence[Region], shape: tuple[int, ...], spacing: np.ndarray) -> int | None:
    """Tell a short-axis stack by its few slices, and by its structures' names or else by their fitting in a heart."""
    axis, names = int(np.argmin(shape)), [region.name for region in regions]
    if not 1 < shape[axis] <= _MAX_STACK_SLICES:
        return None
    if any(map(is_heart_part, names)):
        return axis
    if spacing[axis] < 2.5 * np.delete(spacing, axis).max() or any(
        usual_pieces(name) or is_scattered(name) for name in names
    ):
        return None
    voxels = joined(region.voxels for region in regions)
    if not len(voxels):
        return None
    # Stray pieces are left out.
    lows, highs = np.percentile(np.unravel_index(voxels, shape), [10, 90], axis=1)
    return axis if np.delete((highs - lows) * spacing, axis).max() <= _MAX_HEART_MM else None

"""Where the view goes for a case, a structure or a lesion."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Mask
from monai_uq.io.tables import Cells
from monai_uq.runs.columns import number_in
from monai_uq.viewer.boxes import bounds_of, corner_of, middle_of, shape_of
from monai_uq.viewer.case import OpenCase
from monai_uq.viewer.descriptions import rank_of_structure
from monai_uq.viewer.places import doubtful_places, notable_voxels

_MAX_PLACES_WITHOUT_DOUBT = 8


@dataclass(frozen=True)
class View:
    """What the page shows of something that the reader has chosen.

    Attributes:
        voxel: for the crosshair, or None if there is nowhere to go.
        middle: the indices of the middle of what must be in sight.
        extent: its longest side, in units of the grid's finest.
        remark: why the view goes there, if that is not plain.
    """

    voxel: list[int] | None
    middle: list[float] | None = None
    extent: float = 0.0
    remark: str = ""


def places_of(case: OpenCase) -> list[list[int]]:
    """Return the voxels to look at, the most doubtful first, or without doubt one in each large structure."""
    rows = sorted(case.run.structure_rows[case.name], key=rank_of_structure)
    # An audit has named the places of its structures. Any other run's findings count only where there is no map.
    is_led_by_tables = case.scale == "disagreement" or not (case.maps or case.ellipses)
    listed = [voxel for row in rows if is_led_by_tables and (voxel := _listed_voxel(case, row))]
    places = listed + [place for place in doubtful_places(*_doubt(case), case.grid.spacing) if place not in listed]
    largest = sorted(case.label.masks, key=lambda mask: -mask.inside.size)[:_MAX_PLACES_WITHOUT_DOUBT]
    return places or [middle_of(mask) for mask in largest] or [[size // 2 for size in case.grid.shape]]


def view_of_structure(case: OpenCase, structure: str) -> View:
    """Return the view of a structure at its finding or its most doubtful voxel, or of where it might be."""
    values = case.values_in(structure)
    masks = [mask for mask in case.label.masks if mask.value in values]
    rows = (row for row in case.run.structure_rows[case.name] if row["structure"] == structure)
    listed = _listed_voxel(case, next(rows, {}))
    if not masks:
        return View(listed) if listed else _view_of_absent(case, structure)
    parts = [_doubt_within(case, mask) for mask in masks]
    voxels, doubts = (np.concatenate(part) for part in zip(*parts, strict=True))
    doubtful = next(iter(doubtful_places(voxels, doubts, case.grid.spacing, 1)), None)
    return view_of(case, masks, listed or doubtful)


def view_of_lesion(case: OpenCase, number: int) -> View:
    if number not in case.lesions:
        raise InputError(f"{case.name}: has no lesion {number}.")
    return view_of(case, [case.lesions[number]])


def view_of(case: OpenCase, masks: Sequence[Mask], voxel: list[int] | None = None, remark: str = "") -> View:
    """Return the view that holds some masks and a ``voxel``, which by default lies in the middle of the first."""
    voxel = voxel or middle_of(masks[0])
    box = bounds_of([*(mask.box for mask in masks), tuple(slice(index, index + 1) for index in voxel)])
    shape, spacing = np.array(shape_of(box)), case.grid.spacing
    return View(voxel, (corner_of(box) + (shape - 1) / 2).tolist(), (shape * spacing).max() / spacing.min(), remark)


def _view_of_absent(case: OpenCase, structure: str) -> View:
    values, overlays = case.values_in(structure), case.overlays
    absent = f"{structure} is not in the outline."

    def view_in(masks: list[Mask], source: str) -> View | None:
        own = [mask for mask in masks if mask.value in values]
        return view_of(case, own, remark=f"{absent} This is where {source} has it.") if own else None

    if view := view_in(case.model_label.masks, "the model"):
        return view
    if view := view_in(overlays.second_opinion, "the second opinion"):
        return view
    for outline in overlays.plausible_outlines:
        if view := view_in(outline.masks, outline.name.lower()):
            return view
    for value in case.structures_in(structure):
        if voxel := case.probabilities and case.notices.attempt(case.probabilities.likeliest, value):
            return View(voxel, remark=f"{absent} This is where the model finds it likeliest.")
    for truth in overlays.truths:
        if view := view_in(truth.masks, truth.name.lower().replace("truth", "the truth")):
            return view
    return View(None, remark=f"{absent} No saved map or outline of this case suggests a place for it.")


def _listed_voxel(case: OpenCase, row: Cells) -> list[int] | None:
    """Return the voxel that a row of ``structures.csv`` gives for its disagreement, or else for its finding."""
    for kind in ("disagreement", "finding"):
        voxel = [int(index) for axis in "ijk" if (index := number_in(row, f"{kind}_{axis}")) is not None]
        if len(voxel) == 3 and all(index in range(size) for index, size in zip(voxel, case.grid.shape, strict=True)):
            return voxel
    return None


def _doubt(case: OpenCase) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels (N, 3) that are worth a look, and the doubt in each."""
    if case.maps:
        return notable_voxels(reduce(np.add, case.maps.values()))
    if case.ellipses:
        voxels = case.ellipses.centres.round().astype(int).clip(0, np.array(case.grid.shape) - 1)
        return voxels, case.ellipses.doubts
    return np.zeros((0, 3), dtype=int), np.zeros(0)


def _doubt_within(case: OpenCase, mask: Mask) -> tuple[np.ndarray, np.ndarray]:
    if case.maps:
        voxels, doubts = notable_voxels(mask.inside * sum(values[mask.box] for values in case.maps.values()))
        return voxels + mask.corner, doubts
    voxels, doubts = _doubt(case)
    is_held = mask.holds(voxels)
    return voxels[is_held], doubts[is_held]

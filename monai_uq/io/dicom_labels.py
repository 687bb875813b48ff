"""Reading the structures of a DICOM Segmentation or an RT Structure Set onto the voxels of a scan."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from monai.data import MetaTensor
from monai.data.utils import orientation_ras_lps

from monai_uq.base.errors import InputError
from monai_uq.io.dicom import stack_at
from monai_uq.io.dicom_contours import list_contours, planes_of_contours
from monai_uq.io.dicom_drawings import (
    Drawing,
    Reference,
    check_one_image,
    check_places,
    drawn_on_scan,
    outlines_several_scans,
    references_in,
)
from monai_uq.io.dicom_frames import list_frames, planes_of_frames
from monai_uq.io.dicom_headers import DicomLabel, Slice, referenced_series
from monai_uq.io.dicom_tags import PIXELS, frame_tag, read_tags, reading_dicom
from monai_uq.io.images import PHASE_KEY, has_dicom_name, source_of
from monai_uq.io.slabs import Levels, Plane, voxels_of_planes


@dataclass(frozen=True)
class _Target:
    """The scan onto which a label is read.

    Attributes:
        affine: from its voxels to LPS mm.
        series: the slices of all its phases. It is empty for a scan that is no DICOM series.
        phase: the slices of its own phase, if that is known.
    """

    source: str
    shape: tuple[int, ...]
    affine: np.ndarray
    series: Sequence[Slice]
    phase: Sequence[Slice]

    @classmethod
    def of(cls, image: MetaTensor) -> "_Target":
        source, phases = source_of(image), []
        if has_dicom_name(source):
            with suppress(InputError, OSError):
                phases = stack_at(Path(source)).phases
        index = 0 if len(phases) == 1 else image.meta.get(PHASE_KEY)
        own = phases[int(index)] if phases and index is not None else []
        affine = np.asarray(orientation_ras_lps(image.affine.numpy()))
        return cls(source, tuple(image.shape[1:]), affine, [plane for phase in phases for plane in phase], own)

    def is_named_by(self, label: DicomLabel) -> bool:
        return any(plane.series in label.series for plane in self.series)


def read_dicom_structures(label: DicomLabel, numbers: Collection[int], image: MetaTensor) -> dict[int, np.ndarray]:
    """For each of these structures, its flat indices on the grid of ``image``.

    A structure is left out if it was drawn only on another series or phase, or is a line without a volume.
    """
    target = _Target.of(image)
    with reading_dicom(label.path):
        tags = read_tags(label.path)
        numbers = _in_space_of(target, label, numbers)
        if label.is_structure_set:
            planes, spacings = _read_contours(label, tags, numbers, target)
        else:
            planes, spacings = _read_frames(label, tags, numbers, target)
        voxels = {
            number: voxels_of_planes(own, target.shape, target.affine, spacings[number]) if own else np.zeros(0, int)
            for number, own in planes.items()
        }
    is_inside = [plane.lies_in(target.shape, target.affine) for own in planes.values() for plane in own]
    if is_inside and not any(is_inside) and not any(map(len, voxels.values())):
        raise InputError(
            f"{label.path}: lies outside its image {target.source} in world space. Give the series on which it "
            "was drawn."
        )
    return voxels


def images_drawn_on(label: DicomLabel) -> set[Reference]:
    """The images that any frame or contour of a file refers to."""
    with reading_dicom(label.path):
        tags = read_tags(label.path, PIXELS)
        contours = [one for region in tags.get("ROIContourSequence", ()) for one in region.get("ContourSequence", ())]
        images = set().union(*map(references_in, (*tags.get("PerFrameFunctionalGroupsSequence", ()), *contours)))
    # The first frame may be a file's only one, which as a slice has no frame number.
    return images | {(instance, None) for instance, frame in images if frame == 0}


def _in_space_of(target: _Target, label: DicomLabel, numbers: Collection[int]) -> set[int]:
    """The structures that lie in the scan's frame of reference. A converted scan no longer says which that is."""
    space = target.series[0].space if target.series else ""
    if space in label.spaces:
        return {number for number in numbers if label.space_of[number] in (space, "")}
    if space and label.spaces and not target.is_named_by(label):
        raise InputError(
            f"{label.path}: was drawn on another scan than {target.source}, with another frame of reference. "
            "Give the series on which it was drawn."
        )
    if len(label.spaces) > 1:
        raise outlines_several_scans(label)
    return set(numbers)


def _read_frames(
    label: DicomLabel, tags: pydicom.Dataset, numbers: set[int], target: _Target
) -> tuple[dict[int, list[Plane]], dict[int, float]]:
    """For each segment of a Segmentation, its planes, and the thickness in mm for which each stands."""
    all_frames = list_frames(label.path, tags, numbers)
    frames = drawn_on_scan(label, all_frames, target.series, target.phase)
    numbers = _without_others(numbers, all_frames, frames)
    by_place = defaultdict(list)
    for frame in frames:
        by_place[frame.number, *frame.point.round(1)].append(frame)
    for in_one_plane in by_place.values():
        check_one_image(label, in_one_plane)
    planes = planes_of_frames(label.path, tags, frames, numbers)
    if not frames:
        return planes, {}
    levels = Levels.of([frame.point for frame in frames], frames[0].steps, target.shape, target.affine)
    step = _step_of_frames(label, tags, frames[0].index, target, levels)
    if levels.are_parallel and target.series:
        check_places(label, _ends_of(frames), target.series, 0.75 * max(step, levels.slice_mm))
    return planes, dict.fromkeys(planes, step)


def _step_of_frames(label: DicomLabel, tags: pydicom.Dataset, frame: int, target: _Target, levels: Levels) -> float:
    """The thickness in mm for which each frame stands. Empty frames are left out, so the gaps alone do not tell it."""
    spacing, thickness = (_length(tags, frame, keyword) for keyword in ("SpacingBetweenSlices", "SliceThickness"))
    own_thicknesses = [levels.slice_mm]
    if target.is_named_by(label):
        # Slices may overlap, and writers copy their thickness.
        first = target.series[0]
        own_thicknesses.append(_length(read_tags(first.path, PIXELS), first.frame or 0, "SliceThickness"))
    if levels.lie_on_slices and thickness and np.isclose(thickness, own_thicknesses, rtol=0.01).any():
        return levels.slice_mm
    if spacing:
        step = min(spacing, levels.least_gap)
    else:
        step = levels.least_gap if levels.least_gap < 1.9 * thickness else thickness
    return max(step, levels.slice_mm) if levels.lie_on_slices else step or min(levels.least_gap, levels.slice_mm)


def _length(tags: pydicom.Dataset, frame: int, keyword: str) -> float:
    """A length in mm that a frame states, or 0."""
    return abs(float(frame_tag(tags, frame, keyword) or 0))


def _read_contours(
    label: DicomLabel, tags: pydicom.Dataset, numbers: set[int], target: _Target
) -> tuple[dict[int, list[Plane]], dict[int, float]]:
    """For each structure of an RT Structure Set, its planes, and the thickness in mm for which each stands."""
    all_contours = list_contours(label, tags, numbers)
    contours = drawn_on_scan(label, all_contours, target.series, target.phase)
    planes = planes_of_contours(label, tags, contours, _without_others(numbers, all_contours, contours), target.affine)
    levels = {
        number: Levels.of([plane.origin for plane in own], own[0].steps, target.shape, target.affine)
        for number, own in planes.items()
        if own
    }
    steps = {}
    for number, own in levels.items():
        if own.lie_on_slices and not _is_of_thicker_slices(label, tags, target, own, levels.values()):
            steps[number] = own.slice_mm
        else:
            # A structure of one or two planes takes the spacing that the others show.
            least_gap = min(other.least_gap for other in levels.values() if other.is_parallel_to(own))
            is_known = any(other.are_regular for other in levels.values() if other.is_parallel_to(own))
            step = least_gap if is_known or (least_gap < np.inf and not own.lie_on_slices) else own.slice_mm
            steps[number] = min(step, own.slice_mm) if own.are_parallel and target.is_named_by(label) else step
        if own.are_parallel and target.series:
            outlines = [contour for contour in contours if contour.number == number]
            check_places(label, _ends_of(outlines), target.series, 0.75 * own.slice_mm)
    return planes, steps


def _is_of_thicker_slices(
    label: DicomLabel, tags: pydicom.Dataset, target: _Target, own: Levels, structures: Collection[Levels]
) -> bool:
    """Whether contours that lie on a scan's slices were drawn on another series, whose slices lie farther apart.

    The file states no spacing, so the gaps of a sparse structure look the same. But it lists its series' images.
    """
    counts = [len(series.get("ContourImageSequence", ())) for series in referenced_series(tags)]
    if target.is_named_by(label) or own.num_slices in counts:
        return False
    is_other_series = bool(target.series and label.series)
    has_fewer_images = any(0 < count < own.num_slices for count in counts)
    return is_other_series or has_fewer_images or sum(levels.are_regular for levels in structures) > 1


def _without_others(numbers: set[int], drawings: Sequence[Drawing], kept: Sequence[Drawing]) -> set[int]:
    """The structures but those whose every drawing is another scan's. One without any drawing is empty."""
    return numbers - ({drawing.number for drawing in drawings} - {drawing.number for drawing in kept})


def _ends_of(drawings: Sequence[Drawing]) -> list[Drawing]:
    """The first and the last drawing of each structure. They show a shift or a reversal, and are quick to check."""
    firsts, lasts = ({one.number: one for one in order} for order in (drawings[::-1], drawings))
    return [*firsts.values(), *lasts.values()]

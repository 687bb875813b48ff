"""Reading the structures of a DICOM Segmentation or an RT Structure Set onto the voxels of a scan.

- A frame or contour fills its own slice, so slices without one stay empty. On a scan with thinner slices, it fills the
  thickness of those on which it was drawn.
- Outlines of several series or phases each go to the images that they refer to. A NIfTI copy does not say which it is,
  and is refused.
- A fractional segment holds the voxels above half of the Maximum Fractional Value.
- A segment that is coded or labelled as background is no structure, and a coded side joins a segment's name.
- A contour within another, or a keyhole, is a hole, and a contour within a hole is an island. Contours that cross or
  are repeated are united, unless their type is CLOSEDPLANAR_XOR.
- A voxel whose centre lies on a contour belongs to it. A contour too small to hold a centre takes the voxel in which it
  lies. A marker, which has only points, is empty.
- A file whose tags contradict its data is refused.
"""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import pydicom
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.io.dicom import stack_at
from monai_uq.io.dicom_contours import list_contours, planes_of_contours
from monai_uq.io.dicom_drawings import Reference, TargetScan, check_one_image, outlines_several_scans, references_in
from monai_uq.io.dicom_frames import list_frames, planes_of_frames
from monai_uq.io.dicom_headers import DicomLabel, referenced_series
from monai_uq.io.dicom_tags import PIXELS, frame_number, read_tags, reading_dicom
from monai_uq.io.formats import RAS_TO_LPS
from monai_uq.io.images import PHASE_KEY, has_dicom_name, source_of
from monai_uq.io.slabs import Levels, Plane, voxels_of_planes


def read_dicom_structures(label: DicomLabel, numbers: Collection[int], image: MetaTensor) -> dict[int, np.ndarray]:
    """Return for each of these structures its flat indices on the grid of ``image``.

    A structure is left out if it was drawn only on another series or phase, or is a line without a volume.
    """
    target = _target_of(image)
    with reading_dicom(label.path):
        tags = read_tags(label.path)
        numbers = _in_space_of(target, source_of(image), label, numbers)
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
            f"{label.path}: lies outside its image {source_of(image)} in world space. Give the series on which it "
            "was drawn."
        )
    return voxels


def images_drawn_on(label: DicomLabel) -> set[Reference]:
    """Return the images that any frame or contour of a file refers to."""
    with reading_dicom(label.path):
        tags = read_tags(label.path, PIXELS)
        contours = [one for region in tags.get("ROIContourSequence", ()) for one in region.get("ContourSequence", ())]
        images = set().union(*map(references_in, (*tags.get("PerFrameFunctionalGroupsSequence", ()), *contours)))
    # The first frame may be a file's only one, which as a slice has no frame number.
    return images | {(instance, None) for instance, frame in images if frame == 0}


def _target_of(image: MetaTensor) -> TargetScan:
    source, phases = source_of(image), []
    if has_dicom_name(source):
        with suppress(InputError, OSError):
            phases = stack_at(Path(source)).phases
    index = 0 if len(phases) == 1 else image.meta.get(PHASE_KEY)
    series = [plane for phase in phases for plane in phase]
    own = phases[int(index)] if phases and index is not None else []
    return TargetScan(tuple(image.shape[1:]), RAS_TO_LPS @ image.affine.numpy(), series, own)


def _in_space_of(target: TargetScan, source: str, label: DicomLabel, numbers: Collection[int]) -> set[int]:
    """Return the structures in the scan's frame of reference. A converted scan no longer says which that is."""
    space = target.series[0].space if target.series else ""
    if space in label.spaces:
        return {number for number in numbers if label.space_of[number] in (space, "")}
    if space and label.spaces and not target.is_named_by(label):
        raise InputError(
            f"{label.path}: was drawn on another scan than {source}, with another frame of reference. "
            "Give the series on which it was drawn."
        )
    if len(label.spaces) > 1:
        raise outlines_several_scans(label)
    return set(numbers)


def _read_frames(
    label: DicomLabel, tags: pydicom.Dataset, numbers: set[int], target: TargetScan
) -> tuple[dict[int, list[Plane]], dict[int, float]]:
    """Return for each segment of a Segmentation its planes, and the thickness in mm for which each stands."""
    frames, numbers = target.own_drawings(label, list_frames(label.path, tags, numbers), numbers)
    by_place = defaultdict(list)
    for frame in frames:
        by_place[(frame.number, *frame.point.round(1))].append(frame)
    for in_one_plane in by_place.values():
        check_one_image(label, in_one_plane)
    planes = planes_of_frames(label.path, tags, frames, numbers)
    if not frames:
        return planes, {}
    levels = Levels.of([frame.point for frame in frames], frames[0].steps, target.shape, target.affine)
    step = _step_of_frames(label, tags, frames[0].index, target, levels)
    if levels.are_parallel:
        target.check_places(label, frames, max(step, levels.slice_mm))
    return planes, dict.fromkeys(planes, step)


def _step_of_frames(label: DicomLabel, tags: pydicom.Dataset, frame: int, target: TargetScan, levels: Levels) -> float:
    """Return the thickness in mm for which each frame stands. Empty frames are left out, so gaps do not tell it."""
    spacing, thickness = (abs(frame_number(tags, frame, name)) for name in ("SpacingBetweenSlices", "SliceThickness"))
    own_thicknesses = [levels.slice_mm]
    if target.is_named_by(label):
        # Slices may overlap, and writers copy their thickness.
        first = target.series[0]
        own_thicknesses.append(abs(frame_number(read_tags(first.path, PIXELS), first.frame or 0, "SliceThickness")))
    if levels.lie_on_slices and thickness and np.isclose(thickness, own_thicknesses, rtol=0.01).any():
        return levels.slice_mm
    if spacing:
        step = min(spacing, levels.least_gap)
    else:
        step = levels.least_gap if levels.least_gap < 1.9 * thickness else thickness
    return max(step, levels.slice_mm) if levels.lie_on_slices else step or min(levels.least_gap, levels.slice_mm)


def _read_contours(
    label: DicomLabel, tags: pydicom.Dataset, numbers: set[int], target: TargetScan
) -> tuple[dict[int, list[Plane]], dict[int, float]]:
    """Return for each structure of an RT Structure Set its planes, and the thickness in mm for which each stands."""
    contours, numbers = target.own_drawings(label, list_contours(label, tags, numbers), numbers)
    planes = planes_of_contours(label, tags, contours, numbers, target.affine)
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
            parallel = [other for other in levels.values() if other.is_parallel_to(own)]
            least_gap, is_known = min(one.least_gap for one in parallel), any(one.are_regular for one in parallel)
            step = least_gap if is_known or (least_gap < np.inf and not own.lie_on_slices) else own.slice_mm
            steps[number] = min(step, own.slice_mm) if own.are_parallel and target.is_named_by(label) else step
        if own.are_parallel:
            target.check_places(label, [contour for contour in contours if contour.number == number], own.slice_mm)
    return planes, steps


def _is_of_thicker_slices(
    label: DicomLabel, tags: pydicom.Dataset, target: TargetScan, own: Levels, structures: Collection[Levels]
) -> bool:
    """Return whether contours on a scan's slices were drawn on another series, whose slices lie farther apart.

    The file states no spacing, so the gaps of a sparse structure look the same. But it lists its series' images.
    """
    counts = [len(series.get("ContourImageSequence", ())) for series in referenced_series(tags)]
    if target.is_named_by(label) or own.num_slices in counts:
        return False
    is_other_series = bool(target.series and label.series)
    has_fewer_images = any(0 < count < own.num_slices for count in counts)
    return is_other_series or has_fewer_images or sum(levels.are_regular for levels in structures) > 1

"""Reading the structures of a DICOM Segmentation or an RT Structure Set."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import shapely
from monai.data import MetaTensor
from monai.data.utils import orientation_ras_lps
from scipy import ndimage

from monai_uq.base.errors import InputError
from monai_uq.io.dicom_files import series_at
from monai_uq.io.dicom_headers import DicomLabel
from monai_uq.io.dicom_tags import PIXELS, count_frames, frame_place, frame_tag, read_tags, reading_dicom, stored_pixels
from monai_uq.io.images import has_dicom_name, source_of
from monai_uq.io.limits import check_voxel_count
from monai_uq.io.slabs import SAME_PLANE_MM, Plane, voxels_of_planes

# Some programs draw a contour through the centres of its outermost voxels, which then belong to it.
_ON_THE_CONTOUR_MM = 0.01


def read_dicom_structures(label: DicomLabel, numbers: Collection[int], image: MetaTensor) -> dict[int, np.ndarray]:
    """For each of these structures, its flat indices on the grid of ``image``."""
    _require_same_space(label, image)
    shape, affine = tuple(image.shape[1:]), np.asarray(orientation_ras_lps(image.affine.numpy()))
    with reading_dicom(label.path):
        tags = read_tags(label.path)
        if label.is_structure_set:
            planes, distances = _contour_planes(label, tags, numbers, affine), []
        else:
            planes = _segment_planes(label.path, tags, numbers)
            distances = [
                abs(float(frame_tag(tags, 0, name) or 0)) for name in ("SpacingBetweenSlices", "SliceThickness")
            ]
        voxels = {number: voxels_of_planes(planes.get(number, ()), shape, affine, *distances) for number in numbers}
    is_inside = [plane.lies_in(shape, affine) for own in planes.values() for plane in own]
    if is_inside and not any(is_inside) and not any(map(len, voxels.values())):
        raise InputError(
            f"{label.path}: lies outside its image {source_of(image)} in world space. Give the series on which it "
            "was drawn."
        )
    return voxels


def images_drawn_on(label: DicomLabel) -> set[tuple[str, int | None]]:
    """The UID of each image that a frame or contour refers to, and the frame from 0 in an enhanced one."""
    with reading_dicom(label.path):
        tags = read_tags(label.path, PIXELS)
        references = [
            reference
            for groups in tags.get("PerFrameFunctionalGroupsSequence", ())
            for derivation in groups.get("DerivationImageSequence", ())
            for reference in derivation.get("SourceImageSequence", ())
        ] + [
            reference
            for region in tags.get("ROIContourSequence", ())
            for contour in region.get("ContourSequence", ())
            for reference in contour.get("ContourImageSequence", ())
        ]
        return {
            (str(reference.ReferencedSOPInstanceUID), int(number) - 1 if number else None)
            for reference in references
            for number in np.atleast_1d(reference.get("ReferencedFrameNumber") or 0)
        }


def _require_same_space(label: DicomLabel, image: MetaTensor) -> None:
    """An image that was converted to another format no longer says whose it is."""
    first = None
    if has_dicom_name(source_of(image)):
        with suppress(InputError, OSError):
            first = series_at(Path(source_of(image)))[0]
    if first and first.space and label.spaces and first.space not in label.spaces and first.series not in label.series:
        raise InputError(
            f"{label.path}: was drawn on another scan than {source_of(image)}, with another frame of reference. "
            "Give the series on which it was drawn."
        )


def _segment_planes(path: Path, tags: pydicom.Dataset, numbers: Collection[int]) -> dict[int, list[Plane]]:
    check_voxel_count(path, (tags.Columns, tags.Rows))
    # A fractional segment holds the voxels that are more likely in it than not.
    threshold = int(tags.get("MaximumFractionalValue") or 1) // 2
    planes = defaultdict(list)
    for frame, pixels in enumerate(_frames_of(path, tags)):
        if tags.SegmentationType == "LABELMAP":
            label = pixels.astype(np.int32)
            masks = {number: label == number for number in np.unique(label).tolist() if number in numbers}
        else:
            number = int(frame_tag(tags, frame, "ReferencedSegmentNumber"))
            masks = {number: pixels > threshold} if number in numbers else {}
        for number, mask in masks.items():
            for rows, columns in ndimage.find_objects(mask.view(np.uint8)):
                origin, steps = frame_place(tags, frame)
                box = mask[rows, columns].T.copy()
                bounds = np.array([(0, 0), box.shape]) - 0.501
                corner = origin + np.array([columns.start, rows.start]) @ steps
                planes[number].append(Plane(corner, steps, bounds, partial(_at_nearest_pixels, box)))
    return planes


def _frames_of(path: Path, tags: pydicom.Dataset) -> Iterator[np.ndarray]:
    """Bits are unpacked a frame at a time, since those of a whole body would take gigabytes."""
    if tags.BitsAllocated != 1 or tags.file_meta.TransferSyntaxUID.is_compressed:
        yield from stored_pixels(path, tags)
        return
    packed, size = np.frombuffer(tags.PixelData, dtype=np.uint8), tags.Rows * tags.Columns
    for frame in range(count_frames(tags)):
        start, skipped = divmod(frame * size, 8)
        bits = np.unpackbits(packed[start : start + size // 8 + 2], bitorder="little")
        yield bits[skipped : skipped + size].reshape(tags.Rows, tags.Columns)


def _at_nearest_pixels(mask: np.ndarray, places: np.ndarray) -> np.ndarray:
    return mask[tuple(np.floor(places + 0.501).astype(int).clip(0, np.array(mask.shape) - 1).T)]


def _contour_planes(
    label: DicomLabel, tags: pydicom.Dataset, numbers: Collection[int], affine: np.ndarray
) -> dict[int, list[Plane]]:
    planes = {}
    for region in tags.ROIContourSequence:
        number = int(region.ReferencedROINumber)
        closed = [
            _points_of(contour)
            for contour in region.get("ContourSequence", ())
            if number in numbers and contour.ContourGeometricType.startswith("CLOSED")
        ]
        contours = [points for points in closed if len(points) > 2]
        if not contours:
            continue
        axes = _axes_of(contours, affine)
        if axes is None:
            raise InputError(
                f"{label.path}: the contours of {label.names[number]!r} do not lie in parallel planes. Export it as "
                "a DICOM Segmentation."
            )
        planes[number] = list(_filled(contours, axes))
    return planes


def _points_of(contour: pydicom.Dataset) -> np.ndarray:
    """(N, 3). Text that pydicom has not yet parsed is parsed at once, in a tenth of its time."""
    stored = contour.get_item("ContourData").value
    numbers = stored.strip(b"\0 ").split(b"\\") if isinstance(stored, bytes) else list(stored)
    return np.array(numbers, dtype=float).reshape(-1, 3)


def _axes_of(contours: list[np.ndarray], affine: np.ndarray) -> np.ndarray | None:
    """(3, 3): two unit vectors in the contours' planes, and their normal. Most lie in the slices of the image."""
    widest = max(contours, key=lambda points: np.ptp(points, axis=0).sum())
    for spanning in (*(affine[:3, pair].T for pair in ([0, 1], [0, 2], [1, 2])), widest - widest.mean(axis=0)):
        axes = np.linalg.svd(spanning)[2]
        if all(np.ptp(points @ axes[2]) < 2 * SAME_PLANE_MM for points in contours):
            return axes
    return None


def _filled(contours: list[np.ndarray], axes: np.ndarray) -> Iterator[Plane]:
    contours = sorted(contours, key=lambda points: points.mean(axis=0) @ axes[2])
    levels = np.array([points.mean(axis=0) @ axes[2] for points in contours])
    for group in np.split(np.arange(len(contours)), 1 + np.flatnonzero(np.diff(levels) > SAME_PLANE_MM)):
        rings = [contours[index] @ axes[:2].T for index in group]
        corners = np.concatenate(rings)
        bounds = np.array([corners.min(axis=0) - _ON_THE_CONTOUR_MM, corners.max(axis=0) + _ON_THE_CONTOUR_MM])
        yield Plane(levels[group].mean() * axes[2], axes[:2], bounds, _inside_of(rings))


def _inside_of(rings: list[np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    def contains(places: np.ndarray) -> np.ndarray:
        # A contour within another is a hole.
        inside = np.logical_xor.reduce([shapely.contains_xy(shapely.Polygon(ring), places) for ring in rings])
        lines = shapely.MultiLineString([[*ring, ring[0]] for ring in rings])
        return inside | shapely.contains_xy(lines.buffer(_ON_THE_CONTOUR_MM, quad_segs=2), places)

    return contains

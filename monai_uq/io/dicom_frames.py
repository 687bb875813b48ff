"""The frames of a DICOM Segmentation as planes. Its pixels are checked against what its tags say of them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
from scipy import ndimage

from monai_uq.base.errors import InputError
from monai_uq.io.dicom_drawings import Drawing
from monai_uq.io.dicom_segments import coded_side, is_background, segment_labels, structure_segments
from monai_uq.io.dicom_tags import contradiction, count_frames, frame_numbers, frame_place, stored_pixels
from monai_uq.io.limits import check_voxel_count
from monai_uq.io.slabs import Plane
from monai_uq.io.structure_names import side_and_rest


@dataclass(frozen=True, eq=False)
class Frame(Drawing):
    """A frame of a Segmentation, whose ``point`` is its first pixel.

    Attributes:
        index: its place in the file, from 0.
        steps: (2, 3), along a row and a column, in LPS mm.
    """

    index: int
    steps: np.ndarray


def list_frames(path: Path, tags: pydicom.Dataset, numbers: Collection[int]) -> list[Frame]:
    """Check the file's tags, and return the frames that may hold one of the segments with these ``numbers``."""
    check_voxel_count(path, (tags.Columns, tags.Rows))
    kind, groups = tags.get("SegmentationType"), tags.get("PerFrameFunctionalGroupsSequence", ())
    if kind not in ("BINARY", "FRACTIONAL", "LABELMAP"):
        raise InputError(f"{path}: is a Segmentation of the type {kind!r}, which is not read. Export a binary one.")
    if len(groups) != count_frames(tags):
        raise contradiction(path, f"it declares {count_frames(tags)} frames, but gives the places of {len(groups)}")
    _check_length(path, tags)
    _check_segments(path, tags, numbers)
    described, frames = {int(segment.SegmentNumber) for segment in tags.SegmentSequence}, []
    for index, of_frame in enumerate(groups):
        stated = [] if kind == "LABELMAP" else frame_numbers(tags, index, "ReferencedSegmentNumber")
        number = int(stated[0]) if stated else None
        if kind != "LABELMAP" and number not in described:
            raise contradiction(path, f"frame {index + 1} is of the segment {number}, which it does not describe")
        if number is None or number in numbers:
            origin, steps = frame_place(tags, index)
            frames.append(Frame(number, origin, of_frame, index, steps))
    if any(np.abs(frame.steps - frames[0].steps).max() > 1e-3 for frame in frames):
        raise InputError(f"{path}: its frames differ in orientation or pixel size. Export a file for each series.")
    return frames


def planes_of_frames(
    path: Path, tags: pydicom.Dataset, frames: Sequence[Frame], numbers: Collection[int]
) -> dict[int, list[Plane]]:
    """Return for each segment with one of these ``numbers`` the planes of the ``frames`` in which it is not empty."""
    planes: dict[int, list[Plane]] = {number: [] for number in numbers}
    for frame, number, mask in _masks(path, tags, frames, numbers):
        for rows, columns in ndimage.find_objects(mask.view(np.uint8)):
            box = mask[rows, columns].T.copy()
            bounds = np.array([(0, 0), box.shape]) - 0.501
            corner = frame.point + np.array([columns.start, rows.start]) @ frame.steps
            planes[number].append(Plane(corner, frame.steps, bounds, partial(_at_nearest_pixels, box)))
    return planes


def _masks(
    path: Path, tags: pydicom.Dataset, frames: Sequence[Frame], numbers: Collection[int]
) -> Iterator[tuple[Frame, int, np.ndarray]]:
    """Yield each frame with the number and the mask (rows, columns) of each segment in it."""
    if tags.SegmentationType == "LABELMAP":
        known = {int(segment.SegmentNumber) for segment in tags.SegmentSequence} | {_background_value(path, tags)}
        for frame, pixels in zip(frames, _pixels_of(path, tags, frames), strict=True):
            values = set(np.unique(pixels).tolist())
            if not values <= known:
                raise contradiction(path, f"its pixels hold the value {min(values - known)}, which no segment has")
            yield from ((frame, number, pixels == number) for number in values if number in numbers)
        return
    is_fractional = tags.SegmentationType == "FRACTIONAL"
    maximum = int(tags.get("MaximumFractionalValue") or 1) if is_fractional else 1
    marked_with: dict[int, set[int]] = defaultdict(set)
    for frame, pixels in zip(frames, _pixels_of(path, tags, frames), strict=True):
        assert frame.number is not None
        if is_fractional or tags.BitsAllocated > 1:
            marked_with[frame.number].update(np.unique(pixels[pixels != 0]).tolist())
        # A fractional segment holds the voxels that are more likely in it than not.
        yield frame, frame.number, pixels > maximum // 2
    if is_fractional:
        _check_fractions(path, marked_with, maximum)
    elif any(len(values) > 1 for values in marked_with.values()):
        raise contradiction(path, "it is called binary, but a segment's pixels hold more than two values")


def _pixels_of(path: Path, tags: pydicom.Dataset, frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """Yield each frame's pixels. Bits are unpacked a frame at a time, since those of a whole body take gigabytes."""
    if tags.BitsAllocated != 1 or tags.file_meta.TransferSyntaxUID.is_compressed:
        pixels = stored_pixels(path, tags)
        yield from (pixels[frame.index].astype(np.int32) for frame in frames)
        return
    packed, size = np.frombuffer(tags.PixelData, dtype=np.uint8), tags.Rows * tags.Columns
    for frame in frames:
        start, skipped = divmod(frame.index * size, 8)
        bits = np.unpackbits(packed[start : start + size // 8 + 2], bitorder="little")
        yield bits[skipped : skipped + size].reshape(tags.Rows, tags.Columns)


def _check_length(path: Path, tags: pydicom.Dataset) -> None:
    """Refuse pixels of a wrong length. Some programs fill up rows or frames to whole bytes, which shifts the rest."""
    if tags.file_meta.TransferSyntaxUID.is_compressed:
        return
    stored, row_bits = tags.get("PixelData") or b"", tags.Columns * tags.BitsAllocated
    needed = math.ceil(count_frames(tags) * tags.Rows * row_bits / 8)
    surplus = stored[needed:]
    # Zeros at the end do no harm, unless the rows could have been filled up, or they amount to a further frame.
    is_padding = row_bits % 8 == 0 and len(surplus) < tags.Rows * row_bits / 8 and not any(surplus)
    if len(stored) < needed or (len(surplus) > needed % 2 and not is_padding):
        raise contradiction(
            path,
            f"it has {len(stored):,} bytes of pixels, but {count_frames(tags)} frame(s) of {tags.Columns} x "
            f"{tags.Rows} pixels of {tags.BitsAllocated} bit(s) take {needed:,}",
        )


def _check_segments(path: Path, tags: pydicom.Dataset, numbers: Collection[int]) -> None:
    """Refuse two segments with one number, and a label that names another side than its code."""
    if len({segment.SegmentNumber for segment in tags.SegmentSequence}) < len(tags.SegmentSequence):
        raise contradiction(path, "two of its segments have one number")
    segments = structure_segments(tags)
    for number, label in segment_labels(segments).items():
        side = coded_side(segments[number])
        if number in numbers and {side_and_rest(label)[0], side} == {"left", "right"}:
            raise contradiction(path, f"the segment {label!r} is coded as lying on the {side}")


def _background_value(path: Path, tags: pydicom.Dataset) -> int:
    """Return a label map's background: the value for padding, or else that of the segment called so, or else 0."""
    padding, labels = tags.get("PixelPaddingValue"), segment_labels(structure_segments(tags))
    if padding in labels:
        raise contradiction(path, f"it calls the value {padding} padding, and also the segment {labels[padding]!r}")
    described = [int(segment.SegmentNumber) for segment in tags.SegmentSequence if is_background(segment)]
    return next(iter(described), 0) if padding is None else int(padding)


def _check_fractions(path: Path, marked_with: Mapping[int, set[int]], maximum: int) -> None:
    """Refuse fractions on another scale than the declared one. ``marked_with`` has each segment's values but 0."""
    values = set().union(*marked_with.values())
    if max(values, default=0) > maximum:
        raise contradiction(path, f"its pixels reach {max(values)}, above its Maximum Fractional Value of {maximum}")
    # Faint probabilities are graded. Masks of ones under a maximum of 255 are not, and would come out empty.
    are_masks = all(len(own) <= 1 for own in marked_with.values())
    if are_masks and min(values, default=maximum) <= maximum // 2:
        raise contradiction(
            path, f"a segment holds only 0 and {min(values)}, as a mask does, under a maximum fraction of {maximum}"
        )


def _at_nearest_pixels(mask: np.ndarray, places: np.ndarray) -> np.ndarray:
    return mask[tuple(np.floor(places + 0.501).astype(int).clip(0, np.array(mask.shape) - 1).T)]

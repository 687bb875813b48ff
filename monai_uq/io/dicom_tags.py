"""The tags and pixels of one DICOM file, whether it holds one frame or many."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, tzinfo
from pathlib import Path

import numpy as np
import pydicom
from pydicom.filereader import read_partial
from pydicom.multival import MultiValue
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian, JPEGExtended12Bit

from monai_uq.base.errors import InputError
from monai_uq.io.formats import naming_damage

# Where the tags of a single slice's place and size end, and where the pixels begin.
AFTER_THE_SLICE, PIXELS = 0x0029_0000, 0x7FE0_0000
_NO_TAG = 1 << 32
# A file without the standard's preamble begins with its first tag: of the group 2 or 8, with a short value.
_BARE_START = re.compile(rb"(?s)[\x02\x08]\x00.\x00(?:[A-Z]{2}.\x00|.\x00\x00\x00)")
# The functional group in which a file of many frames keeps each tag.
_GROUP_OF = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
    "SliceThickness": "PixelMeasuresSequence",
    "SpacingBetweenSlices": "PixelMeasuresSequence",
    "RescaleSlope": "PixelValueTransformationSequence",
    "RescaleIntercept": "PixelValueTransformationSequence",
    "NominalCardiacTriggerDelayTime": "CardiacSynchronizationSequence",
    "TemporalPositionIndex": "FrameContentSequence",
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
}


@contextmanager
def reading_dicom(path: Path) -> Iterator[None]:
    """Name damage, and keep quiet about the UIDs and other values in which most scanners depart from the standard."""
    with naming_damage(path), warnings.catch_warnings(), pydicom.config.disable_value_validation():
        warnings.simplefilter("ignore")
        yield


def contradiction(path: Path, what: str) -> InputError:
    """Return the error for a label whose tags and data disagree, so that either could be right."""
    return InputError(f"{path}: contradicts itself: {what}. Export it again, with another program or in another form.")


def starts_as_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or bool(_BARE_START.match(start))


def read_tags(path: Path, before: int = _NO_TAG) -> pydicom.Dataset:
    """Return a file's tags ``before`` a given one, even if it lacks the preamble and does not say how it is encoded."""
    if not starts_as_dicom(path):
        raise ValueError("it has no DICOM header")
    with path.open("rb") as file:
        is_explicit = file.read(6)[4:].isalpha()
        file.seek(0)
        # pydicom's own comparison of tags is slow.
        tags = read_partial(file, lambda tag, *_: int(tag) >= before, force=True)
    if not tags.preamble and "TransferSyntaxUID" not in tags.file_meta:
        tags.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian if is_explicit else ImplicitVRLittleEndian
    return tags


def zone_of(tags: pydicom.Dataset) -> tzinfo | None:
    """Return the time zone of all times in a file, or None if it names no valid one."""
    with suppress(ValueError):
        return datetime.strptime(str(tags.get("TimezoneOffsetFromUTC")).strip(), "%z").tzinfo
    return None


def count_frames(tags: pydicom.Dataset) -> int:
    return int(tags.get("NumberOfFrames") or 1)


def frame_numbers(tags: pydicom.Dataset, frame: int, keyword: str) -> list[float]:
    """Return the numbers in a tag that a frame has of its own, or that all share, if any. Frames count from 0."""
    for name, index in (("PerFrameFunctionalGroupsSequence", frame), ("SharedFunctionalGroupsSequence", 0)):
        groups = tags.get(name)
        items = groups[index].get(_GROUP_OF[keyword]) if groups else None
        if items and keyword in items[0]:
            tags = items[0]
            break
    value = tags.get(keyword)
    if isinstance(value, MultiValue | list):
        return list(map(float, value))
    return [] if value in (None, "") else [float(value)]


def frame_number(tags: pydicom.Dataset, frame: int, keyword: str) -> float:
    """Return the one number in a frame's tag, or 0 if it has none."""
    (number,) = frame_numbers(tags, frame, keyword) or [0.0]
    return number


def frame_place(tags: pydicom.Dataset, frame: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the position (3,) of a frame's first pixel, and the steps (2, 3) along a row and a column, in LPS mm."""
    values = []
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
        values.append(frame_numbers(tags, frame, keyword))
        if not values[-1]:
            raise ValueError(f"it has no {keyword}")
    position, directions, sizes = np.reshape(values[0], 3), np.reshape(values[1], (2, 3)), np.array(values[2])
    return position, directions * (sizes[::-1] / np.linalg.norm(directions, axis=1))[:, None]


def stored_pixels(path: Path, tags: pydicom.Dataset) -> np.ndarray:
    """Return the pixels (frames, rows, columns), before any slope and intercept."""
    shape = (count_frames(tags), tags.Rows, tags.Columns)
    syntax = tags.file_meta.TransferSyntaxUID
    if "JPEG" not in syntax.name:
        return tags.pixel_array.reshape(shape)
    # At 12 bits, pydicom would log a traceback before it gives up.
    if syntax != JPEGExtended12Bit:
        # It may have no decoder, and pydicom 2 overflows on signed JPEG 2000 under NumPy 2.
        with suppress(RuntimeError, OverflowError):
            return tags.pixel_array.reshape(shape)
    import itk  # It has the codecs for which pydicom would need plug-ins.

    io = itk.GDCMImageIO.New()
    rescaled = itk.array_from_image(itk.imread(str(path), itk.F, imageio=io)).reshape(shape)
    # It rescales all frames as it does the first.
    return ((rescaled - io.GetRescaleIntercept()) / io.GetRescaleSlope()).round()

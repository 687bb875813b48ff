"""What one DICOM file is: slices of a scan, the outlines of structures, or something to pass over."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import pydicom

from monai_uq.base.errors import InputError
from monai_uq.io.dicom_segments import segment_labels, structure_segments, with_sides
from monai_uq.io.dicom_tags import (
    AFTER_THE_SLICE,
    PIXELS,
    count_frames,
    frame_number,
    frame_numbers,
    frame_place,
    read_tags,
    reading_dicom,
)
from monai_uq.io.marks import SOFTWARE

LOCALIZER, SCREENSHOT = "localizer", "screenshot"

_SCAN_CLASSES = re.compile(r"\b(MR|CT|PET|Positron Emission Tomography) Image Storage")
_STRUCTURE_SET = "1.2.840.10008.5.1.4.1.1.481.3"
_SEGMENTATIONS = ("1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7")
_LOCALIZER_TYPES = re.compile(r"LOCALIZER|SURVIEW|TOPOGRAM")
_SCREENSHOT_TYPES = re.compile(r"SCREEN ?SAVE|DOSE_INFO|REPORT| PROT\b")
# Many MR scanners mark a localizer only in the name of its protocol.
LOCALIZER_NAMES = re.compile(r"locali[sz]er|scout|topogram|surview|^survey|\bpilot\b|plane[ _-]?loc\b", re.IGNORECASE)


@dataclass(frozen=True)
class Slice:
    """One frame of a scan.

    Attributes:
        fault: why it cannot be read, as an error's message. Most other fields are then empty.
        frame: its place from 0 in an enhanced file. None in a file of one slice.
        kind: the UID of its SOP class.
        space: the UID of its frame of reference.
        instance_number: tells two slices from two copies of one, where their UIDs are lost.
        position: of its first pixel, in LPS mm.
        steps: along a row and then a column, in LPS mm.
        time: after the heart's trigger, in ms.
        repetition: its temporal position in a dynamic series.
    """

    path: Path
    fault: str = ""
    frame: int | None = None
    kind: str = ""
    patient: str = ""
    study: str = ""
    series: str = ""
    space: str = ""
    number: str = ""
    description: str = ""
    instance: str = ""
    instance_number: str = ""
    shape: tuple[int, ...] = ()
    position: tuple[float, ...] = ()
    steps: tuple[float, ...] = ()
    time: float = 0
    repetition: int = 0
    is_cine: bool = False


@dataclass(frozen=True)
class DicomLabel:
    """A DICOM Segmentation or an RT Structure Set.

    Attributes:
        series: the UIDs of those that it says it was drawn on.
        space_of: the UID of each structure's frame of reference, by its number in the file. It may be empty.
        names: of its structures, with their coded sides, as in "Lung left". The background is no structure.
        unsided_names: the same as they are written, as in "Lung".
        is_automatic: whether it says that a program alone has drawn them all.
    """

    path: Path
    instance: str
    series: frozenset[str]
    space_of: dict[int, str]
    names: dict[int, str]
    unsided_names: dict[int, str]
    is_structure_set: bool
    is_automatic: bool
    is_approved: bool
    is_ours: bool

    @property
    def spaces(self) -> frozenset[str]:
        """The UIDs of its frames of reference."""
        return frozenset(self.space_of.values()) - {""}


@dataclass(frozen=True)
class PassedOver:
    """A file that is neither scan nor label, and ``what`` it is instead, such as "localizer"."""

    path: Path
    what: str


def read_header(path: Path) -> list[Slice] | DicomLabel | PassedOver:
    """Return what a file holds. One that cannot be used, and may be part of a scan, is one slice with a fault."""
    found = Slice(path)
    try:
        with reading_dicom(path):
            # Scanners' private tags, which follow, take longer to parse than all else.
            tags = read_tags(path, AFTER_THE_SLICE)
            kind = tags.file_meta.get("MediaStorageSOPClassUID") or tags.SOPClassUID
            if "ImagePositionPatient" not in tags or "NumberOfFrames" in tags:
                tags = read_tags(path, PIXELS)
            if kind in (_STRUCTURE_SET, *_SEGMENTATIONS):
                return _structure_set(path, tags) if kind == _STRUCTURE_SET else _segmentation(path, tags)
            what = _what_else(kind.name, tags)
            if what:
                return PassedOver(path, what)
            found = Slice(
                path,
                kind=str(kind),
                patient=str(tags.get("PatientID") or ""),
                study=str(tags.get("StudyInstanceUID") or ""),
                space=str(tags.get("FrameOfReferenceUID") or ""),
                number=str(tags.get("SeriesNumber") or ""),
                description=str(tags.get("SeriesDescription") or ""),
                instance=str(tags.get("SOPInstanceUID") or ""),
                instance_number=str(tags.get("InstanceNumber")),
            )
            of_series = replace(found, series=str(tags.SeriesInstanceUID or "unnamed"))
            fault = _why_unread(kind.name, tags)
            if fault:
                return [replace(of_series, fault=f"{path}: {fault}")]
            return [_placed(of_series, tags, frame) for frame in range(count_frames(tags))]
    except InputError as error:
        return [replace(found, fault=str(error))]


def _what_else(kind: str, tags: pydicom.Dataset) -> str:
    """Return what a file is if it can be passed over. An image that may be a scan, or is cut short, gives no text."""
    if "TransferSyntaxUID" not in tags.file_meta:
        return ""
    if "Image Storage" not in kind:
        return kind.removesuffix(" Storage")
    image_type = str(tags.get("ImageType") or "")
    if _LOCALIZER_TYPES.search(image_type) or LOCALIZER_NAMES.search(str(tags.get("SeriesDescription") or "")):
        return LOCALIZER
    # Converters store slices as secondary captures. Unlike screenshots, those are grey and have a place.
    is_made_later = "Secondary Capture" in kind or (_SCAN_CLASSES.search(kind) and "SECONDARY" in image_type)
    if is_made_later and (tags.get("SamplesPerPixel") != 1 or not frame_numbers(tags, 0, "ImagePositionPatient")):
        # A slice whose header is cut short has lost its size too.
        return SCREENSHOT if "Secondary Capture" in kind or "Rows" in tags else ""
    return SCREENSHOT if _SCREENSHOT_TYPES.search(image_type) else ""


def _why_unread(kind: str, tags: pydicom.Dataset) -> str:
    """Return why an image cannot be read as part of a scan, or no text if it can."""
    if "Image Storage" in kind and not (_SCAN_CLASSES.search(kind) or "Secondary Capture" in kind):
        return f"is of the kind {kind!r}, and only MR, CT and PET series are read. Move it away."
    has_unplaced_frames = count_frames(tags) > 1 and "PerFrameFunctionalGroupsSequence" not in tags
    if has_unplaced_frames or "MOSAIC" in (tags.get("ImageType") or ()):
        cause = "holds several frames in one file without a place for each"
    elif tags.PhotometricInterpretation != "MONOCHROME2":
        cause = "is in colour or inverted"
    else:
        return ""
    return f"{cause}, which is not read. Convert it to NIfTI, for example with dcm2niix."


def _placed(found: Slice, tags: pydicom.Dataset, frame: int) -> Slice:
    position, steps = frame_place(tags, frame)
    return replace(
        found,
        frame=frame if "PerFrameFunctionalGroupsSequence" in tags else None,
        shape=(int(tags.Columns), int(tags.Rows)),
        position=tuple(position.tolist()),
        steps=tuple(steps.ravel().tolist()),
        time=float(tags.get("TriggerTime") or frame_number(tags, frame, "NominalCardiacTriggerDelayTime")),
        repetition=int(tags.get("TemporalPositionIdentifier") or frame_number(tags, frame, "TemporalPositionIndex")),
        is_cine=int(tags.get("CardiacNumberOfImages") or 0) > 1,
    )


def _segmentation(path: Path, tags: pydicom.Dataset) -> DicomLabel:
    segments = structure_segments(tags)
    return DicomLabel(
        path,
        str(tags.get("SOPInstanceUID")),
        series=frozenset(str(item.get("SeriesInstanceUID")) for item in tags.get("ReferencedSeriesSequence", ())),
        space_of=dict.fromkeys(segments, str(tags.get("FrameOfReferenceUID") or "")),
        names=with_sides(segment_labels(segments), segments),
        unsided_names=segment_labels(segments),
        is_structure_set=False,
        is_automatic=all(segment.get("SegmentAlgorithmType") == "AUTOMATIC" for segment in segments.values()),
        is_approved=False,
        is_ours=tags.get("ManufacturerModelName") == SOFTWARE,
    )


def referenced_series(tags: pydicom.Dataset) -> list[pydicom.Dataset]:
    """Return the items in which an RT Structure Set names the series that it was drawn on, and lists their images."""
    return [
        series
        for space in tags.get("ReferencedFrameOfReferenceSequence", ())
        for study in space.get("RTReferencedStudySequence", ())
        for series in study.get("RTReferencedSeriesSequence", ())
    ]


def _structure_set(path: Path, tags: pydicom.Dataset) -> DicomLabel:
    regions = {int(region.ROINumber): region for region in tags.get("StructureSetROISequence", ())}
    labels = {number: str(region.get("ROIName") or "") for number, region in regions.items()}
    observations = {one.get("ReferencedROINumber"): one for one in tags.get("RTROIObservationsSequence", ())}
    return DicomLabel(
        path,
        str(tags.get("SOPInstanceUID")),
        series=frozenset(str(series.get("SeriesInstanceUID")) for series in referenced_series(tags)),
        space_of={number: str(region.get("ReferencedFrameOfReferenceUID") or "") for number, region in regions.items()},
        names=with_sides(labels, observations),
        unsided_names=labels,
        is_structure_set=True,
        is_automatic=all(region.get("ROIGenerationAlgorithm") == "AUTOMATIC" for region in regions.values()),
        is_approved=tags.get("ApprovalStatus") == "APPROVED",
        is_ours=False,
    )

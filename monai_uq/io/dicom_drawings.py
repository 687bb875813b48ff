"""Choosing those frames or contours of a DICOM label that were drawn on one scan."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import pydicom

from monai_uq.base.errors import InputError
from monai_uq.io.dicom_headers import DicomLabel, Slice
from monai_uq.io.structure_names import plain_name

# An image's UID and, in an enhanced file, its frame from 0.
Reference = tuple[str, int | None]


@dataclass(frozen=True, eq=False)
class Drawing:
    """A frame of a Segmentation, or a contour of an RT Structure Set.

    Attributes:
        number: of its structure. It is None for the frame of a label map, which holds them all.
        point: (3,), any point of its plane, in LPS mm.
        tags: its item of the Per-Frame Functional Groups Sequence or of the Contour Sequence.
    """

    number: int | None
    point: np.ndarray
    tags: pydicom.Dataset

    @cached_property
    def references(self) -> frozenset[Reference]:
        """The images on which it says that it was drawn."""
        return references_in(self.tags)


AnyDrawing = TypeVar("AnyDrawing", bound=Drawing)


def references_in(tags: pydicom.Dataset) -> frozenset[Reference]:
    """The images that the tags of one frame or contour refer to."""
    derivations = tags.get("DerivationImageSequence", ())
    images = [image for derivation in derivations for image in derivation.get("SourceImageSequence", ())]
    return frozenset(
        (str(image.get("ReferencedSOPInstanceUID")), int(number) - 1 if number else None)
        for image in (*images, *tags.get("ContourImageSequence", ()))
        for number in np.atleast_1d(image.get("ReferencedFrameNumber") or 0).tolist()
    )


def drawn_on_scan(
    label: DicomLabel, drawings: Sequence[AnyDrawing], series: Sequence[Slice], phase: Sequence[Slice]
) -> list[AnyDrawing]:
    """The drawings without those that belong to another series or phase. One file may hold the outlines of several.

    A file that was drawn on one other series alone is kept whole, to be resampled.

    Args:
        series: the slices of all the scan's phases. It is empty for a scan that is no DICOM series.
        phase: the slices of the scan's own phase, if that is known.
    """
    own_series = {plane.series for plane in series}
    has_other_series = len(label.series) > 1 and bool(label.series - own_series)
    if not has_other_series and len(phase) == len(series):
        return list(drawings)
    # A reference without a frame number is to a whole file, and some programs number the frame of a single image.
    own_images = {(plane.instance, frame) for plane in phase for frame in (None, plane.frame or 0)}
    kept = list(drawings)
    if any(drawing.references & own_images for drawing in drawings):
        kept = [drawing for drawing in drawings if drawing.references & own_images or not drawing.references]
    undecided = [drawing for drawing in kept if not drawing.references & own_images]
    if has_other_series and _repeat_a_name(label, undecided):
        raise outlines_several_scans(label)
    return kept


def outlines_several_scans(label: DicomLabel) -> InputError:
    return InputError(
        f"{label.path}: holds the outlines of several series or phases, and nothing says which are this scan's. Give "
        "the DICOM series on which they were drawn, or export a file for each."
    )


def check_places(label: DicomLabel, drawings: Iterable[Drawing], slices: Sequence[Slice], reach_mm: float) -> None:
    """Refuse a drawing that lies more than ``reach_mm`` from each of the scan's slices that it refers to."""
    normal = np.cross(slices[0].steps[:3], slices[0].steps[3:])
    normal /= np.linalg.norm(normal)
    level_of = {(one.instance, frame): normal @ one.position for one in slices for frame in (one.frame, one.frame or 0)}
    for drawing in drawings:
        distances = [abs(normal @ drawing.point - level_of[image]) for image in drawing.references if image in level_of]
        if distances and min(distances) > reach_mm:
            raise InputError(
                f"{label.path}: one of its outlines lies {min(distances):.3g} mm from the slice on which it says that "
                "it was drawn, so its positions or its references are wrong. Export it again from this series."
            )


def check_one_image(label: DicomLabel, in_one_plane: Sequence[Drawing]) -> None:
    """Refuse a structure's drawings in one plane if they refer to different images, as those of two phases do."""
    if len(in_one_plane) > 1:
        references = [drawing.references for drawing in in_one_plane if drawing.references]
        if references and not frozenset.intersection(*references):
            raise outlines_several_scans(label)


def _repeat_a_name(label: DicomLabel, drawings: Sequence[Drawing]) -> bool:
    """Whether the drawings are of two structures with one name, as when each series has its own."""
    names = [plain_name(label.names[number]) for number in {drawing.number for drawing in drawings} if number]
    return len(set(names)) < len(names)

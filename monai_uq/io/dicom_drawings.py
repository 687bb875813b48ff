"""Choosing those frames or contours of a DICOM label that were drawn on one scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import pydicom

from monai_uq.base.errors import InputError
from monai_uq.io.dicom_headers import DicomLabel, Slice
from monai_uq.io.formats import normal_of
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


_Drawn = TypeVar("_Drawn", bound=Drawing)


def references_in(tags: pydicom.Dataset) -> frozenset[Reference]:
    """Return the images that the tags of one frame or contour refer to."""
    derivations = tags.get("DerivationImageSequence", ())
    images = [image for derivation in derivations for image in derivation.get("SourceImageSequence", ())]
    return frozenset(
        (str(image.get("ReferencedSOPInstanceUID")), int(number) - 1 if number else None)
        for image in (*images, *tags.get("ContourImageSequence", ()))
        for number in np.atleast_1d(image.get("ReferencedFrameNumber") or 0).tolist()
    )


@dataclass(frozen=True)
class TargetScan:
    """The scan onto which a label is read.

    Attributes:
        affine: from its voxels to LPS mm.
        series: the slices of all its phases. It is empty for a scan that is no DICOM series.
        phase: the slices of its own phase, if that is known.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    series: Sequence[Slice]
    phase: Sequence[Slice]

    def is_named_by(self, label: DicomLabel) -> bool:
        return any(plane.series in label.series for plane in self.series)

    def own_drawings(
        self, label: DicomLabel, drawings: Sequence[_Drawn], numbers: set[int]
    ) -> tuple[Sequence[_Drawn], set[int]]:
        """Return the drawings and the structures' numbers, without those that belong to another series or phase.

        A file that was drawn on one other series alone is kept whole, to be resampled. A structure without any
        drawing is kept too, and is empty.
        """
        has_other_series = len(label.series) > 1 and bool(label.series - {plane.series for plane in self.series})
        if not has_other_series and len(self.phase) == len(self.series):
            return drawings, numbers
        # A reference without a frame number is to a whole file, and some programs number the frame of a single image.
        own_images = {(plane.instance, frame) for plane in self.phase for frame in (None, plane.frame or 0)}
        kept = drawings
        if any(drawing.references & own_images for drawing in drawings):
            kept = [drawing for drawing in drawings if drawing.references & own_images or not drawing.references]
        undecided = {drawing.number for drawing in kept if not drawing.references & own_images}
        # Two structures have one name where each series has its own.
        names = [plain_name(label.names[number]) for number in undecided if number is not None]
        if has_other_series and len(set(names)) < len(names):
            raise outlines_several_scans(label)
        return kept, numbers - ({drawing.number for drawing in drawings} - {drawing.number for drawing in kept})

    def check_places(self, label: DicomLabel, drawings: Sequence[Drawing], step_mm: float) -> None:
        """Refuse a drawing that lies most of a step away from each of the scan's slices that it refers to.

        Only the first and the last of each structure are checked, which is quick and shows a shift or a reversal.
        """
        if not self.series:
            return
        normal = normal_of(self.series[0].steps)
        levels = {(one.instance, n): normal @ one.position for one in self.series for n in (one.frame, one.frame or 0)}
        firsts, lasts = ({one.number: one for one in order} for order in (drawings[::-1], drawings))
        for drawing in (*firsts.values(), *lasts.values()):
            distances = [abs(normal @ drawing.point - levels[image]) for image in drawing.references if image in levels]
            if distances and min(distances) > 0.75 * step_mm:
                raise InputError(
                    f"{label.path}: one of its outlines lies {min(distances):.3g} mm from the slice on which it says "
                    "that it was drawn, so its positions or its references are wrong. Export it again from this series."
                )


def outlines_several_scans(label: DicomLabel) -> InputError:
    return InputError(
        f"{label.path}: holds the outlines of several series or phases, and nothing says which are this scan's. Give "
        "the DICOM series on which they were drawn, or export a file for each."
    )


def check_one_image(label: DicomLabel, in_one_plane: Sequence[Drawing]) -> None:
    """Refuse a structure's drawings in one plane if they refer to different images, as those of two phases do."""
    if len(in_one_plane) > 1:
        references = [drawing.references for drawing in in_one_plane if drawing.references]
        if references and not frozenset.intersection(*references):
            raise outlines_several_scans(label)

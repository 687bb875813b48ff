"""The contours of an RT Structure Set as planes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from nibabel.affines import apply_affine

from monai_uq.base.errors import InputError
from monai_uq.io.contour_areas import ContourArea
from monai_uq.io.dicom_drawings import Drawing, check_one_image
from monai_uq.io.dicom_headers import DicomLabel
from monai_uq.io.dicom_tags import contradiction
from monai_uq.io.slabs import SAME_PLANE_MM, Plane

# The kinds of region that have a volume, unlike a marker, an isocentre or a catheter.
_VOLUMES = ("GTV", "CTV", "PTV", "ORGAN", "OAR", "EXTERNAL", "CAVITY", "AVOIDANCE", "BOLUS")


@dataclass(frozen=True, eq=False)
class Contour(Drawing):
    """A contour of an RT Structure Set.

    Attributes:
        points: (N, 3), in LPS mm.
        kind: its Contour Geometric Type, such as ``CLOSED_PLANAR`` or ``POINT``.
    """

    points: np.ndarray
    kind: str

    @property
    def is_closed(self) -> bool:
        """Whether it is called closed, or is an open one that ends where it began."""
        returns = self.kind == "OPEN_PLANAR" and len(self.points) > 3 and np.allclose(self.points[0], self.points[-1])
        return self.kind.startswith("CLOSED") or returns


def list_contours(label: DicomLabel, tags: pydicom.Dataset, numbers: Collection[int]) -> list[Contour]:
    """Return the contours of the structures with these ``numbers``, once the file's tags have been checked."""
    if len(label.names) < len(tags.StructureSetROISequence):
        raise contradiction(label.path, "two of its structures have one number")
    regions = tags.get("ROIContourSequence", ())
    outlined = {int(region.ReferencedROINumber) for region in regions}
    # Contours that remain of a deleted structure do no harm, unless they could be those that another lacks.
    if outlined - label.names.keys() and set(numbers) - outlined:
        number = min(outlined - label.names.keys())
        raise contradiction(label.path, f"it has contours of the structure {number}, which it does not describe")
    contours = []
    for region in regions:
        number = int(region.ReferencedROINumber)
        for item in region.get("ContourSequence", ()) if number in numbers else ():
            points = _points_of(label.path, item)
            if len(points):
                contours.append(Contour(number, points[0], item, points, item.ContourGeometricType))
    return contours


def planes_of_contours(
    label: DicomLabel, tags: pydicom.Dataset, contours: Sequence[Contour], numbers: Collection[int], affine: np.ndarray
) -> dict[int, list[Plane]]:
    """Return the planes of each of these structures. A marker has none, and a line such as a catheter is left out.

    Args:
        affine: from the scan's voxels to LPS mm.
    """
    observations = tags.get("RTROIObservationsSequence", ())
    volumes = {one.get("ReferencedROINumber") for one in observations if one.get("RTROIInterpretedType") in _VOLUMES}
    planes: dict[int, list[Plane]] = {}
    for number in numbers:
        own = [contour for contour in contours if contour.number == number]
        # Within a volume, some programs write a lone voxel as a point, and two as an open line.
        if own and (number in volumes or any(contour.is_closed for contour in own)):
            planes[number] = _planes_of_volume(label, number, own, affine)
        elif all(contour.kind == "POINT" for contour in own):
            planes[number] = []
    return planes


def _planes_of_volume(label: DicomLabel, number: int, contours: list[Contour], affine: np.ndarray) -> list[Plane]:
    path, name = label.path, label.names[number]
    for contour in contours:
        if not contour.is_closed and np.linalg.matrix_rank(contour.points - contour.point, tol=SAME_PLANE_MM) > 1:
            raise InputError(f"{path}: a contour of {name!r} is open, and so has no inside. Close it, or remove it.")
    axes = _axes_of(contours, affine)
    if axes is None:
        raise InputError(
            f"{path}: the contours of {name!r} do not lie in parallel planes. Export it as a DICOM Segmentation."
        )
    levels = np.array([contour.points.mean(axis=0) @ axes[2] for contour in contours])
    order = np.argsort(levels)
    # No place in a plane is farther than this from the centre of a voxel.
    reach_mm = np.linalg.norm(axes[:2] @ affine[:3, :3]) / 2
    planes = []
    for group in np.split(order, 1 + np.flatnonzero(np.diff(levels[order]) > SAME_PLANE_MM)):
        own = [contours[index] for index in group]
        check_one_image(label, own)
        area = ContourArea(
            rings=[contour.points @ axes[:2].T for contour in own],
            is_xor=any(contour.kind == "CLOSEDPLANAR_XOR" for contour in own),
            off_centre_mm=_distance_from_centres(np.concatenate([contour.points for contour in own]), affine),
            reach_mm=float(reach_mm),
        )
        planes.append(Plane(levels[group].mean() * axes[2], axes[:2], area.bounds, area.contains))
    return planes


def _points_of(path: Path, contour: pydicom.Dataset) -> np.ndarray:
    """Return the points (N, 3) of a contour. Text that pydicom has not yet parsed is parsed here, ten times as fast."""
    stored = contour.get_item("ContourData").value if "ContourData" in contour else None
    numbers = stored.strip(b"\0 ").split(b"\\") if stored and isinstance(stored, bytes) else list(stored or ())
    declared = contour.get("NumberOfContourPoints")
    if declared is not None and 3 * declared != len(numbers):
        raise contradiction(path, f"a contour declares {declared} points, but has {len(numbers)} coordinates")
    return np.array(numbers, dtype=float).reshape(-1, 3)


def _axes_of(contours: list[Contour], affine: np.ndarray) -> np.ndarray | None:
    """Return two unit vectors in the contours' planes and their normal, as (3, 3), or None if the planes differ."""
    widest = max((contour.points for contour in contours), key=lambda points: np.ptp(points, axis=0).sum())
    for spanning in (*(affine[:3, pair].T for pair in ([0, 1], [0, 2], [1, 2])), widest - widest.mean(axis=0)):
        axes = np.linalg.svd(spanning)[2]
        if all(np.ptp(contour.points @ axes[2]) < 2 * SAME_PLANE_MM for contour in contours):
            return axes
    return None


def _distance_from_centres(points: np.ndarray, affine: np.ndarray) -> float:
    """Return how far, in mm, the farthest of some points (N, 3) lies from the centre of its voxel."""
    voxels = apply_affine(np.linalg.inv(affine), points)
    return float(np.linalg.norm((voxels - voxels.round()) @ affine[:3, :3].T, axis=1).max())

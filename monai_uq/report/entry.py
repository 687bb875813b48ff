"""What the page shows of one case, as plain values that can be stored until every case is done."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import voxel_sizes

from monai_uq.io.input_grid import loaded_affine
from monai_uq.io.tables import Row
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.prediction import Prediction
from monai_uq.report.encoding import ellipses_path, encode_anatomy, encode_variance, ring_path
from monai_uq.report.slices import doubtful_slices, scale_of

# A 2D image has its one slice to itself, and may hold lines as thin as a retina's vessels.
_MAX_PIXELS, _MAX_PIXELS_IN_2D = 160, 720


@dataclass(frozen=True)
class View:
    """One slice, with its pictures as data URIs and its lines as SVG paths.

    Attributes:
        letters: of its four sides, or "" if the file does not say where they are.
        is_measured: whether ``size_mm`` is truly in mm.
        is_flat: whether it is the whole of a 2D image.
        outlines: by label value.
    """

    axis: int
    slice: int
    size_mm: list[float]
    letters: str
    is_measured: bool
    is_flat: bool
    anatomy: str
    outlines: dict[int, str]
    truth: str
    ellipses: str
    maps: dict[str, str]


@dataclass(frozen=True)
class ReviewEntry:
    """One case of the page.

    Attributes:
        row: of ``cases.csv``.
        structures, unions: their rows of ``structures.csv``.
        lesions: their rows of ``lesions.csv``, or None if they were not asked for.
        scale: the kind of the variance maps in its views, or "" if there are none.
        min_dice: the one threshold of the case and of all its structures, or None.
        dice: against its label, or None if it has none.
        reliability: (S, 3, bins) of its probabilities or of its vertices' regions, or nothing.
    """

    report_id: int
    row: Row
    structures: list[Row]
    unions: list[Row]
    lesions: list[Row] | None
    views: list[View]
    scale: str
    is_surface: bool
    has_calibration: bool
    min_dice: float | None
    dice: float | None
    reliability: list[list[list[float]]]

    @property
    def is_audited(self) -> bool:
        return "suspicion" in self.row

    @property
    def has_void_part(self) -> bool:
        """Whether no promise holds for the case, or for one of its structures."""
        return any(row["void"] for row in (self.row, *self.structures))


def views_of(prediction: Prediction, truth: Truth | None) -> list[View]:
    """Return the prediction's most doubtful slices in the page's form."""
    grid, scale, views = prediction.grid, scale_of(prediction), []
    is_flat = prediction.surface is None and min((*prediction.shape, 1)[:3]) == 1
    max_pixels = _MAX_PIXELS_IN_2D if is_flat else _MAX_PIXELS
    has_own_spacing = np.allclose(grid.spacing, voxel_sizes(loaded_affine(prediction.image)), rtol=1e-3)
    for shown in doubtful_slices(prediction, truth):
        plane, ellipses = shown.plane, shown.ellipses
        view = View(
            axis=plane.axis,
            slice=plane.index,
            size_mm=plane.size_mm.round(2).tolist(),
            letters=plane.letters if grid.is_oriented else "",
            is_measured=grid.measured_axes > 0 and bool(has_own_spacing),
            is_flat=is_flat,
            anatomy=encode_anatomy(shown.anatomy, max_pixels),
            outlines={value: "".join(map(ring_path, rings)) for value, rings in shown.outlines.items()},
            truth="".join(map(ring_path, shown.truth)),
            ellipses=ellipses_path(ellipses.centres, ellipses.covariances, ellipses.radius) if ellipses else "",
            maps={name: encode_variance(variance, scale, max_pixels) for name, variance in shown.maps.items()},
        )
        views.append(view)
    return views

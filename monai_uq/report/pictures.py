"""Choosing the slices that the page shows of a case, and encoding them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from nibabel.affines import voxel_sizes

from monai_uq.base.findings import Finding, finding_to_show
from monai_uq.base.grid import UNITS
from monai_uq.base.regions import Region
from monai_uq.calibration.lesion_order import lesion_order
from monai_uq.calibration.order import structure_order
from monai_uq.io.input_grid import loaded_affine
from monai_uq.io.tables import Row
from monai_uq.prediction.comparison import Comparison
from monai_uq.report.encoding import ellipses_path, encode_anatomy, encode_variance, ring_path
from monai_uq.report.entry import Pictures, View
from monai_uq.report.slices import DoubtfulSlice, Focus, Slices

# Up to this many structures share a picture, and have a column each. Of more, a case lists the worst few.
MAX_IN_OVERVIEW, NUM_LISTED = 3, 5
_NUM_LESIONS = 8
# A 2D image has its one slice to itself, and may hold lines as thin as a retina's vessels.
_MAX_PIXELS, _MAX_PIXELS_IN_2D, _MAX_PIXELS_OF_LESION = 160, 720, 96


def worst_first(structures: Sequence[Row]) -> list[Row]:
    """Sort rows of ``structures.csv``. Among equals, those that were found come first."""
    return sorted(structures, key=lambda row: (structure_order(row), not any(map(row.get, UNITS))))


def pictures_of(
    comparison: Comparison,
    structures: Sequence[Row],
    findings: Mapping[int, Sequence[Finding]],
    lesions: Sequence[tuple[Row, Region]],
    num_close_ups: int,
) -> Pictures:
    """Return the slices that lead to what is most doubtful in a prediction.

    Args:
        structures: its rows of ``structures.csv``.
        findings: of each structure, by label value.
        lesions: each piece with its row of ``lesions.csv``.
        num_close_ups: how many structures get one, if they are too many to share a picture.
    """
    slices, rows = Slices(comparison.prediction, comparison.truths), worst_first(structures)
    regions = comparison.prediction.structures_of(int(row["label"]) for row in rows)
    # A structure's one close-up is better spent on its errors or its doubt than on the end of the scan.
    shows_cuts = len(rows) <= MAX_IN_OVERVIEW or not (comparison.truths or slices.scale)
    ranked = [
        (region, _focus(row, [own for own in findings[region.value] if shows_cuts or own.kind != "cut_off"]))
        for region, row in zip(regions, rows, strict=True)
    ]
    pictures = Pictures(scale=slices.scale)
    if len(ranked) <= MAX_IN_OVERVIEW:
        for shown in slices.most_doubtful([(region, focus) for region, focus in ranked if focus]):
            pictures.overviews.append(_view(shown, slices, _MAX_PIXELS_IN_2D if slices.is_flat else _MAX_PIXELS))
    else:
        for region, focus in ranked[:num_close_ups]:
            is_whole = any(own.kind in ("wrong_side", "absent") for own in findings[region.value])
            if close_up := slices.close_up(region, focus, is_whole):
                pictures.of_structures[region.value] = _view(close_up, slices, _MAX_PIXELS)
    for row, lesion in sorted(lesions, key=lambda pair: lesion_order(pair[0]))[:_NUM_LESIONS]:
        pictures.of_lesions[int(row["lesion"])] = _view(slices.of_lesion(lesion), slices, _MAX_PIXELS_OF_LESION)
    return pictures


def _focus(row: Row, findings: Sequence[Finding]) -> Focus | None:
    """Return the place of a fault that was found, or else of the largest disagreement, or else of a cut."""
    finding = finding_to_show(findings)
    disputed = [float(row.get(f"disagreement_{axis}", math.nan)) for axis in "ijk"]
    if np.isfinite(disputed).all() and not (finding and finding.kind != "cut_off"):
        return Focus(list(map(int, disputed)))
    return Focus(finding.index, finding.axis) if finding and finding.index else None


def _view(shown: DoubtfulSlice, slices: Slices, max_pixels: int) -> View:
    prediction, plane, ellipses = slices.prediction, shown.plane, shown.ellipses
    grid = prediction.grid
    has_own_spacing = np.allclose(grid.spacing, voxel_sizes(loaded_affine(prediction.image)), rtol=1e-3)
    return View(
        axis=plane.axis,
        slice=plane.index,
        size_mm=plane.size_mm.round(2).tolist(),
        letters=plane.letters if grid.is_oriented else "",
        is_measured=grid.measured_axes > 0 and bool(has_own_spacing),
        is_flat=slices.is_flat,
        anatomy=encode_anatomy(shown.anatomy, max_pixels),
        outlines={value: "".join(map(ring_path, rings)) for value, rings in shown.outlines.items()},
        opinions={value: "".join(map(ring_path, rings)) for value, rings in shown.opinions.items() if rings},
        truths=["".join(map(ring_path, rings)) for rings in shown.truths],
        ellipses=ellipses_path(ellipses.centres, ellipses.covariances, ellipses.radius) if ellipses else "",
        maps={name: encode_variance(variance, slices.scale, max_pixels) for name, variance in shown.maps.items()},
        mark=[] if shown.mark is None else shown.mark.round(2).tolist(),
    )

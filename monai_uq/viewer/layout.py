"""How the page shows an open case, as plain values for JSON."""

import numpy as np
from nibabel.affines import obliquity

from monai_uq.base.grid import UNITS
from monai_uq.report.encoding import SCALES
from monai_uq.runs.columns import number_in
from monai_uq.runs.masks import count_voxels
from monai_uq.runs.unfamiliar import is_void
from monai_uq.viewer.boxes import bounds_of, shape_of
from monai_uq.viewer.case import OpenCase
from monai_uq.viewer.guide import places_of
from monai_uq.viewer.niivue import describe_plane


def describe_layout(case: OpenCase) -> dict[str, object]:
    """Return a case's grid, planes, channels and layers, and the places to look at."""
    spacing = case.grid.spacing
    outlined = np.array(shape_of(bounds_of(mask.box for mask in case.label.masks)))
    return {
        "shape": case.grid.shape,
        "unit_mm": None if case.outline_file.is_in_pixels else spacing.min(),
        "outlined_extent": (outlined * spacing).max() / spacing.min(),
        "tilt": round(np.degrees(obliquity(case.grid.affine)).max()) if case.is_oriented else 0,
        "planes": [describe_plane(case, axis) for axis in case.axes],
        "channels": [channel.describe() for channel in case.channels],
        "layers": case.layers,
        "remarks": _remarks_on_layers(case),
        "scale": case.scale,
        "ticks": _ticks_of(case.scale),
        "places": places_of(case),
        "notices": case.notices,
    }


def describe_alternatives(case: OpenCase, layer: str, structure: str) -> list[dict[str, object]]:
    """Return the name and colour of each plausible outline or each rater's truth, and the size of a structure in it."""
    values, is_in_pixels = case.values_in(structure), case.outline_file.is_in_pixels
    voxel_size, unit = (1, "pixels") if is_in_pixels else (case.grid.voxel_size, UNITS[case.grid.size_name])
    described: list[dict[str, object]] = []
    for one in case.overlays.plausible_outlines if layer == "outlines" else case.overlays.truths:
        count = count_voxels([mask for mask in one.masks if mask.value in values or not values], case.grid.shape)
        described.append({"name": one.name, "colour": one.colour, "size": {"value": count * voxel_size, "unit": unit}})
    return described


def _ticks_of(scale: str) -> list[float]:
    if scale not in SCALES:
        return [0, 0.5, 1]
    low, high = SCALES[scale]
    return [float(f"1e{power}") for power in range(low, high + 1)]


def _remarks_on_layers(case: OpenCase) -> dict[str, str]:
    """Return by layer why the case lacks it, or what must be known of it."""
    remarks = {"margins": _remark_on_margins(case)}
    if case.maps.keys() - {"disagreement"} and not case.overlays.has_plausible_outlines:
        remarks["outlines"] = "To get plausible outlines, predict with --num_outlines."
    if case.ellipses and not case.ellipses.is_calibrated:
        remarks["ellipses"] = "The ellipses are uncalibrated: they show the model's own spread, and promise nothing."
    return {layer: text for layer, text in remarks.items() if text}


def _remark_on_margins(case: OpenCase) -> str:
    run, with_margins = case.run, case.overlays.values_with_margins
    row, structures = run.case_rows[case.name], [own for own in run.structure_rows[case.name] if own["label"].isdigit()]
    void = [own["structure"] for own in structures if is_void(row, own) and int(own["label"]) not in with_margins]
    if with_margins:
        return f"There are no margins round {', '.join(void)}, for which nothing is promised." if void else ""
    if void and len(void) == len(structures):
        return "There are no margins, since nothing is promised for this case."
    if "margin_share" in next(iter(structures), ()):
        return "There are no margins, since nothing was found for which the calibration has them."
    if number_in(row, "interval_level") is not None:
        return "To get margins, predict with --margins."
    return "Margins need a calibration, and --margins." if case.maps.keys() - {"disagreement"} else ""

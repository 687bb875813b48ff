"""How the page shows an open case, as plain values for JSON."""

import numpy as np
from nibabel.affines import obliquity

from monai_uq.base.grid import UNITS
from monai_uq.report.encoding import SCALES
from monai_uq.runs.columns import number_in
from monai_uq.runs.masks import count_voxels
from monai_uq.runs.unfamiliar import is_void
from monai_uq.viewer.boxes import bounds_of, inside_of, shape_of
from monai_uq.viewer.case import OpenCase
from monai_uq.viewer.guide import places_of
from monai_uq.viewer.history import Step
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
    values = case.values_in(structure)
    described: list[dict[str, object]] = []
    for one in case.overlays.plausible_outlines if layer == "outlines" else case.overlays.truths:
        count = count_voxels([mask for mask in one.masks if mask.value in values or not values], case.grid.shape)
        described.append({"name": one.name, "colour": one.colour, "size": _size_of(case, count)})
    return described


def describe_step(case: OpenCase, step: Step) -> dict[str, object]:
    """Return a step's name, its box, and what it has added to and removed from each structure of the present label.

    The reader sees one slice, and so must be told how far an edit has reached.
    """
    box, structures = bounds_of(flip.box for flip in step.flips), []
    for flip in step.flips:
        present = [mask for mask in case.label.masks if mask.value == flip.value]
        num_added = np.count_nonzero(flip.inside & inside_of(present, flip.box))
        structures.append(
            {
                "structure": case.names.get(flip.value, f"label {flip.value}"),
                "added": _size_of(case, num_added),
                "removed": _size_of(case, np.count_nonzero(flip.inside) - num_added),
                "is_gone": not present,
            }
        )
    return {
        "step": step.name,
        "box": [(side.start, side.stop) for side in box] if step.flips else None,
        "num_slices": shape_of(box)[case.axes[0]],
        "num_new_pieces": step.num_new_pieces,
        "structures": structures,
    }


def _size_of(case: OpenCase, num_voxels: int | np.integer) -> dict[str, object]:
    if case.outline_file.is_in_pixels:
        return {"value": int(num_voxels), "unit": "pixels"}
    return {"value": int(num_voxels) * case.grid.voxel_size, "unit": UNITS[case.grid.size_name]}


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

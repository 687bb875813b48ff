"""A rater's label, with the values of the structures that it was scored against."""

from collections.abc import Mapping
from pathlib import Path

from monai_uq.base.grid import Grid
from monai_uq.base.regions import Mask
from monai_uq.io.formats import is_nifti
from monai_uq.io.label_tables import value_names
from monai_uq.io.pictures import WHITE, is_picture
from monai_uq.io.structure_names import match_values, name_key
from monai_uq.runs.inputs import CaseInputs
from monai_uq.runs.volumes import open_volume, read_masks
from monai_uq.viewer.boxes import bounds_of, inside_of


def read_truth(path: Path, grid: Grid, names: Mapping[int, str], inputs: CaseInputs, scan: Path | None) -> list[Mask]:
    """Return the masks of a true label, so that choosing a structure shows its own truth and no other.

    Args:
        names: of the run's structures, by label value.
        scan: the series that a DICOM label refers to.
    """
    if path.is_dir():
        return _of_folder(path, grid, names, scan)
    masks = read_masks(path, grid, names, scan)
    if is_picture(path) and len(names) == 1 and [mask.value for mask in masks] == [WHITE]:
        return [_joined(min(names), masks)]
    # Other files say themselves what they hold, and nested structures have the values of their label.
    is_bare = is_picture(path) or (is_nifti(path) and open_volume(path).volumes == 1)
    if not is_bare or value_names(path) or inputs.regions or not (inputs.label_names or inputs.label_regions):
        return masks
    regions = {name_key(name): values for name, values in inputs.label_regions.items()}
    matched = match_values(names, inputs.label_names)
    truth = []
    for value, name in names.items():
        parts = regions.get(name_key(name)) or matched.get(value, ())
        if own := [mask for mask in masks if mask.value in parts]:
            truth.append(_joined(value, own))
    return truth


def _of_folder(folder: Path, grid: Grid, names: Mapping[int, str], scan: Path | None) -> list[Mask]:
    """Return the masks in a folder whose files are named after the structures."""
    # They import torch, which a label in one NIfTI file does not need.
    from monai_uq.io.images import image_stem
    from monai_uq.io.labels import mask_files

    files = {name_key(image_stem(file)) or image_stem(file): file for file in mask_files(folder)}
    truth = []
    for value, name in names.items():
        file = files.get(name_key(name) or name)
        if file and (masks := read_masks(file, grid, {}, scan)):
            truth.append(_joined(value, masks))
    return truth


def _joined(value: int, masks: list[Mask]) -> Mask:
    box = bounds_of(mask.box for mask in masks)
    return Mask(value, box, inside_of(masks, box))

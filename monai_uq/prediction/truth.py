"""A case's true structures, on the grid of its prediction."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from scipy import ndimage

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.images import image_stem, source_of
from monai_uq.io.input_grid import affine_of
from monai_uq.io.labels import mask_files, misses_its_image, read_label, read_label_on
from monai_uq.io.pictures import ROWS_FIRST_KEY, WHITE, is_picture
from monai_uq.io.placing import blank_on
from monai_uq.io.segments import as_label_values, read_segments, segment_names
from monai_uq.io.structure_names import plain_name
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.structures import nearest_voxels
from monai_uq.prediction.voxels import VoxelPrediction

# For each label value whose truth is known, its flat indices on the grid of the maps, in rising order.
TrueVoxels = dict[int, np.ndarray]


def read_truth(case: Case, prediction: VoxelPrediction, values_are_arbitrary: bool = False) -> TrueVoxels:
    """From the case's "label": one value a voxel, one mask a channel, named segments, or a folder of masks.

    Args:
        values_are_arbitrary: the prediction's structures have only names, so that its values say nothing.
    """
    path, values = Path(case["label"]), [found.value for found in prediction.structures]
    true_names = case.get("label_names") or {}
    parts = _true_values(prediction, true_names, values_are_arbitrary)
    segments = segment_names(path)
    if segments:
        drawn = [name for name in segments.values() if plain_name(name)]
        are_own = _names_are_own(path, prediction, true_names)
        names = prediction.names if are_own else true_names or prediction.names
        if len(values) > 1:
            _require_names(path, drawn, names)
        by_value = _read_segments(path, names, prediction, strict=not values_are_arbitrary)
        if are_own:
            return by_value
        # What a file does not list has not been outlined, and so is not known to be absent.
        parts = {value: own for value, own in parts.items() if not drawn or by_value.keys() & own}
        by_value = {value: voxels for value, voxels in by_value.items() if len(voxels)}
    elif path.is_dir():
        files = {plain_name(image_stem(file)): file for file in mask_files(path)}
        chosen = {value: files.get(plain_name(prediction.name_of(value))) for value in values}
        truth = {value: np.flatnonzero(_placed(file, prediction)) for value, file in chosen.items() if file}
        return _require_any(truth, path, prediction)
    else:
        label = _placed(path, prediction)
        if len(label) > 1:
            return _from_masks(label, values, path)
        by_value = _voxels_by_value(label)
        if len(values) == 1 and is_picture(path) and set(by_value) == {WHITE}:
            return {values[0]: by_value[WHITE]}
    truth = {value: _union(by_value, own) for value, own in parts.items()}
    others = sorted(set(by_value).difference(*parts.values()))
    if values_are_arbitrary:
        return _require_any(truth, path, prediction)
    if others and prediction.has_fixed_structures:
        raise InputError(
            f"{path}: holds the label value(s) {', '.join(map(str, others[:5]))}, but the model's are {values}. "
            "Mend the file, or give the model's own values with --labels, as in 1=liver 4=tumour."
        )
    return truth | {value: by_value[value] for value in others}


def truth_from_classes(label: Any, prediction: VoxelPrediction, case: str) -> TrueVoxels:
    """From a loaded label (C, *spatial) on any grid: class indices, or one mask a class or structure."""
    values, frame = without_metadata(torch.as_tensor(label)).float().cpu(), prediction.frame
    structures = [found.value for found in prediction.structures]
    is_whole = bool(((values - values.round()).abs() < 0.01).all())
    fits = values.dim() == frame.dim() and len(values) in (1, len(structures), len(structures) + 1)
    if not (fits and is_whole and values.max() <= len(structures)):
        raise InputError(
            f"{case}: its label has the shape {tuple(values.shape)} and values up to {values.max():g}, but scores need "
            f"one class index a voxel, from 0 to {len(structures)}. Put its channel first, and resample it with "
            'mode="nearest".'
        )
    nearest = _nearest_in_label(label, values.shape[1:], prediction)
    classes = values.round().int().flatten(1).numpy()
    if nearest is not None:
        classes = classes[:, nearest] * (nearest >= 0)
    if values.any() and not classes.any():
        raise InputError(
            f"{source_of(frame)}: its label lies elsewhere in world space. Give the label the image's affine, and the "
            "same spatial preprocessing or none."
        )
    if len(classes) > 1:
        return _from_masks(classes, structures, case)
    return {value: np.flatnonzero(classes[0] == index) for index, value in enumerate(structures, start=1)}


def _nearest_in_label(label: Any, shape: tuple[int, ...], prediction: VoxelPrediction) -> np.ndarray | None:
    """For each voxel of the maps, the flat index of the label's, or -1. None if the two grids are one."""
    frame = prediction.frame
    affine = affine_of(label) if isinstance(label, MetaTensor) else None
    is_unplaced = affine is None or ("spatial_shape" not in label.meta and np.allclose(affine, np.eye(4)))
    if isinstance(prediction, SampledPrediction) and shape == prediction.sampled.frame.shape[1:] and is_unplaced:
        # It never knew its place, so it is taken to have gone through the preprocessing with the image.
        affine = affine_of(prediction.sampled.frame)
    if affine is None and shape != frame.shape[1:]:
        raise InputError(
            f"A label of the size {tuple(shape)} has no affine, and the maps are {tuple(frame.shape[1:])}."
        )
    if affine is None:
        return None
    to_label = np.linalg.solve(affine, affine_of(frame))
    if shape == frame.shape[1:] and np.allclose(to_label, np.eye(4), atol=0.01 / max(shape)):
        return None
    return nearest_voxels(to_label, frame.shape[1:], shape)


def _names_are_own(path: Path, prediction: VoxelPrediction, true_names: Mapping[int, str]) -> bool:
    """Whether its segments are called as the structures are, and the data set's names add nothing to that."""
    held, own, true = (
        set(map(plain_name, names.values())) - {""} for names in (segment_names(path), prediction.names, true_names)
    )
    return bool(held & own) and held & true <= own


def _require_names(path: Path, drawn: list[str], names: Mapping[int, str]) -> None:
    """Segments are numbered as they were drawn, so where they have names, only those say which is which."""
    if drawn and not any(plain_name(name) for value, name in names.items() if value):
        raise InputError(
            f"{path}: names its segments ({', '.join(drawn[:10])}), but the model's structures have no names to match "
            "them with. Give those with --labels, in the order of their values."
        )


def _read_segments(path: Path, names: Mapping[int, str], prediction: VoxelPrediction, strict: bool) -> TrueVoxels:
    """Where the model gives a voxel one label, so must the truth."""
    structures = read_segments(path, names, _image_of(prediction), strict)
    if prediction.structures_overlap or len(structures) < 2:
        return structures
    label = as_label_values(structures, prediction.grid.shape).ravel()
    return {value: voxels[label[voxels] == value] for value, voxels in structures.items()}


def _voxels_by_value(label: np.ndarray) -> TrueVoxels:
    return {int(value): voxels for value, (voxels,) in ndimage.value_indices(label.ravel(), ignore_value=0).items()}


def _image_of(prediction: VoxelPrediction) -> MetaTensor:
    image = blank_on(prediction.grid, source_of(prediction.frame))
    image.meta[ROWS_FIRST_KEY] = prediction.frame.meta.get(ROWS_FIRST_KEY)
    return image


def _placed(path: Path, prediction: VoxelPrediction) -> np.ndarray:
    """The whole numbers (C, *spatial) of a label at the image's voxels, in the order of the maps'."""
    image, frame = _image_of(prediction), prediction.frame
    if is_picture(source_of(image)):
        label = read_label(path, allow_masks=True)
        values = label.as_tensor().swapaxes(1, 2) if image.meta[ROWS_FIRST_KEY] else label.as_tensor()
        if values.shape[1:] != image.shape[1:]:
            raise misses_its_image(label, image)
    else:
        values = read_label_on([image], path, allow_masks=True).as_tensor()
    if (values - values.round()).abs().max() > 0.01 or values.min() < -0.01:
        raise InputError(f"{path}: holds other values than whole numbers from 0. Save it as a label.")
    return values.round().int().reshape(len(values), *frame.shape[1:]).numpy()


def _true_values(
    prediction: VoxelPrediction, true_names: Mapping[int, str], values_are_arbitrary: bool
) -> dict[int, tuple[int, ...]]:
    """The data set's values in each structure: the one with its name, or else its own."""
    value_of = {plain_name(name): int(value) for value, name in true_names.items() if int(value) and plain_name(name)}
    own = {found.value: plain_name(prediction.name_of(found.value)) for found in prediction.structures}
    by_name: dict[int, tuple[int, ...]] = {value: (value_of[name],) for value, name in own.items() if name in value_of}
    if values_are_arbitrary:
        is_only_structure = len(own) == 1 and len(value_of) <= 1
        return by_name or ({value: tuple(value_of.values()) or (1,) for value in own} if is_only_structure else {})
    if not prediction.regions and len(by_name) == len(own):
        return by_name
    return {value: prediction.regions.get(value, (value,)) for value in own}


def _from_masks(masks: np.ndarray, values: list[int], source: Any) -> TrueVoxels:
    if len(masks) not in (len(values), len(values) + 1):
        raise InputError(
            f"{source}: has {len(masks)} channels, but the model has {len(values)} structure(s). Save one whole "
            "number a voxel, or one mask a structure."
        )
    return {value: np.flatnonzero(mask) for value, mask in zip(values, masks[-len(values) :], strict=True)}


def _union(by_value: Mapping[int, np.ndarray], values: tuple[int, ...]) -> np.ndarray:
    return np.sort(np.concatenate([np.zeros(0, dtype=np.int64), *(by_value[key] for key in values if key in by_value)]))


def _require_any(truth: TrueVoxels, path: Path, prediction: VoxelPrediction) -> TrueVoxels:
    if not truth:
        names = [prediction.name_of(found.value) for found in prediction.structures]
        raise InputError(
            f"{path}: names none of the predicted structures, such as {names[0]!r}. Name its values in a dataset.json "
            f"beside the list, or with --labels, as in 1={names[0]}."
        )
    return truth

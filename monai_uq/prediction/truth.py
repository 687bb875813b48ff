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
from monai_uq.io.images import image_stem, read_image, source_of
from monai_uq.io.input_grid import affine_of
from monai_uq.io.labels import blank_on, in_frame_of, mask_files, misses_its_image, plain_name, read_label
from monai_uq.io.pictures import ROWS_FIRST_KEY, WHITE, is_picture
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.structures import nearest_voxels
from monai_uq.prediction.voxels import VoxelPrediction

# For each label value whose truth is known, its flat indices on the grid of the maps, in rising order.
TrueVoxels = dict[int, np.ndarray]


def read_truth(case: Case, prediction: VoxelPrediction, values_are_arbitrary: bool = False) -> TrueVoxels:
    """From the case's "label": one value a voxel, one mask a channel, or a folder with a mask for each structure.

    Args:
        values_are_arbitrary: the prediction's structures have only names, so that its values say nothing.
    """
    path, values = Path(case["label"]), [found.value for found in prediction.structures]
    if path.is_dir():
        files = {plain_name(image_stem(file)): file for file in mask_files(path)}
        chosen = {value: files.get(plain_name(prediction.name_of(value))) for value in values}
        truth = {value: np.flatnonzero(_placed(read_image(file), prediction)) for value, file in chosen.items() if file}
        return _require_any(truth, path, prediction)
    names = case.get("label_names") or {0: "background", **prediction.names}
    label = _placed(read_label(path, names, allow_masks=True), prediction)
    if len(label) > 1:
        return _from_masks(label, values, path)
    by_value = {int(value): voxels for value, (voxels,) in ndimage.value_indices(label.ravel(), ignore_value=0).items()}
    if len(values) == 1 and is_picture(path) and set(by_value) == {WHITE}:
        return {values[0]: by_value[WHITE]}
    parts = _true_values(prediction, case.get("label_names") or {}, values_are_arbitrary)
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


def _placed(label: MetaTensor, prediction: VoxelPrediction) -> np.ndarray:
    """The whole numbers (C, *spatial) of a label that covers the image's own voxels, in the order of the maps'."""
    grid, frame = prediction.grid, prediction.frame
    reference = blank_on(grid, source_of(frame))
    if is_picture(source_of(frame)):
        values = label.as_tensor().swapaxes(1, 2) if frame.meta.get(ROWS_FIRST_KEY) else label.as_tensor()
        placed: Any = values if values.shape[1:] == grid.shape else None
    else:
        placed = in_frame_of(label, reference)
    if placed is None:
        raise misses_its_image(label, reference)
    values = without_metadata(placed)
    if (values - values.round()).abs().max() > 0.01 or values.min() < -0.01:
        raise InputError(f"{source_of(label)}: holds other values than whole numbers from 0. Save it as a label.")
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

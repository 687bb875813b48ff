"""A case's true structures, on the grid of its prediction."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Voxels, joined
from monai_uq.cases.case import Case
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.images import PHASE_KEY, image_stem, source_of
from monai_uq.io.input_grid import affine_of
from monai_uq.io.labels import (
    mask_files,
    misses_its_image,
    names_of_values,
    read_label,
    read_label_on,
    unmatched_values,
)
from monai_uq.io.pictures import ROWS_FIRST_KEY, WHITE, is_picture
from monai_uq.io.placing import blank_on
from monai_uq.io.segments import as_label_values, read_segments, segment_names
from monai_uq.io.structure_names import match_values, name_key, plain_name, values_by_name
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.doubt import nearest_voxels
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.voxel_sets import group_by_value

# A structure is nested in another that holds this share of it.
_NESTED_SHARE = 0.8


def read_truth(case: Case, prediction: Prediction, values_are_arbitrary: bool = False) -> Truth:
    """Return the truth in the case's first label: a value a voxel, a mask a channel, segments, or a folder of masks.

    Args:
        values_are_arbitrary: the prediction's structures have only names, so that its values say nothing.
    """
    path = case.labels[0]
    label = None if path.is_dir() or segment_names(path) else _placed(path, prediction)
    truth = Truth(_read_structures(case, label, prediction, values_are_arbitrary))
    if case.ignored_value is None or label is None:
        return truth
    ignored = _marked(label[0] == case.ignored_value)
    if len(ignored) == math.prod(prediction.shape):
        raise InputError(f"{path}: has the ignore label everywhere, so nothing can be scored. Leave out the case.")
    return replace(truth, ignored=ignored)


def _read_structures(
    case: Case, label: np.ndarray | None, prediction: Prediction, values_are_arbitrary: bool
) -> Voxels:
    """Return the true structures. ``label`` holds the values of the case's file, unless that has segments."""
    path, values = case.labels[0], prediction.values
    true_names = dict(case.label_names)
    segments = segment_names(path)
    drawn = [name for name in segments.values() if plain_name(name)]
    if segments:
        are_own = _names_are_own(path, prediction, true_names)
        names = prediction.names if are_own else true_names or prediction.names
        if len(values) > 1:
            _require_names(path, drawn, names)
        by_value = _one_label_a_voxel(
            read_segments(path, names, _image_of(prediction), strict=not values_are_arbitrary), prediction
        )
        if are_own:
            return by_value
    elif label is None:
        files = {name_key(image_stem(file)) or image_stem(file): file for file in mask_files(path)}
        chosen = {value: files.get(name_key(name) or name) for value, name in _names_of(prediction).items()}
        truth = {value: _marked(_placed(file, prediction) != 0) for value, file in chosen.items() if file}
        return _one_label_a_voxel(_require_any(truth, path, prediction), prediction)
    else:
        if len(label) > 1:
            return _from_masks(label, prediction, path)
        by_value, true_names = group_by_value(label), names_of_values(path, true_names)
        by_value = {value: voxels for value, voxels in by_value.items() if value != case.ignored_value}
        if len(values) == 1 and is_picture(path) and set(by_value) == {WHITE}:
            return {values[0]: by_value[WHITE]}
    regions = _stated_regions(prediction, case.label_regions, true_names, path)
    parts = _true_values(prediction, true_names, regions, values_are_arbitrary)
    # What a file of segments does not list has not been outlined, and so is not known to be absent.
    known = {value: own for value, own in parts.items() if not drawn or by_value.keys() & own}
    truth = {value: joined(by_value[part] for part in own if part in by_value) for value, own in known.items()}
    if not segments:
        _refuse_nested_prediction(prediction, truth, regions, path)
    if values_are_arbitrary:
        return _require_any(truth, path, prediction)
    others = sorted({value for value, voxels in by_value.items() if len(voxels)}.difference(*parts.values()))
    if (others and (prediction.has_fixed_structures or set(others) & set(values))) or (values and not parts):
        held = {value: true_names.get(value, "") for value in others} or true_names
        raise unmatched_values(path, held, _names_of(prediction))
    return truth | {value: by_value[value] for value in others}


def truth_from_classes(label: torch.Tensor | np.ndarray, prediction: Prediction, case: str) -> Voxels:
    """Return the truth in a loaded label (C, *spatial) on any grid: class indices, or one mask a class or structure."""
    values, frame = without_metadata(torch.as_tensor(label)).float().cpu(), prediction.frame
    structures = prediction.values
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
        return _from_masks(classes, prediction, case)
    return {value: np.flatnonzero(classes[0] == index) for index, value in enumerate(structures, start=1)}


def _nearest_in_label(
    label: torch.Tensor | np.ndarray, shape: tuple[int, ...], prediction: Prediction
) -> np.ndarray | None:
    """Return for each voxel of the maps the flat index of the label's, or -1; or None if the grids are one."""
    frame = prediction.frame
    affine = affine_of(label) if isinstance(label, MetaTensor) else None
    is_unplaced = affine is None or (
        "spatial_shape" not in getattr(label, "meta", {}) and np.allclose(affine, np.eye(4))
    )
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


def _names_are_own(path: Path, prediction: Prediction, true_names: Mapping[int, str]) -> bool:
    """Whether its segments are called as the structures are, and the data set's names add nothing to that."""
    held, own, true = (
        set(map(name_key, names.values())) - {""} for names in (segment_names(path), prediction.names, true_names)
    )
    return bool(held & own) and held & true <= own


def _require_names(path: Path, drawn: list[str], names: Mapping[int, str]) -> None:
    """Segments are numbered as they were drawn, so where they have names, only those say which is which."""
    if drawn and not any(plain_name(name) for value, name in names.items() if value):
        raise InputError(
            f"{path}: names its segments ({', '.join(drawn[:10])}), but the model's structures have no names to match "
            "them with. Give those with --labels, in the order of their values."
        )


def _one_label_a_voxel(structures: Voxels, prediction: Prediction) -> Voxels:
    """Where the model gives a voxel one label, so must the truth. The smaller of two structures then stays."""
    if prediction.structures_overlap or len(structures) < 2:
        return structures
    label = as_label_values(structures, prediction.grid.shape).ravel()
    return {value: voxels[label[voxels] == value] for value, voxels in structures.items()}


def _image_of(prediction: Prediction) -> MetaTensor:
    image = blank_on(prediction.grid, source_of(prediction.frame))
    image.meta.update({key: prediction.frame.meta.get(key) for key in (ROWS_FIRST_KEY, PHASE_KEY)})
    return image


def _placed(path: Path, prediction: Prediction) -> np.ndarray:
    """Return the whole numbers (C, *spatial) of a label at the image's voxels, in the order of the maps'."""
    image, frame = _image_of(prediction), prediction.frame
    if is_picture(source_of(image)):
        label = read_label(path, allow_masks=True)
        values = label.as_tensor().swapaxes(1, 2) if image.meta[ROWS_FIRST_KEY] else label.as_tensor()
        if values.shape[1:] != image.shape[1:]:
            raise misses_its_image(label, image)
    else:
        values = read_label_on([image], path, allow_masks=True, compact=True).as_tensor()
    stored = values.numpy().reshape(len(values), *frame.shape[1:])
    is_whole = stored.dtype.kind != "f" or np.abs(stored - stored.round()).max() <= 0.01
    if not is_whole or stored.min() < -0.01:
        raise InputError(f"{path}: holds other values than whole numbers from 0. Save it as a label.")
    return stored.round().astype(np.int32) if stored.dtype.kind == "f" else stored


def _marked(mask: np.ndarray) -> np.ndarray:
    """Return the flat indices of a mask. NumPy is slow to find them where it lies in memory as in its file."""
    return group_by_value(mask).get(1, joined(()))


def _names_of(prediction: Prediction) -> dict[int, str]:
    return {region.value: region.name for region in prediction.regions}


def _stated_regions(
    prediction: Prediction, true_regions: Mapping[str, Sequence[int]], true_names: Mapping[int, str], path: Path
) -> dict[int, tuple[int, ...]]:
    """Return the values in each structure that is a region, as the data set lists them, or else the model."""
    own, by_key = _names_of(prediction), {name_key(name) or name: values for name, values in true_regions.items()}
    listed = {value: by_key.get(name_key(name) or name) for value, name in own.items()}
    # Classes that exclude each other are not the regions that contain each other, even if they share a name.
    can_be_regions = prediction.structures_overlap or len(own) == 1
    stated = {value: tuple(values) for value, values in listed.items() if values and can_be_regions}
    for value, named in values_by_name(own, true_names).items():
        if (
            value in prediction.nested_values
            and len(stated) < len(own)
            and set(named) - set(prediction.nested_values[value])
        ):
            raise InputError(
                f"{path}: has the value {named[0]} for {own[value]}, but that region of the model holds "
                f"{list(prediction.nested_values[value])}. List each region's values in the data set's dataset.json."
            )
    return {**prediction.nested_values, **stated}


def _true_values(
    prediction: Prediction,
    true_names: Mapping[int, str],
    regions: Mapping[int, tuple[int, ...]],
    values_are_arbitrary: bool,
) -> dict[int, tuple[int, ...]]:
    """Return the data set's values in each structure: its region, or the one with its name, or else its own."""
    own = _names_of(prediction)
    parts = (values_by_name if values_are_arbitrary else match_values)(own, true_names) | dict(regions)
    named = {value: name for value, name in true_names.items() if value and plain_name(name)}
    if values_are_arbitrary and not parts and len(own) == 1 and len(named) <= 1:
        # One structure on each side can only be meant for the other, unless their names rule that out.
        (value, name), true_value = *own.items(), next(iter(named), 1)
        return {value: (true_value,)} if match_values({true_value: name}, named) else {}
    return {value: parts[value] for value in own if value in parts}


def _refuse_nested_prediction(prediction: Prediction, truth: Voxels, regions: Collection[int], path: Path) -> None:
    """A label with one value a voxel has no structure within another, so that a nested one needs its region."""
    if not prediction.structures_overlap:
        return
    predicted = {region.value: region.voxels for region in prediction.regions}
    shape = prediction.frame.shape[1:]
    true_label = as_label_values(truth, shape).ravel()
    for outer in truth.keys() - regions:
        for inner, count in zip(*np.unique(true_label[predicted[outer]], return_counts=True), strict=True):
            is_covered = inner not in (0, outer) and 2 * count > len(truth[inner])
            if is_covered and _lies_within(predicted[inner], predicted[outer]):
                raise InputError(
                    f"{path}: has one value a voxel, but the predicted {prediction.name_of(inner)!r} lies within "
                    f"{prediction.name_of(outer)!r}. Say which values make up each region in a dataset.json among "
                    'the labelled data or the predictions, as in {"labels": {"whole": [1, 2], "core": [2]}}, with the '
                    "structures' names from --labels; or in a Case's label_regions. Or save one mask a structure."
                )


def _lies_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    return np.isin(inner, outer, assume_unique=True).sum() > _NESTED_SHARE * len(inner)


def _from_masks(masks: np.ndarray, prediction: Prediction, source: Path | str) -> Voxels:
    """Return the truth in masks (C, ...), whose last channels are the model's structures in their order."""
    values = list(_names_of(prediction))
    if len(masks) not in (len(values), len(values) + 1):
        raise InputError(
            f"{source}: has {len(masks)} channels, but the model has {len(values)} structure(s). Save one whole "
            "number a voxel, or one mask a structure."
        )
    channels = masks[-len(values) :]
    by_value = dict(zip(prediction.nested_values or values, map(_marked, channels != 0), strict=True))
    if not prediction.structures_overlap:
        shared = np.flatnonzero(np.count_nonzero(channels, axis=0) > 1)
        if any(_lies_within(voxels, shared) for voxels in by_value.values()):
            raise InputError(
                f"{source}: its masks are regions that lie within each other, but the model gives a voxel one label. "
                "Save the truth with the model's values, and score the regions with --unions."
            )
    return {value: by_value[value] for value in values}


def _require_any(truth: Voxels, path: Path, prediction: Prediction) -> Voxels:
    if not truth:
        names = [region.name for region in prediction.regions]
        raise InputError(
            f"{path}: names none of the predicted structures, such as {names[0]!r}. Name its values in a dataset.json "
            f"beside the list, or with --labels, as in 1={names[0]}."
        )
    return truth

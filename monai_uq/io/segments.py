"""Files that name their structures: 3D Slicer's segments, DICOM Segmentations and RT Structure Sets."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Voxels, joined
from monai_uq.io.dicom_files import dicom_label_at
from monai_uq.io.dicom_headers import DicomLabel
from monai_uq.io.dicom_labels import read_dicom_structures
from monai_uq.io.formats import PathLike
from monai_uq.io.slicer_files import read_slicer_segments, slicer_segment_names
from monai_uq.io.structure_names import name_key, names_conflict, plain_name

logger = logging.getLogger(__name__)

# A segment's layer and value in a file of Slicer's. In a DICOM file, the layer is 0 and the value is its number.
_Key = tuple[int, int]


def segment_names(path: PathLike) -> dict[_Key, str]:
    """Return the names of a file's segments by layer and value. A file of another kind has none."""
    label = dicom_label_at(Path(path))
    return _by_key(label.names) if label else slicer_segment_names(Path(path))


def read_segments(path: PathLike, names: Mapping[int, str], image: MetaTensor, strict: bool = True) -> Voxels:
    """Return the structures with these ``names``, by label value, on the grid of ``image``. They may overlap.

    Segments are numbered in the order in which they were drawn, so those with names get their values from ``names``.
    A DICOM file holds whatever a clinic has outlined: its other structures are passed over, and one that it lacks is
    left out of the result.

    Args:
        strict: a file of Slicer's may hold no other structure, and one that it lacks is empty.
    """
    path, held = Path(path), segment_names(path)
    structures = {int(value): name for value, name in names.items() if int(value)}
    label = dicom_label_at(path)
    value_of = _values_of(held, structures, label)
    # A model with one "lung" gets the segments of both sides.
    whole_of = _values_by_name(_by_key(label.unsided_names), structures) if label else {}
    if not (value_of or whole_of) and (label or not strict):
        raise InputError(
            f"{path}: holds {_listed(held.values())}, but the structures are {_listed(structures.values())}. Rename "
            "its own, or give their names with --labels."
        )
    if label:
        by_number = read_dicom_structures(label, {number for _, number in value_of | whole_of}, image)
        drawn = {(0, number): voxels for number, voxels in by_number.items()}
    else:
        drawn = read_slicer_segments(path, image)
    # Slicer's reader leaves out an empty segment. DICOM's leaves out one that was drawn on another series or phase.
    parts: dict[int, list[np.ndarray]] = {} if label else {value: [] for value in value_of.values()}
    for key, voxels in drawn.items():
        values = {own[key] for own in (value_of, whole_of) if key in own}
        for value in values:
            parts.setdefault(value, []).append(voxels)
        if strict and not values:
            raise InputError(
                f"{path}: holds the segment {held[key]!r}, but the structures are {_listed(structures.values())}. "
                "Rename or remove the segment."
            )
    lacking = {value: name for value, name in structures.items() if value not in parts}
    if strict and not label:
        parts |= {value: [] for value in lacking}
    elif lacking:
        logger.info("%s: has no outline of %s.", path, _listed(lacking.values()))
    return {value: joined(own) for value, own in sorted(parts.items())}


def structures_in(path: PathLike) -> dict[int, str]:
    """Return the names of a file's segments, by the values that they get where nothing else names them."""
    held = segment_names(path)
    return {value: held[key] for key, value in _values_of(held, {}, None).items()}


def as_label_values(structures: Voxels, shape: Collection[int]) -> np.ndarray:
    """Return a label with one value a voxel. Where structures overlap, as a tumour in its organ, the smaller stays."""
    label = np.zeros(tuple(shape), dtype=np.int32)
    for value, voxels in sorted(structures.items(), key=lambda pair: -len(pair[1])):
        label.ravel()[voxels] = value
    return label


def _values_of(held: Mapping[_Key, str], structures: Mapping[int, str], label: DicomLabel | None) -> dict[_Key, int]:
    """Return the label value of each segment that has one. Named DICOM structures never go by their numbers."""
    are_named = any(map(plain_name, structures.values()))
    # One segment cannot be mistaken for another where there is only one structure, but a plan may have only its BODY.
    if len(held) == len(structures) == 1 and not (label and label.is_structure_set and are_named):
        return {} if names_conflict(*held.values(), *structures.values()) else dict.fromkeys(held, *structures)
    has_names = any(map(plain_name, held.values()))
    # Each layer counts from 1 again, and a DICOM segment may have the number 0.
    needs_places = len({value for _, value in held} - {0}) < len(held)
    values = _values_by_name(held, structures)
    for place, (key, name) in enumerate(held.items(), start=1):
        unnamed_value = re.fullmatch(r"label (\d+)", name)
        if unnamed_value and int(unnamed_value[1]):
            values[key] = int(unnamed_value[1])
        elif not has_names or not (label or are_named):
            values[key] = place if needs_places else key[1]
    return values


def _values_by_name(held: Mapping[_Key, str], structures: Mapping[int, str]) -> dict[_Key, int]:
    """Return the label value of each segment that has the name of a structure."""
    value_of = {name_key(name): value for value, name in structures.items() if plain_name(name)}
    return {key: value_of[name_key(name)] for key, name in held.items() if name_key(name) in value_of}


def _by_key(names: Mapping[int, str]) -> dict[_Key, str]:
    return {(0, number): name for number, name in names.items()}


def _listed(names: Collection[str]) -> str:
    return ", ".join(list(names)[:10]) + (" and more" if len(names) > 10 else "")

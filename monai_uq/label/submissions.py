"""From the file that a viewer submits to a training label. Segments are matched by name, and bands never pass."""

from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import apply_affine

from monai_uq.base.errors import InputError
from monai_uq.io.dicom_files import dicom_label_at
from monai_uq.io.images import describe_grid, read_image, source_of
from monai_uq.io.input_grid import input_grid
from monai_uq.io.labels import misses_its_image, read_label_on
from monai_uq.io.pictures import WHITE, is_picture
from monai_uq.io.placing import in_frame_of
from monai_uq.io.planes import read_mask_picture
from monai_uq.io.segments import as_label_values, segment_names
from monai_uq.label.files import blank_study, holds_bands
from monai_uq.label.prediction import BANDS
from monai_uq.label.served import ServedModel
from monai_uq.upstream.untyped import LabelJson

# In a stored label's info: the file holds the model's own values.
CONVERTED = "uq_converted"


def read_submission(served: ServedModel, path: str, info: LabelJson, image_path: str) -> MetaTensor:
    """Return the label values (1, X, Y, Z) on the image's grid, as the model numbers them.

    Args:
        path: a label map, Slicer's ``.seg.nrrd`` with its layers, OHIF's ``.bin``, or a DICOM label.
        info: what came with it. If that names no segments, the file must hold the model's own values.
    """
    image = blank_study(image_path)
    if dicom_label_at(Path(path)):
        structures = {value: name for name, value in served.segments.items()}
        return MetaTensor(read_label_on([image], path, structures).as_tensor().long(), meta=dict(image.meta))
    layers = _read_layers(path, image, served)
    if np.abs(layers - layers.round()).max() > 0.01:
        raise InputError(f"{path}: holds fractions, so it is no label map. Submit whole-numbered segments.")
    layers = layers.round().astype(int)
    in_header = segment_names(path)
    names = (
        in_header
        or _segments_in_info(info, layers)
        or {(0, value): segment for value, segment in served.labels.items()}
    )
    known = {name: value for value, name in served.labels.items()} | served.segments
    value_of = {name.casefold(): value for name, value in known.items()}
    masks: dict[int, np.ndarray] = {}
    for index, layer in enumerate(layers):
        for value in np.unique(layer[layer != 0]).tolist():
            name = names.get((index, value))
            # Only in a file of segments is the anatomy whole beneath a band.
            if name in BANDS and in_header:
                continue
            if name in BANDS:
                raise InputError(
                    f"The segment {name} shows uncertainty, and would hide the anatomy beneath it. Remove the "
                    "uncertainty segments, and submit again."
                )
            if name is None or name.strip().casefold() not in value_of:
                what = f"the value {value}, which nothing names" if name is None else f"the segment {name!r}"
                raise InputError(
                    f"{path}: holds {what}, but the model knows only {served.segments}. Remove or rename it, "
                    "and submit again."
                )
            # A layer of background must not erase what lies in other layers.
            new_value = value_of[name.strip().casefold()]
            if new_value:
                masks[new_value] = (layer == value) | masks.get(new_value, False)
    label = as_label_values({value: np.flatnonzero(mask) for value, mask in masks.items()}, layers.shape[1:])
    return MetaTensor(torch.from_numpy(label[None]).long(), meta=dict(image.meta))


def is_prediction(info: LabelJson) -> bool:
    """Return whether a label with this info is one that the server was asked to predict and store."""
    return "label_names" in info.get("params", {})


def _read_layers(path: str, image: MetaTensor, served: ServedModel) -> np.ndarray:
    """Return the file's own values (layers, X, Y, Z), on the image's grid."""
    if path.lower().endswith(".bin"):
        return _read_bare_voxels(path, image)
    if is_picture(path):
        mask = read_mask_picture(path)
        if mask.shape[1:] != image.shape[1:] or not is_picture(source_of(image)):
            raise misses_its_image(mask, image)
        first, *others = served.segments.values()
        return mask.numpy() if others else np.where(mask.numpy() == WHITE, first, mask.numpy())
    submitted = read_image(path)
    if holds_bands(path):
        raise InputError(f"{path}: holds the uncertainty bands, not anatomy. Submit the label.")
    return _onto_grid(submitted, image, path)


def _read_bare_voxels(path: str, image: MetaTensor) -> np.ndarray:
    """Read OHIF's voxels, which have one or two bytes each, no header, and the order of the label that it got."""
    size, count = Path(path).stat().st_size, image.shape[1:].numel()
    if size not in (count, 2 * count):
        raise InputError(
            f"{path}: has {size} bytes, but {source_of(image)} has {count} voxels of one or two bytes each. Open the "
            "whole series in the viewer, and submit again."
        )
    return np.fromfile(path, f"<u{size // count}").reshape(image.shape[1:], order="F")[None]


def _segments_in_info(info: LabelJson, layers: np.ndarray) -> dict[tuple[int, int], str]:
    if info.get(CONVERTED):
        return {}
    if is_prediction(info):
        return {(0, value): name for name, value in info["params"]["label_names"].items()}
    segments = info.get("label_info") or []
    if segments and all("segmentIndex" in segment for segment in segments):
        return _segments_of_ohif(segments)
    by_place = {place: str(segment.get("name")) for place, segment in enumerate(segments, start=1)}
    by_idx = {segment.get("idx", place): by_place[place] for place, segment in enumerate(segments, start=1)}
    # Slicer numbers the voxels by place in this list. Its "idx" rises too, but also counts segments that it left out.
    values, may_be_slicers = set(np.unique(layers).tolist()) - {0}, list(by_idx) == sorted(by_idx)
    fits_place = may_be_slicers and values <= by_place.keys()
    if fits_place and values <= by_idx.keys() and any(by_idx[value] != by_place[value] for value in values):
        raise InputError(
            f"The label's values {sorted(values)} may mean {by_place} or {by_idx}. Move the background and scribbles "
            "to the end of the segments, or number label_info from 1 without gaps."
        )
    return {(0, value): name for value, name in (by_place if fits_place else by_idx).items()}


def _segments_of_ohif(segments: list[LabelJson]) -> dict[tuple[int, int], str]:
    # It sends each of its label maps by itself, with the segments of all, and does not say which one this is.
    if len({segment.get("labelmapIndex") for segment in segments}) > 1:
        raise InputError("The segments lie in several label maps, whose values clash. Keep one, and submit again.")
    return {(0, int(segment["segmentIndex"])): str(segment.get("name")) for segment in segments}


def _onto_grid(label: MetaTensor, image: MetaTensor, path: str | Path) -> np.ndarray:
    """A viewer may crop a label or reverse its axes, but its voxels are still those of the image."""
    placed = in_frame_of(label, image)
    if placed is not None:
        return placed.numpy()
    corners = np.array(list(np.ndindex(2, 2, 2))) * (np.array(label.shape[1:]) - 1)
    for image_affine in (input_grid(image).viewer_affine, np.asarray(image.affine)):
        exact = np.linalg.solve(image_affine, np.asarray(label.affine))
        matrix = exact.round()
        moved = apply_affine(matrix, corners)
        aligned = np.abs(apply_affine(exact, corners) - moved).max() < 0.05
        permutes = np.array_equal(matrix[:3, :3] @ matrix[:3, :3].T, np.eye(3))
        if aligned and permutes and moved.min() >= 0 and (moved < image.shape[1:]).all():
            break
    else:
        raise InputError(
            f"{path}: the label's grid ({describe_grid(label)}) differs from that of its image "
            f"{image.meta['filename_or_obj']} ({describe_grid(image)}). Export it with that image as the reference."
        )
    layers = np.zeros((len(label), *image.shape[1:]), dtype=np.float32)
    voxels = np.argwhere(label.numpy().any(axis=0))
    layers[(slice(None), *apply_affine(matrix, voxels).astype(int).T)] = label.numpy()[(slice(None), *voxels.T)]
    return layers

"""Reading what one member has saved for one case, onto the grid of that case's image."""

import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Voxels, joined
from monai_uq.io.class_files import holds_no_probabilities
from monai_uq.io.formats import naming_damage
from monai_uq.io.images import image_stem, read_compact, read_image, turn_like
from monai_uq.io.label_tables import value_names
from monai_uq.io.labels import is_label_file, mask_files, read_label
from monai_uq.io.pictures import is_picture
from monai_uq.io.placing import place_on
from monai_uq.io.segments import as_label_values, read_segments, segment_names
from monai_uq.io.structure_names import describe_values, match_values, name_key, values_by_name
from monai_uq.models.saved_labels import SavedLabel
from monai_uq.prediction.label_runs import LabelRuns

# Probabilities that were stored in few bits add up only roughly.
ROUNDING = 0.02


class Form(Enum):
    LABELS = "labels"
    CHANNEL_MASKS = "masks along the fourth axis"
    MASK_FILES = "a mask for each structure"
    SEGMENTS = "named segments"
    PROBABILITIES = "probabilities"


@dataclass(frozen=True)
class Structures:
    """What the members predict.

    Attributes:
        names: by label value, without the background, in the order of any channels.
        regions: the label values in each structure, where they are more than its own.
        are_exclusive: whether a voxel has one class. Channels then begin with the background.
        values_are_arbitrary: whether the structures have names alone, and were numbered by us.
        are_chosen: whether a label's other values are passed over. Otherwise they are refused, as a slip.
    """

    names: Mapping[int, str]
    regions: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    are_exclusive: bool = True
    values_are_arbitrary: bool = False
    are_chosen: bool = False


def read_stored(path: Path) -> MetaTensor:
    """Return the values (C, *spatial) of one file, as they are stored."""
    if path.suffix != ".npz":
        return read_label(path) if is_picture(path) else read_compact(path)
    with naming_damage(path), np.load(path, allow_pickle=False) as archive:
        if "probabilities" not in archive:
            raise holds_no_probabilities(path)
        return MetaTensor(torch.from_numpy(archive["probabilities"].astype(np.float32)))


def refuse_archive_of_nnunet_v1(path: Path) -> None:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if "softmax.npy" in archive.namelist():
            raise InputError(
                f"{path}: is the softmax of nnU-Net v1, which is cropped and does not say where it lies. Move the .npz "
                "files away, so that the labels beside them are read."
            )


def is_whole(values: torch.Tensor) -> bool:
    """Return whether all values are whole numbers, but for rounding errors."""
    if not values.is_floating_point():
        return True
    # In parts, since whole copies of a large scan take longer than reading it.
    parts = torch.from_numpy(values.numpy().ravel(order="K")).split(2**17)
    return all(((part - part.round()).abs() < 1e-3).all() for part in parts)


def adds_up_to_one(channels: torch.Tensor) -> bool:
    """Return whether the channels add up to 1, wherever cropping has not left them all 0."""
    return len(channels) > 1 and is_one_where_filled(channels.sum(dim=0, dtype=torch.float32))


def is_one_where_filled(total: torch.Tensor) -> bool:
    """Return whether a sum of channels is 1, wherever cropping has not left it 0."""
    is_one = (total - 1).abs() < ROUNDING
    # Interpolation leaves a rim between the two.
    return bool(total.max() < 1 + ROUNDING and is_one.sum() > 0.8 * (total > ROUNDING).sum())


def read_probabilities(path: Path, image: MetaTensor, structures: Structures) -> torch.Tensor:
    """Return the probabilities (K, X, Y, Z) on the image's grid. Beyond what was saved, all is background."""
    stored = _read_npz(path, image) if path.suffix == ".npz" else read_image(path)
    require_probabilities(path, float(stored.min()), float(stored.max()))
    refuse_channels_first(path, stored.shape, image)
    channels = _structure_channels(stored, path, structures)
    values = torch.from_numpy(place_on(channels, image, order=1)).clamp(0, 1)
    if not structures.are_exclusive:
        return values
    values /= values.sum(dim=0).clamp(min=1)
    return torch.cat([(1 - values.sum(dim=0, keepdim=True)).clamp(min=0), values])


def require_probabilities(path: Path, lowest: float, highest: float) -> None:
    if not (lowest >= -1e-3 and highest <= 1 + ROUNDING):
        raise InputError(
            f"{path}: has values from {lowest:.3g} to {highest:.3g}, which are neither labels nor "
            "probabilities. Apply the softmax or sigmoid before you save them."
        )


def read_masks(path: Path, form: Form, image: MetaTensor, structures: Structures) -> Voxels:
    values = list(structures.names)
    if form is Form.MASK_FILES:
        return _read_mask_files(path, image, structures)
    if form is Form.SEGMENTS:
        return read_segments(path, structures.names, image, strict=False)
    if form is Form.LABELS:
        return _read_labels(path, image, structures)
    if form is Form.CHANNEL_MASKS:
        stored = read_image(path)
        refuse_channels_first(path, stored.shape, image)
        masks = place_on(_structure_channels(stored, path, structures), image, order=0) > 0.5
        return dict(zip(values, map(np.flatnonzero, masks), strict=True))
    probabilities = read_probabilities(path, image, structures)
    if structures.are_exclusive:
        likeliest = probabilities.max(dim=0).indices.numpy()
        return {value: np.flatnonzero(likeliest == index) for index, value in enumerate(values, start=1)}
    return dict(zip(values, map(np.flatnonzero, probabilities.numpy() > 0.5), strict=True))


def label_beside(archive: Path) -> Path | None:
    """Return the label that nnU-Net has saved with these probabilities."""
    candidates = (
        archive.with_suffix(ending) for ending in (".nii.gz", ".nii", ".nrrd", ".mha", ".png", ".bmp", ".tif")
    )
    return next(filter(is_label_file, candidates), None) if archive.suffix == ".npz" else None


def read_label_runs(path: Path, image: MetaTensor, names: Mapping[int, str]) -> LabelRuns:
    """Read a label's whole numbers (1, X, Y, Z) on the image's grid. Only segments are renumbered by ``names``."""
    if segment_names(path):
        return LabelRuns.of(as_label_values(read_segments(path, names, image), image.shape[1:])[None])
    stored = SavedLabel.read(path)
    held = stored.runs.values
    if not is_whole(torch.from_numpy(held)) or held.min() < 0:
        example = held.min() if held.min() < 0 else held[np.abs(held - held.round()).argmax()]
        raise InputError(
            f"{path}: holds other values than whole numbers from 0, such as {example:g}. Save it as a label with 0 "
            "for the background, and resample labels with the nearest neighbour."
        )
    placed = stored.placed_on(image)
    return replace(placed, values=placed.values.round().astype(np.int32))


def _read_labels(path: Path, image: MetaTensor, structures: Structures) -> Voxels:
    by_value = read_label_runs(path, image, structures.names).by_value()
    if is_picture(path) and set(by_value) == {255} and len(structures.names) == 1:
        return dict.fromkeys(structures.names, by_value[255])
    stored_names = {} if structures.regions else value_names(path)
    parts = dict(structures.regions) or match_values(structures.names, stored_names)
    unknown = set(by_value).difference(*parts.values())
    # As in a folder of masks, some of a file's named structures may be chosen. If none of them is there and their
    # own values are, its names are more likely left over from another label.
    are_chosen = values_by_name(structures.names, stored_names).keys() == structures.names.keys()
    if are_chosen and (unknown != by_value.keys() or unknown.isdisjoint(structures.names)):
        unknown -= stored_names.keys()
    if unknown and not structures.are_chosen:
        held = describe_values({value: stored_names.get(value, "") for value in sorted(unknown)})
        raise InputError(
            f"{path}: holds the label value {held}, but the structures are {describe_values(structures.names)}. "
            "Name every value with --labels, or mend the file."
        )
    return {
        value: by_value[own[0]] if len(own) == 1 else joined(by_value[part] for part in by_value.keys() & own)
        for value, own in parts.items()
        if by_value.keys() & own
    }


def _read_mask_files(folder: Path, image: MetaTensor, structures: Structures) -> Voxels:
    files, masks = {name_key(image_stem(file)) or image_stem(file): file for file in mask_files(folder)}, {}
    for value, name in structures.names.items():
        file = files.get(name_key(name) or name)
        if file is None:
            raise InputError(
                f"{folder}: has no mask of {name}, unlike the other cases. Save an empty one if nothing was found, "
                "or name the structures to use with --labels."
            )
        mask = SavedLabel.read(file)
        if np.count_nonzero(np.unique(mask.runs.values)) > 1:
            raise InputError(f"{file}: holds several values, and so is no mask of one structure. Save it as 0 and 1.")
        placed = mask.placed_on(image)
        masks[value] = replace(placed, values=placed.values != 0).by_value().get(1, joined(()))
    return masks


def _structure_channels(stored: MetaTensor, path: Path, structures: Structures) -> MetaTensor:
    """Return the channels of the structures, without the background's."""
    require_channels_of(path, len(stored), structures)
    return MetaTensor(stored.as_tensor()[int(structures.are_exclusive) :], meta=stored.meta)


def require_channels_of(path: Path, num_channels: int, structures: Structures) -> None:
    needed = len(structures.names) + structures.are_exclusive
    if num_channels != needed:
        raise InputError(
            f"{path}: has {num_channels} channel(s), but the other predictions have {needed}. "
            "Members and cases must share their classes."
        )


def _read_npz(path: Path, image: MetaTensor) -> MetaTensor:
    """Read nnU-Net's array, whose axes are its input's in reverse. The .pkl is not loaded."""
    values = read_stored(path).as_tensor()
    values = values.permute(0, 3, 2, 1) if values.dim() == 4 else values
    foreground = values[int(adds_up_to_one(values)) :].sum(dim=0, keepdim=True)
    return ArchivePlace.of(path, image, foreground).locate(values)


@dataclass(frozen=True)
class ArchivePlace:
    """Where nnU-Net's array lies: on the voxels of the label beside it or of its image, perhaps turned to RAS.

    Attributes:
        affine: of the array, once its axes are reversed.
        meta: of that label or image.
    """

    affine: torch.Tensor
    meta: dict[str, object]

    @classmethod
    def of(cls, path: Path, image: MetaTensor, foreground: torch.Tensor) -> "ArchivePlace":
        """Return the place at which the ``foreground`` (1, X, Y, Z) of an archive fits its label best."""
        beside = label_beside(path)
        label = read_compact(beside) if beside else image
        places = [
            cls(frame.affine, label.meta | {"filename_or_obj": str(path)})
            for frame in (label, turn_like(label, np.eye(4)))
            if frame.shape[1:] == foreground.shape[1:]
        ]
        if not places:
            raise InputError(
                f"{path}: has the size {tuple(foreground.shape[1:])}, but its image has {tuple(label.shape[1:])}. "
                "Keep the label that nnU-Net saves beside it, which says where it lies."
            )
        if beside:
            marked = label.as_tensor() > 0
            return max(places, key=lambda place: float((place.locate(foreground).as_tensor() * marked).sum()))
        plans = path.with_name("plans.json")
        return places[-1 if plans.is_file() and b"WithReorient" in plans.read_bytes() else 0]

    def locate(self, values: torch.Tensor) -> MetaTensor:
        """Return channels (C, X, Y, Z) of the array with the axes and the metadata of the label or image."""
        turned = turn_like(MetaTensor(values, affine=self.affine), np.asarray(self.meta["affine"]))
        return MetaTensor(turned.as_tensor(), meta=self.meta)


def refuse_channels_first(path: Path, shape: Sequence[int], image: MetaTensor) -> None:
    """Refuse a file whose ``shape``, read as (C, X, Y, Z), is that of its image with the classes put first."""
    if shape[0] > 1 and (*shape[2:], shape[0]) == image.shape[1:] != tuple(shape[1:]):
        raise InputError(f"{path}: has its classes along the first axis. Save them along the fourth.")

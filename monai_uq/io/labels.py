"""Reading a true label, in any format, onto its image's grid."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from nibabel.affines import voxel_sizes

from monai_uq.base.errors import InputError
from monai_uq.io.formats import PathLike
from monai_uq.io.images import as_floats, as_matrix, describe_grid, is_image_file, read_compact, source_of
from monai_uq.io.label_tables import value_names
from monai_uq.io.pictures import is_picture
from monai_uq.io.placing import blank_like, in_frame_of, is_measured, resample_onto
from monai_uq.io.planes import read_mask_picture
from monai_uq.io.segments import as_label_values, read_segments, segment_names
from monai_uq.io.structure_names import describe_values, match_values, plain_name

logger = logging.getLogger(__name__)

# Labels stored as scaled integers or floats are whole only to within this.
_ROUNDING = 1e-2


def is_label_file(path: Path) -> bool:
    return is_image_file(path) or (path.is_file() and is_picture(path) and not path.name.startswith("."))


def mask_files(folder: Path) -> list[Path]:
    """Return the masks in a folder with a file for each structure. TotalSegmentator's lie one folder down."""
    inner = folder / "segmentations"
    files = sorted(filter(is_label_file, (inner if inner.is_dir() else folder).iterdir()))
    # A picture among volumes is a preview.
    return list(filter(is_image_file, files)) or files


def names_of_values(path: PathLike, described: Mapping[int, str] | None = None) -> dict[int, str]:
    """Return the names of a label's values: its own or its table's, and those that its data set has ``described``."""
    own = value_names(path)
    stated = {int(value): name for value, name in (described or {}).items() if int(value) and plain_name(name)}
    matched = match_values(stated, own)
    disputed = {value: name for value, name in stated.items() if value not in matched.get(value, ())}
    if disputed:
        raise InputError(
            f"{path}: its header or label table has {describe_values(own)}, but dataset.json has "
            f"{describe_values(disputed)}. Mend the one that is wrong."
        )
    return own | stated


def read_label(
    path: PathLike,
    names: Mapping[int, str] | None = None,
    orientation: str | None = None,
    allow_masks: bool = False,
    described: Mapping[int, str] | None = None,
    compact: bool = False,
) -> MetaTensor:
    """Read the label values (1, X, Y, Z) of a file on its own grid or, with ``allow_masks``, its one mask a channel.

    Args:
        names: of the model's structures. Segments and values that have names get their values from these.
        described: the names that the data set gives to its labels' values.
        compact: whether it may stay as :func:`read_compact` gives it. Otherwise it is contiguous float32.
    """
    _require_one(path)
    if segment_names(path):
        return read_label_on([blank_like(path)], path, names, compact=compact)
    label = read_mask_picture(path) if is_picture(path) else read_compact(path, orientation=orientation)
    if len(label) != 1 and not (allow_masks and label.max() <= 1):
        raise InputError(f"{path}: has {len(label)} channels. A label needs one whole number a voxel.")
    if names and len(label) == 1:
        label = _renumbered(as_floats(label), names, names_of_values(path, described))
    return label if compact else as_floats(label)


def read_label_on(
    images: Sequence[MetaTensor],
    path: PathLike,
    names: Mapping[int, str] | None = None,
    orientation: str | None = None,
    allow_masks: bool = False,
    described: Mapping[int, str] | None = None,
    compact: bool = False,
) -> MetaTensor:
    """Read a label as :func:`read_label` does, onto the grid of the first of a case's ``images``. It may be DICOM."""
    _require_one(path)
    image = images[0]
    if segment_names(path):
        structures = read_segments(path, names or {}, image)
        lacking = [name for value, name in (names or {}).items() if int(value) and int(value) not in structures]
        if lacking:
            raise InputError(
                f"{path}: has no outline of {lacking[0]!r}, which would count as background. Rename the structure that "
                "it is, add an empty one, or leave out the case."
            )
        values = as_label_values(structures, image.shape[1:])[None]
    else:
        stored = read_label(path, names, orientation, allow_masks, described, compact=True)
        placed = _in_its_frame(stored, images)
        if placed is None:
            logger.info("%s: lies on another grid than %s, and is resampled onto that.", path, source_of(image))
        values = resample_onto(stored if placed is None else placed, image, order=0)
    label = MetaTensor(torch.from_numpy(values), meta={**image.meta, "filename_or_obj": str(path)})
    return label if compact else as_floats(label)


def as_classes(label: torch.Tensor, values: Iterable[int], path: PathLike) -> torch.Tensor:
    """Return a label in which the ``k``-th smallest of the ``values`` that it may hold has become class ``k``."""
    known, held = torch.tensor(sorted(values), dtype=torch.float32), torch.from_numpy(np.unique(label.numpy()))
    unknown = held[(held[:, None] - known).abs().amin(dim=1) > _ROUNDING]
    if len(unknown) and str(path).lower().endswith((".jpg", ".jpeg")):
        raise InputError(f"{path}: JPEG compression has changed its label values. Save the mask as PNG.")
    if len(unknown):
        raise InputError(
            f"{path}: holds the label value(s) {', '.join(f'{value:g}' for value in unknown[:5])}, but only "
            f"{known.int().tolist()} are known. Mend the file, or the data set's list of labels."
        )
    return torch.bucketize(label.round().contiguous(), known).to(torch.int16)


def check_label_header(path: PathLike, images: Sequence[PathLike]) -> None:
    """Refuse a label whose header does not say how it fits its first image."""
    if segment_names(path):
        return
    label, image = blank_like(path), blank_like(images[0])
    if not is_picture(images[0]):
        _in_its_frame(label, [image])
    elif label.shape != image.shape:
        raise misses_its_image(label, image)


def misses_its_image(label: MetaTensor, image: MetaTensor) -> InputError:
    """Return the error for a label whose grid does not fit its image."""
    if is_picture(source_of(image)):
        sizes = [" x ".join(map(str, one.shape[1:3])) for one in (label, image)]
        return InputError(
            f"{source_of(label)}: the label's grid, of {sizes[0]} pixels, differs from that of its image "
            f"{source_of(image)}, of {sizes[1]}. Save it at the image's size."
        )
    return InputError(
        f"{source_of(label)}: the label's grid ({describe_grid(label)}) differs from that of its image "
        f"{source_of(image)} ({describe_grid(image)}). Resample the label onto the image."
    )


def unmatched_values(path: PathLike, held: Mapping[int, str], names: Mapping[int, str]) -> InputError:
    """Return the error for a label whose values ``held`` are none of the model's structures with these ``names``."""
    return InputError(
        f"{path}: holds the label value(s) {describe_values(held)}, but the model's are {describe_values(names)}. "
        "Give each structure one name in both, in a dataset.json or with --labels, as in 1=liver 4=tumour, or mend "
        "the file."
    )


def _renumbered(label: MetaTensor, names: Mapping[int, str], stored_names: Mapping[int, str]) -> MetaTensor:
    """Return the label, whose values have ``stored_names``, with the values that ``names`` gives to its structures."""
    own = {int(value): name for value, name in names.items() if int(value)}
    matched = match_values(own, stored_names)
    if matched == {value: (value,) for value in own}:
        return label
    new_values = {0: 0} | {old: new for new, values in matched.items() for old in values}
    stored, places = label.as_tensor().unique(return_inverse=True)
    held = stored.round().long()
    if len(fractions := stored[(stored - held).abs() > _ROUNDING]):
        raise InputError(
            f"{source_of(label)}: holds the value {fractions[0]:g}, but a label needs one whole number a voxel. "
            "Resample it with the nearest neighbour."
        )
    unknown = {value: stored_names.get(value, "") for value in held.tolist() if value not in new_values}
    if unknown:
        raise unmatched_values(source_of(label), unknown, own)
    return MetaTensor(torch.tensor([float(new_values[value]) for value in held.tolist()])[places], meta=label.meta)


def _in_its_frame(label: MetaTensor, images: Sequence[MetaTensor]) -> MetaTensor | None:
    """Return the label with the axes of the image whose voxels it covers, or None if it was cropped or resampled.

    A header that differs from the image's in its size, its voxels or its place alone was copied or lost.
    """
    for image in images:
        placed = in_frame_of(label, image)
        if placed is not None:
            return placed
    image = images[0]
    has_its_size = sorted(label.shape[1:]) == sorted(image.shape[1:])
    has_its_place = np.allclose(label.affine, image.affine, atol=1e-3)
    has_no_place = np.array_equal(np.abs(label.affine.numpy()), np.eye(4))
    looks_copied = has_its_place or has_no_place or (has_its_size and _has_lost_its_place(label, image))
    if looks_copied or not (is_measured(label) and is_measured(image)):
        raise misses_its_image(label, image)
    return None


def _has_lost_its_place(label: MetaTensor, image: MetaTensor) -> bool:
    """Return whether a label of its image's size keeps only a part of the image's header, or has the defaults."""
    own, theirs = as_matrix(label.affine), as_matrix(image.affine)
    has_its_voxels = np.allclose(np.sort(voxel_sizes(own)), np.sort(voxel_sizes(theirs)), rtol=1e-3)
    has_its_origin = np.allclose(own[:3, 3], theirs[:3, 3], atol=1e-3)
    has_defaults = not own[:3, 3].any() or np.allclose(voxel_sizes(own), 1)
    return bool(has_its_voxels or has_its_origin or has_defaults)


def _require_one(path: PathLike) -> None:
    if isinstance(path, list | tuple):
        raise InputError(
            f"{path[0]}: is one of several raters' labels, where one is needed. In a training config, pass the cases "
            "through monai_uq.one_per_rater."
        )

"""Reading a true label: its segments by their names, and its voxels on its image's grid."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from monai.config import PathLike
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.grid import Grid
from monai_uq.io.formats import naming_damage
from monai_uq.io.images import (
    VIEWER_AFFINE_KEY,
    describe_grid,
    is_image_file,
    open_image,
    read_image,
    same_grid,
    source_of,
    turn_like,
)
from monai_uq.io.itk_formats import read_nrrd_header
from monai_uq.io.pictures import is_picture
from monai_uq.io.planes import read_mask_picture

# What Slicer calls a segment, and what we call a label value, that nobody has named.
_PLACEHOLDER = re.compile(r"(segment|label)\d*")


def segment_names(path: PathLike) -> dict[tuple[int, int], str]:
    """The names in a file of 3D Slicer's segments, by layer and value. Empty for any other file."""
    with naming_damage(path):
        header = read_nrrd_header(Path(path))
    names = {}
    for number in itertools.takewhile(lambda number: f"Segment{number}_Name" in header, itertools.count()):
        layer, value = header.get(f"Segment{number}_Layer", number), header.get(f"Segment{number}_LabelValue", 1)
        names[int(layer), int(value)] = header[f"Segment{number}_Name"]
    return names


def plain_name(name: str) -> str:
    """The same for "Left kidney" and "left_kidney". Empty for a placeholder."""
    plain = re.sub(r"[\W_]+", "", name.casefold())
    return "" if _PLACEHOLDER.fullmatch(plain) else plain


def is_label_file(path: Path) -> bool:
    return is_image_file(path) or (path.is_file() and is_picture(path) and not path.name.startswith("."))


def mask_files(folder: Path) -> list[Path]:
    """Those of a folder with a file for each structure. TotalSegmentator's data set has them one folder down."""
    inner = folder / "segmentations"
    files = sorted(filter(is_label_file, (inner if inner.is_dir() else folder).iterdir()))
    # A picture among volumes is a preview.
    return list(filter(is_image_file, files)) or files


def read_label(
    path: PathLike, names: Mapping[int, str] | None = None, orientation: str | None = None, allow_masks: bool = False
) -> MetaTensor:
    """The label values (1, X, Y, Z) of a file or, with ``allow_masks``, its one mask a channel.

    Slicer numbers segments in the order in which they were drawn, so those with names get their values from ``names``.
    """
    if isinstance(path, list | tuple):
        raise InputError(
            f"{path[0]}: is one of several raters' labels, where one is needed. In a training config, pass the cases "
            "through monai_uq.one_per_rater."
        )
    label = read_mask_picture(path) if is_picture(path) else read_image(path, orientation=orientation)
    if allow_masks and len(label) > 1 and label.max() <= 1 and not segment_names(path):
        return label
    if len(label) != 1:
        raise InputError(f"{path}: has {len(label)} channels. A label needs one whole number a voxel.")
    segments = {value: name for (_, value), name in segment_names(path).items()}
    value_of = {plain_name(name): int(value) for value, name in (names or {}).items() if plain_name(name)}
    structures = [name for value, name in (names or {}).items() if int(value)]
    has_names = any(map(plain_name, segments.values())) and any(map(plain_name, structures))
    # One segment cannot be mistaken for another where there is only one structure.
    if not has_names or len(structures) == len(segments) == 1:
        return label
    drawn = label.as_tensor().round()
    values = label.as_tensor().clone()
    for value, name in segments.items():
        inside = drawn == value
        if plain_name(name) not in value_of and inside.any():
            raise InputError(
                f"{path}: holds the segment {name!r}, but the structures are {', '.join(structures)}. "
                "Rename or remove the segment."
            )
        values[inside] = value_of.get(plain_name(name), 0)
    unnamed = set(drawn.unique().tolist()) - {0, *segments}
    if unnamed:
        raise InputError(f"{path}: holds the value {unnamed.pop():g}, which no segment has. Save it again from Slicer.")
    return MetaTensor(values, meta=dict(label.meta))


def as_classes(label: torch.Tensor, values: Iterable[int], path: PathLike) -> torch.Tensor:
    """The ``k``-th smallest of the ``values`` that a label may hold becomes class ``k``."""
    known, held = torch.tensor(sorted(values), dtype=torch.float32), torch.from_numpy(np.unique(label.numpy()))
    # Labels stored as scaled integers or floats are whole only to within rounding.
    unknown = held[(held[:, None] - known).abs().amin(dim=1) > 1e-2]
    if len(unknown) and str(path).lower().endswith((".jpg", ".jpeg")):
        raise InputError(f"{path}: JPEG compression has changed its label values. Save the mask as PNG.")
    if len(unknown):
        raise InputError(
            f"{path}: holds the label value(s) {', '.join(f'{value:g}' for value in unknown[:5])}, but only "
            f"{known.int().tolist()} are known. Mend the file, or the data set's list of labels."
        )
    return torch.bucketize(label.round().contiguous(), known).to(torch.int16)


def check_label_header(path: PathLike, images: Sequence[PathLike]) -> None:
    """Refuse a label that covers other voxels than its first image."""
    label, image = (_blank(file) for file in (path, images[0]))
    fits = label.shape == image.shape if is_picture(images[0]) else in_frame_of(label, image) is not None
    if not fits:
        raise misses_its_image(label, image)


def misses_its_image(label: MetaTensor, image: MetaTensor) -> InputError:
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


def blank_on(grid: Grid, source: PathLike) -> MetaTensor:
    """An image that stands for a file's grid."""
    meta = {"filename_or_obj": str(source), VIEWER_AFFINE_KEY: grid.viewer_affine}
    return MetaTensor(torch.zeros((), dtype=torch.uint8).expand(1, *grid.shape), torch.from_numpy(grid.affine), meta)


def _blank(path: PathLike) -> MetaTensor:
    return blank_on(open_image(path).grid, path)


def in_frame_of(label: MetaTensor, image: MetaTensor) -> MetaTensor | None:
    """``label`` with the axes and affine of ``image``, if it covers the same voxels; otherwise None.

    Where a header holds two matrices, the program that saved the label may have taken either.
    """
    for label_affine, image_affine in itertools.product(_frames(label), _frames(image)):
        turned = turn_like(MetaTensor(label.as_tensor(), affine=label_affine), image_affine)
        if same_grid(turned, MetaTensor(image.as_tensor(), affine=image_affine)):
            return MetaTensor(turned.as_tensor(), meta={**label.meta, "affine": image.affine})
    return None


def _frames(image: MetaTensor) -> list[torch.Tensor]:
    return [image.affine, torch.as_tensor(image.meta.get(VIEWER_AFFINE_KEY, image.affine))]

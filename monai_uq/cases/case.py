"""Lists of cases."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import PathLike
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.io.images import open_image, oriented_affine, ras_axes

# "case" is the name of its outputs, "image" a path or one path a sequence. Optional are "label", a path or one path
# a rater, "patient", "phase", the index of one volume of a 4D image, "columns", the text in its list's own columns,
# and "fault", which says why it cannot be loaded.
Case = dict[str, Any]

LABEL_NAMES = ("ot", "msk", "lesion", "lesions", "label", "labels", "seg", "segmentation", "mask", "gt")


@dataclass(frozen=True)
class LabelledCases:
    """A data set on disk: its cases, the names of its input channels, and the names of its label values."""

    root: Path
    cases: list[Case]
    channels: list[str]
    labels: dict[int, str]


def existing_source(dataset_dir: PathLike | None) -> Path:
    """The folder, list of cases or single image that ``dataset_dir`` names. A dataset.json stands for its folder."""
    if dataset_dir is None:
        raise InputError("No data were given. Pass their folder with --dataset_dir.")
    source = Path(str(dataset_dir)).expanduser()
    if not source.exists():
        raise InputError(f"{source}: no such folder or file. Check the path of the data.")
    return source.parent if source.name.lower() == "dataset.json" else source


def folded(name: str) -> str:
    """Equal for names that some file system takes for the same, by ignoring capitals or how accents are stored."""
    return unicodedata.normalize("NFC", name).casefold()


def listed_path(folder: Path, text: str) -> Path:
    """A path as a list in ``folder`` gives it, written on any system. macOS stores accents apart from their letters."""
    # Windows' "Copy as path" adds quotes.
    text = re.sub("^~(?=/)", Path.home().as_posix(), text.strip().strip('"').replace("\\", "/"))
    paths = [folder / form for form in (text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text))]
    return next(filter(os.path.exists, paths), paths[0])


def legible(name: str) -> str:
    """A file's name as text that tables can hold. Old archives store accents in bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="replace")


def check_unique_names(cases: list[Case]) -> list[Case]:
    """Refuse cases whose outputs would overwrite each other."""
    seen: dict[str, Case] = {}
    for case in cases:
        other = seen.setdefault(folded(case["case"]), case)
        if other is not case:
            raise InputError(
                f"{other['image']} and {case['image']}: both are case {case['case']!r}. Rename one, since its outputs "
                "would overwrite the other's."
            )
    return cases


def by_name(cases: Sequence[Case]) -> list[Case]:
    """The cases in the order of their names, which must differ."""
    return check_unique_names(sorted(cases, key=lambda case: case["case"]))


def median_spacing(cases: Sequence[Case], orientation: str | None = None) -> list[float]:
    """The cases' median voxel size in mm, along right, anterior and superior. ``orientation`` is ``LoadCased``'s."""
    grids = [open_image(ensure_tuple(case["image"])[0]).grid for case in cases]
    spacings = [grid.spacing[ras_axes(oriented_affine(grid, orientation))] for grid in grids]
    return np.median(spacings, axis=0).round(4).tolist()

"""Lists of cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import PathLike
from monai.utils import ensure_tuple

from monai_uq.data.images import read_ras_spacing
from monai_uq.errors import InputError

# "case" is the name of its outputs, "image" a path or one path a sequence; "label" and "patient" are optional.
Case = dict[str, Any]


@dataclass(frozen=True)
class LabelledCases:
    """A data set on disk: its cases, the names of its input channels, and the names of its label values."""

    root: Path
    cases: list[Case]
    channels: list[str]
    labels: dict[int, str]


def existing_folder(dataset_dir: PathLike | None) -> Path:
    if dataset_dir is None:
        raise InputError("No data were given. Pass their folder with --dataset_dir.")
    folder = Path(str(dataset_dir)).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder. Pass the folder of the data with --dataset_dir.")
    return folder


def check_unique_names(cases: list[Case]) -> list[Case]:
    """Refuse cases whose outputs would overwrite each other, on a file system that ignores capitals too."""
    seen: dict[str, Case] = {}
    for case in cases:
        other = seen.setdefault(case["case"].casefold(), case)
        if other is not case:
            raise InputError(f"{other['image']} and {case['image']}: both are case {case['case']!r}. Rename one.")
    return cases


def median_spacing(cases: Sequence[Case]) -> list[float]:
    """The cases' median voxel size in mm, along right, anterior and superior."""
    spacings = [read_ras_spacing(ensure_tuple(case["image"])[0]) for case in cases]
    return np.median(spacings, axis=0).round(4).tolist()

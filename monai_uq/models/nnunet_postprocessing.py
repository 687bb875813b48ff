"""The postprocessing that nnU-Net has chosen by its cross-validation. It is read without running its pickle."""

from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from monai_uq.base.errors import InputError

_DESCRIPTION = "postprocessing.json"


class _Step(msgspec.Struct, forbid_unknown_fields=True):
    labels_or_regions: int | list[int | list[int]]
    background_label: int = 0


class _Stored(msgspec.Struct):
    postprocessing_fns: list[Literal["remove_all_but_largest_component_from_segmentation"]]
    postprocessing_kwargs: list[_Step]


# For each step in turn, the label values of which only the largest piece is kept, and the value that the rest gets.
Steps = list[tuple[list[int], int]]


def read_postprocessing(path: Path) -> Steps:
    """Return the steps of nnU-Net's ``postprocessing.json``, given that, the ``.pkl`` beside it, or their folder."""
    file = path / _DESCRIPTION if path.is_dir() else path.with_suffix(".json")
    try:
        stored = msgspec.json.decode(file.read_bytes(), type=_Stored)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(
            f"{file}: cannot be read as nnU-Net's postprocessing ({error}). Give the file that "
            "nnUNetv2_find_best_configuration has written into crossval_results_folds_*."
        ) from error
    return [(_values_in(step), step.background_label) for step in stored.postprocessing_kwargs]


def postprocess(label: np.ndarray, steps: Steps) -> np.ndarray:
    """Return the label (*spatial) as ``nnUNetv2_apply_postprocessing`` leaves it."""
    for values, background in steps:
        from nnunetv2.postprocessing import remove_connected_components as theirs

        label = theirs.remove_all_but_largest_component_from_segmentation(label, values, background)
    return label


def _values_in(step: _Step) -> list[int]:
    parts = step.labels_or_regions if isinstance(step.labels_or_regions, list) else [step.labels_or_regions]
    return [value for part in parts for value in (part if isinstance(part, list) else [part])]

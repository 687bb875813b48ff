"""An nnU-Net's training cases, as the one fold that never saw each has predicted it."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.base.settings import MODEL
from monai_uq.cases.case import Case
from monai_uq.io.images import image_stem, open_image, read_image
from monai_uq.io.labels import is_label_file
from monai_uq.models.model import Assignment, Model
from monai_uq.models.nnunet_folder import NnUNetFolder, nnunet_structures
from monai_uq.models.saved import SavedPredictions
from monai_uq.models.saved_forms import Form, Structures

logger = logging.getLogger(__name__)


def assign_cross_validation(model: Model, folder: NnUNetFolder, cases: Sequence[Case]) -> Assignment | None:
    """Return the cases that a fold has validated on, with its saved labels, or None if none is a training case."""
    names, regions = nnunet_structures(folder.description)
    saved = _match(folder, cases, [regions.get(value, (value,)) for value in names])
    if not saved:
        if not any(folder.path.glob("fold_*/validation/*")):
            logger.warning("%s: has no fold_*/validation, so its training cases cannot be recognised.", folder.path)
        return None
    chosen_folds = {f"fold_{fold}" for fold in folder.folds} - {"fold_all"}
    held_out = []
    for case in cases:
        files = [file for file in saved.get(case.name, ()) if file.parents[1].name in chosen_folds]
        if files:
            held_out.append(replace(case, predictions=(files[0],)))
    if not held_out:
        raise InputError(
            f"{next(iter(saved.values()))[0]}: shows that these are training cases, and the folds that are used have "
            "held none of them out. Give cases that the training never saw."
        )
    logger.info(
        "These are the model's training cases, so the labels that its cross-validation has saved for %d of the %d are "
        "used in place of new predictions.",
        len(held_out),
        len(cases),
    )
    # Intervals of one width hold whatever the mirrors are.
    key = {MODEL: model.calibration_key()[MODEL]}
    stand_in = SavedPredictions([Form.LABELS], Structures(names, regions, are_exclusive=not regions), key)
    stand_in.predictions, stand_in.description = "cross-validation", "nnU-Net: the labels of its cross-validation"
    stand_in.options = model.options
    return Assignment(stand_in, held_out)


def _match(folder: NnUNetFolder, cases: Sequence[Case], structures: Sequence[tuple[int, ...]]) -> dict[str, list[Path]]:
    """Return, by case, the saved labels on its grid that have its name, or whose truth had as many voxels."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    by_counts: dict[tuple[int, ...], list[Path]] = defaultdict(list)
    for validation in sorted(folder.path.glob("fold_*/validation")):
        counts = folder.true_counts(validation.parent.name.removeprefix("fold_"))
        for file in filter(is_label_file, sorted(validation.iterdir())):
            by_name[image_stem(file)].append(file)
            if any(counts.get(file.name, ())):
                by_counts[tuple(counts[file.name])].append(file)
    matches = {}
    for case in cases:
        with suppress(InputError):  # It is named when it is loaded.
            files = _on_grid_of(case, by_name.get(case.name, ())) or _by_truth(case, by_counts, structures)
            if files:
                matches[case.name] = files
    return matches


def _by_truth(
    case: Case, by_counts: Mapping[tuple[int, ...], list[Path]], structures: Sequence[tuple[int, ...]]
) -> list[Path]:
    if not by_counts:
        return []
    labels = (read_image(path).numpy().round() for path in case.labels)
    counts = (tuple(int(np.isin(label, values).sum()) for values in structures) for label in labels)
    return _on_grid_of(case, [file for own in counts for file in by_counts.get(own, ())])


def _on_grid_of(case: Case, files: Sequence[Path]) -> list[Path]:
    grid = open_image(case.images[0]).grid
    grids = {file: open_image(file).grid for file in files}
    return [
        file
        for file, other in grids.items()
        if other.shape == grid.shape
        and any(np.allclose(other.affine, affine, atol=1e-2) for affine in (grid.affine, grid.viewer_affine))
    ]

"""Finding the fold of an nnU-Net that never saw each of its training cases."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.cases.patients import group_by_patient
from monai_uq.io.images import image_stem, open_image, read_image
from monai_uq.io.labels import is_label_file
from monai_uq.models.nnunet_folder import FINAL, SPLITS, NnUNetFolder, nnunet_structures

logger = logging.getLogger(__name__)


def held_out_folds(folder: NnUNetFolder, cases: Sequence[Case]) -> dict[str, str]:
    """Return, by a case's name, the fold in use that has held it out. It is empty if none is a training case."""
    known = _folds_of_training_cases(folder, cases)
    in_use = [fold for fold in folder.folds if fold != "all"]
    fold_of = {name: fold for name, folds in known.items() for fold in in_use if fold in folds}
    if known and not fold_of:
        raise InputError(
            f"{folder.path}: was trained on these cases, such as {next(iter(known))}, and the folds that are used have "
            "held none of them out. Give cases that the training never saw."
        )
    if fold_of:
        logger.info(
            "These are the model's training cases, so %d of the %d are each predicted by the fold that held it out.",
            len(fold_of),
            len(cases),
        )
        if left_out := [case.name for case in cases if case.name not in fold_of]:
            logger.warning(
                "%d case(s), such as %s, are left out, because none of the folds in use (%s) has held them out.",
                len(left_out),
                left_out[0],
                ", ".join(folder.folds),
            )
        _warn_of_split_patients(cases, known, fold_of)
    if fold_of and folder.checkpoint != FINAL:
        logger.warning("If %s was chosen by these cases, their errors come out too small.", folder.checkpoint)
    return fold_of


def _folds_of_training_cases(folder: NnUNetFolder, cases: Sequence[Case]) -> dict[str, set[str]]:
    """Return, for each case that the training has seen, the folds that have held it out."""
    names, regions = nnunet_structures(folder.description)
    saved = _match(folder, cases, [regions.get(value, (value,)) for value in names])
    known = {name: {_fold_of(file) for file in files} for name, files in saved.items()}
    # What a fold has validated on is on record. The splits may have been changed since.
    files = list(filter(is_label_file, folder.path.glob("fold_*/validation/*")))
    on_record, recorded_names = set(map(_fold_of, files)), set(map(image_stem, files))
    splits = folder.read_splits()
    if not (files or splits):
        logger.warning(
            "%s: has no fold_*/validation and no %s, so its training cases cannot be recognised.", folder.path, SPLITS
        )
    # A namesake of a recorded case that lies on another grid is another scan.
    for name in (case.name for case in cases if case.name in saved or case.name not in recorded_names):
        for fold, (training, validation) in splits.items():
            if name in training or name in validation:
                known.setdefault(name, set())
            if name in validation and name not in training and fold not in on_record:
                known[name].add(fold)
    return known


def _warn_of_split_patients(cases: Sequence[Case], known: Mapping[str, set[str]], fold_of: Mapping[str, str]) -> None:
    """Warn of patients who have trained the fold that predicts them, with another of their scans."""
    # Beside other training cases, one that is not recognised may be of a fold that has left no record.
    split = [
        patient
        for patient in group_by_patient(cases)
        for folds in [{fold_of[case.name] for case in patient if case.name in fold_of}]
        if any(not folds <= known.get(case.name, set()) for case in patient)
    ]
    if split:
        logger.warning(
            "%d patient(s) have scans that one fold has not all held out, such as %s. A fold that has learnt from a "
            "patient errs too little on them, so the scores are too good and the intervals too narrow. Train with a "
            "%s that keeps each patient in one fold, or give cases that the training never saw.",
            len(split),
            " and ".join(case.name for case in split[0]),
            SPLITS,
        )


def _fold_of(saved_label: Path) -> str:
    return saved_label.parents[1].name.removeprefix("fold_")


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

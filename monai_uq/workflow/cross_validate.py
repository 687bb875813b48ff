"""Training an ensemble of folds, and calibrating it on every labelled patient."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from monai.config import PathLike
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.calibration.degrading import NUM_COPIES
from monai_uq.calibration.fit import MARGIN_SHARE
from monai_uq.cases.patients import group_by_patient
from monai_uq.inferers.mc_dropout import NUM_SAMPLES
from monai_uq.models.bundle_configs import BundleConfigs, is_bundle
from monai_uq.models.bundled import BundledModel, open_our_bundle
from monai_uq.models.catalogue import bundle_path, list_bundles
from monai_uq.models.folds import samples_of_all_folds
from monai_uq.models.held_out import HeldOutModel
from monai_uq.prediction.options import OPTION_NAMES, GivenOptions, Options
from monai_uq.runs.reader import Run
from monai_uq.training.members import as_members
from monai_uq.training.weights import Folds, ModelSpec, other_folds, read_spec, read_weights, save_weights
from monai_uq.uncertainty.conformal import CONFIDENCE, INTERVAL_LEVEL, Guarantee
from monai_uq.workflow.api import run_task
from monai_uq.workflow.calibration_table import check_calibration_options
from monai_uq.workflow.drawn_cases import without_chosen
from monai_uq.workflow.fold_training import FoldTraining
from monai_uq.workflow.tasks import CalibrateTask

logger = logging.getLogger(__name__)

# The overrides of train.json that the predictions take too.
_FOR_PREDICTING = ("device", "orientation", "amp")


def cross_validate(
    bundle: PathLike,
    data: PathLike,
    output_dir: PathLike,
    num_folds: int = 5,
    level: float = INTERVAL_LEVEL,
    *,
    confidence: float = CONFIDENCE,
    num_copies: int = NUM_COPIES,
    margin_share: float = MARGIN_SHARE,
    **options: object,
) -> Run:
    """Train the folds of one of our bundles, and calibrate them out of fold.

    ``output_dir`` gets each training as ``fold_K``, a ``calibration.json`` with its tables, and ``model.pt``, which is
    the ensemble of the folds with that calibration. A repeated call keeps the finished folds and resumes the others.

    Args:
        bundle: the name of one of our bundles, or the folder of a copy.
        data: a labelled data set or a CSV list of cases. No random test patients are set aside unless
            ``test_fraction`` is given.
        level, confidence, num_copies, margin_share: as in :func:`calibrate`.
        options: any of :class:`Options`, such as ``unions``, and any value of the bundle's ``train.json``, such as
            ``max_epochs``. Fold K is trained with ``seed`` + K.
    """
    folder, configs = Path(str(output_dir)).expanduser().absolute(), _configs_of(bundle)
    measuring = cast(GivenOptions, {name: value for name, value in options.items() if name in OPTION_NAMES})
    overrides = {name: value for name, value in options.items() if name not in OPTION_NAMES}
    source = Path(str(data)).expanduser().absolute()
    training = FoldTraining(configs.path.with_name("train.json"), source, folder, num_folds, overrides)

    # All that can be refused is refused before the hours of training.
    check_calibration_options(num_copies, margin_share)
    Guarantee(level, confidence).require_patients(len(group_by_patient(without_chosen(training.cases))))
    Options().updated(**measuring).check_against(training.labels())
    weights, files = folder / "model.pt", [fold / "model.pt" for fold in training.folders]
    if weights.exists() and (training.unfinished() or not _holds_folds(weights, files)):
        raise InputError(f"{weights}: exists, and weights are never overwritten. Choose another --output_dir.")
    training.train()

    spec, num_samples = _spec_of_ensemble(files, training)
    predicting = {name: overrides[name] for name in _FOR_PREDICTING if name in overrides and name in configs.parser}

    def opened(**values: object) -> BundledModel:
        return open_our_bundle(BundleConfigs(configs.path), num_samples=num_samples, **predicting, **values)  # type: ignore[arg-type]

    folds = [opened(checkpoint=file) for file in files]
    networks = Folds(cast(nn.Module, fold.network) for fold in folds)
    ensemble = opened(spec=spec, network=networks).asked_for(**measuring)
    fold_of = {case.name: fold for fold, cases in zip(folds, training.held_out, strict=True) for case in cases}
    task = CalibrateTask(HeldOutModel(ensemble, fold_of), folder, level, False, confidence, num_copies, margin_share)
    run = run_task(task, training.cases)

    assert task.fit.calibration is not None
    # Under the key of one fold, it also serves the loaders that see only the first. The ensemble takes it from there.
    carried = replace(task.fit.calibration, key=task.fit.calibration.key | folds[0].calibration_key())
    save_weights(networks, replace(spec, calibration=carried.for_weights()), weights)
    logger.info("%s is the ensemble of the %d folds with that calibration, for --checkpoint.", weights, num_folds)
    return run


def _configs_of(bundle: PathLike) -> BundleConfigs:
    path = Path(bundle).expanduser()
    if bundle in list_bundles() and not is_bundle(path):
        path = bundle_path(str(bundle))
    if not (is_bundle(path) and (configs := BundleConfigs(path)).is_ours):
        raise InputError(
            f"{bundle}: is not one of {', '.join(list_bundles())}, or a copy of one. For an nnU-Net, give its own "
            "training set to monai-uq calibrate."
        )
    return configs


def _holds_folds(path: Path, files: Sequence[Path]) -> bool:
    """Return whether a file is the ensemble of just these weights, so that writing it again would lose none."""
    first = read_weights(path)
    stored = [first, *other_folds(first)]
    return len(stored) == len(files) and all(
        kept.keys() == own.keys() and all(torch.equal(kept[name], own[name]) for name in own)
        for kept, own in zip(stored, map(read_weights, files), strict=True)
    )


def _spec_of_ensemble(files: Sequence[Path], training: FoldTraining) -> tuple[ModelSpec, int]:
    """Return the spec in which every case of a fold is a training case, and the passes that the folds share."""
    specs = [read_spec(file) for file in files]
    first, settings = specs[0], dict(specs[0].settings)
    for file, spec in zip(files, specs, strict=True):
        own, wanted = ({"channels": part.channels, "labels": part.labels, **part.settings} for part in (spec, first))
        for name in sorted(wanted.keys() - {"always_present"}):
            if own.get(name) != wanted[name]:
                raise InputError(
                    f"{file}: has the {name} {own.get(name)}, but {files[0]} has {wanted[name]}. The folds must share "
                    "that, so train them all by this command in another --output_dir."
                )
    if "always_present" in settings:
        settings["always_present"] = sorted(set.intersection(*(set(spec.settings["always_present"]) for spec in specs)))
    num_samples = samples_of_all_folds(first.recipe.num_samples or NUM_SAMPLES, len(files))
    if "num_samples" in settings:
        settings["num_samples"] = num_samples
    split = {"training": training.cases, "validation": [], "calibration": [], "test": training.test}
    return replace(first, settings=settings, split=as_members(split)), num_samples

"""Telling which kind of model something is, and opening it."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from os import PathLike as OsPathLike
from pathlib import Path
from typing import Any

import torch

from monai_uq.base.choices import Score
from monai_uq.base.errors import InputError
from monai_uq.base.processes import join_processes_on
from monai_uq.base.settings import is_on
from monai_uq.models.bundle_configs import BundleConfigs, is_bundle
from monai_uq.models.bundled import open_our_bundle
from monai_uq.models.catalogue import bundle_path, list_bundles
from monai_uq.models.foreign_bundle import open_foreign_bundle
from monai_uq.models.identity import IDENTITY, folder_identity, identity_key, is_unnamed
from monai_uq.models.model import Model, OpenedModel
from monai_uq.models.networks_in_python import open_pipeline
from monai_uq.models.nnunet import NnUNetModel
from monai_uq.models.nnunet_folder import is_nnunet
from monai_uq.models.pipeline import PipelineModel
from monai_uq.models.saved_folder import SavedFolder
from monai_uq.models.saved_members import holds_predictions
from monai_uq.prediction.confidence import Measuring
from monai_uq.prediction.unions import Unions, parse_unions, resolve_unions
from monai_uq.training.ensembles import Checkpoints
from monai_uq.uncertainty.activation import Activation

_SAMPLING = {"checkpoint", "source", "num_samples", "seed", "tolerance", "entropy", "device"}
_OF_FOREIGN_NETWORKS = _SAMPLING | {"activation", "output_key", "flip_axes", "add_dropout", "labels", "identity"}


def open_model(
    model: Any,
    preprocessing: Callable | None = None,
    inferer: Callable | None = None,
    postprocessing: Callable | None = None,
    *,
    checkpoint: Checkpoints | None = None,
    identity: str | None = None,
    labels: Mapping[int, str] | Sequence[str] | None = None,
    source: str | Sequence[str] | None = None,
    num_samples: int | None = None,
    seed: int | None = None,
    tolerance: float | None = None,
    entropy: bool | None = None,
    activation: Activation | None = None,
    output_key: int | str | None = None,
    flip_axes: Sequence[int] | None = None,
    add_dropout: float | None = None,
    folds: Sequence[int | str] | None = None,
    mirror: bool | None = None,
    orientation: str | None = None,
    device: torch.device | str | None = None,
    amp: bool | None = None,
    score: Score | None = None,
    lesions: bool | None = None,
    always_present: Collection[int] | None = None,
    min_dice: float | None = None,
    num_outlines: int | None = None,
    margins: bool | None = None,
    diameter: bool | None = None,
    measures: Mapping[str, Callable[..., float]] | None = None,
    unions: Unions | Sequence[str] | None = None,
) -> OpenedModel:
    """Open any model for :func:`predict`, :func:`calibrate` and :func:`evaluate`.

    Without options, the samples come from the best source that it allows: its folds, its dropout, or augmentation.
    An option that the kind of model cannot take is refused.

    Args:
        model: the name of one of our bundles; the folder of any bundle, of an nnU-Net or of saved predictions; or a
            network, a function or a list of them.
        preprocessing: for a network. It gets the path under "image" if it has a ``LoadImaged``, and else the image.
        inferer: for a network, how one prediction is made, such as a ``SlidingWindowInferer``.
        postprocessing: for a network, makes the label from "pred". By default that is the likeliest class.
        checkpoint: other weights. Several files, or a folder of them, are an ensemble. For an nnU-Net, the name of
            the file in each fold.
        identity: a name for weights that cannot be seen, such as an ONNX session's or those of the tool behind saved
            predictions. Models of one identity share calibrations and resume each other's runs, so change it with
            the weights. Without it, such a calibration holds only for this opened model, or this folder.
        labels: the name of each label value, or names such as ``["liver", "4=tumour"]``.
        source: "dropout", "augmentation" or "ensemble", or several.
        num_samples: passes through each network.
        seed: of the samples and the outlines; 0 by default.
        tolerance: makes dropout's sampling adaptive, as in ``MCDropoutInferer``.
        entropy: also write the three entropy maps.
        activation: "softmax" or "sigmoid", where the pipeline does not show it.
        output_key: which of a network's several outputs is the prediction.
        flip_axes: the axes of the preprocessed image that augmentation flips.
        add_dropout: a rate of dropout for a network that was trained without.
        folds: of an nnU-Net; by default all that have finished.
        mirror: False turns off an nnU-Net's mirroring.
        orientation: for our bundles, towards where the axes run in files that do not say, such as "LAS".
        device: by default the GPU if there is one. A network in Python stays where it is.
        amp: mixed precision on a GPU, for our bundles or a network in Python.
        score: what the confidence is made of.
        lesions: also write ``lesions.csv``, with each separate piece.
        always_present: the label values that every scan holds, so that finding none has confidence 0.
        min_dice: the Dice below which a case must be reviewed. Without it, or without a calibration, all must.
        num_outlines: also write so many plausible outlines of each case.
        margins: also write an inner and an outer mask of each structure. That needs a calibration.
        diameter: add each structure's longest diameter to ``structures.csv``, with an interval if it is calibrated.
        measures: likewise for functions of your own, by name. Each takes a structure's mask (X, Y, Z), the image
            (C, X, Y, Z) and the voxel size, and returns a number. Give them to :func:`calibrate` too.
        unions: structures that also get a volume, an interval and a verdict as one, such as ``{"lungs": [1, 2]}`` or
            ``["hippocampus=Anterior+Posterior"]``. Give them to :func:`calibrate` too.

    Example:
        >>> shipped = open_model("hippocampus_uq", min_dice=0.75)
        >>> model = open_model(network, inferer=SlidingWindowInferer(32), labels=["head", "tail"], num_samples=4)
    """
    given = locals()
    options = {
        name: given[name] for name in list(inspect.signature(open_model).parameters)[1:] if given[name] is not None
    }
    measuring = {field.name: options.pop(field.name) for field in fields(Measuring) if field.name in options}
    if "labels" in options:
        options["labels"] = parse_labels(options["labels"])
    if unions is not None:
        measuring["unions"] = parse_unions(unions)
    if isinstance(model, OpenedModel):
        if options or measuring:
            raise InputError(f"The model is open already. Pass {next(iter(options | measuring))} to open_model.")
        model.look_again()
        return model
    if identity is not None and not (isinstance(identity, str) and identity.strip()):
        raise InputError(f"identity is {identity!r}, but must be a name for the weights, such as 'liver-2'.")
    # Before a network is moved, since each process takes a GPU of its own.
    join_processes_on(device)
    opened = _open(model, options)
    opened.measuring = replace(opened.measuring, **measuring)
    known = set(getattr(opened, "labels", ())) - {0}
    if known and not set(always_present or ()) <= known:
        raise InputError(f"always_present is {always_present}, but the model's label values are {sorted(known)}.")
    if known and isinstance(opened, Model):
        resolve_unions(opened.measuring.unions, {value: opened.labels[value] for value in sorted(known)})
    return opened


def parse_labels(labels: Mapping[int, str] | Sequence[str], reserved: Collection[str] = ()) -> dict[int, str]:
    """By value, with the background. An entry NAME takes the value after the one before, unless it is VALUE=NAME."""
    if isinstance(labels, Mapping):
        # nnU-Net writes them the other way round.
        pairs = [(key, entry) if str(key).isdecimal() else (entry, key) for key, entry in labels.items()]
        labels = [f"{value}={name}" for value, name in pairs if str(value) != "0"]
    elif labels and labels[0].strip().casefold() in ("background", "0=background"):
        labels = labels[1:]
    parsed, value = {0: "background"}, 0
    for entry in [labels] if isinstance(labels, str) else labels:
        numbered = re.fullmatch(r"\s*(\d+)\s*=(.*)", entry)
        value, name = (int(numbered[1]), numbered[2].strip()) if numbered else (value + 1, entry.strip())
        if value in parsed or name.casefold() in ("", *reserved, *map(str.casefold, parsed.values())):
            raise InputError(
                f"The label {entry!r} is empty, reserved or a repeat. Give each structure a name and value of its "
                "own with --labels, and leave out the background."
            )
        parsed[value] = name
    return dict(sorted(parsed.items()))


def open_bundle(configs: BundleConfigs, **options: Any) -> Model:
    if configs.is_ours:
        _require_known(
            options, _SAMPLING | {"orientation", "amp", "flip_axes"}, f"{configs.root}: is one of our bundles"
        )
        return open_our_bundle(configs, **options)
    _require_known(options, _OF_FOREIGN_NETWORKS, f"{configs.root}: is a bundle")
    identity = options.pop("identity", None)
    return _identified(open_foreign_bundle(configs, **options), identity)


def _identified(model: PipelineModel, identity: str | None) -> PipelineModel:
    """Give the model its identity. One that stays unnamed is still itself for as long as it is open."""
    key = identity_key(model.network, identity)
    model.identity = key[IDENTITY] if is_unnamed(key) else identity
    if identity is None and is_unnamed(key):
        model.description += "; its weights cannot be seen, so nothing is resumed unless it is given an identity"
    return model


def _open(model: Any, options: dict[str, Any]) -> OpenedModel:
    if isinstance(model, BundleConfigs):
        return open_bundle(model, **options)
    if not isinstance(model, str | OsPathLike):
        _require_known(
            options,
            _OF_FOREIGN_NETWORKS | {"preprocessing", "inferer", "postprocessing", "amp"},
            "The model is a network",
        )
        identity = options.pop("identity", None)
        return _identified(open_pipeline(model, **options), identity)
    path = Path(model).expanduser()
    if model in list_bundles() and not is_bundle(path):
        path = bundle_path(str(model))
    if is_bundle(path):
        return open_bundle(BundleConfigs(path), **options)
    if is_nnunet(path):
        _require_known(options, {"seed", "folds", "checkpoint", "mirror", "device"}, f"{path}: is an nnU-Net")
        name = options.pop("checkpoint", None)
        names = [name] if isinstance(name, str | OsPathLike | None) else name
        mirror = is_on(options.pop("mirror", True))
        return NnUNetModel(path, checkpoint=Path(names[0]).name if names[0] else None, mirror=mirror, **options)
    _refuse_other_folder(path)
    _require_known(options, {"labels", "device", "seed", "identity"}, f"{path}: holds saved predictions")
    saved = SavedFolder(path, options.get("labels"), options.get("seed", 0))
    saved.identity = options.get("identity") or folder_identity(path)
    return saved


def _refuse_other_folder(path: Path) -> None:
    kinds = (
        f"Give one of {', '.join(list_bundles())}; a bundle with configs/inference.json; an nnU-Net with plans.json, "
        "dataset.json and fold_*; or a folder of saved predictions."
    )
    if not path.is_dir():
        cause = "is a file. Weights go with their bundle, as --checkpoint" if path.exists() else "no such folder"
        raise InputError(f"{path}: {cause}. {kinds}")
    below = [folder for folder in sorted(path.glob("*")) + sorted(path.glob("*/*")) if is_nnunet(folder)]
    if below or is_nnunet(path.absolute().parent):
        meant = below[0] if below else path.absolute().parent
        raise InputError(f"{path}: is not the folder of one nnU-Net. Give {meant}, and choose its folds with --folds.")
    if any(path.glob("fold_*/*.pth")):
        raise InputError(f"{path}: has an nnU-Net's folds, but no plans.json. Copy the whole folder of nnU-Net v2.")
    if not holds_predictions(path):
        raise InputError(f"{path}: is no model. {kinds}")


def _require_known(options: Mapping[str, Any], known: Collection[str], model: str) -> None:
    unknown = [name for name in options if name not in known]
    if unknown:
        raise InputError(f"{model}, for which {unknown[0]} has no meaning. Leave it out.")

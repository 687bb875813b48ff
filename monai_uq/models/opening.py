"""Telling which kind of model something is, and opening it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from os import PathLike as OsPathLike
from pathlib import Path
from typing import cast

from monai.config import PathLike
from monai.utils import ensure_tuple
from typing_extensions import Unpack

from monai_uq.base.errors import InputError
from monai_uq.base.processes import join_processes_on
from monai_uq.base.settings import is_on
from monai_uq.inferers.network_state import Networks
from monai_uq.models.bundle_configs import BundleConfigs, is_bundle
from monai_uq.models.bundled import open_our_bundle
from monai_uq.models.catalogue import bundle_path, list_bundles
from monai_uq.models.foreign_bundle import open_foreign_bundle
from monai_uq.models.identity import IDENTITY, folder_identity, identity_key, is_unnamed
from monai_uq.models.keywords import ModelOptions, OpeningOptions, labels_in
from monai_uq.models.model import Model, OpenedModel
from monai_uq.models.networks_in_python import open_pipeline
from monai_uq.models.nnunet import NnUNetModel
from monai_uq.models.nnunet_folder import is_nnunet
from monai_uq.models.opinion.second_opinion import SecondOpinion
from monai_uq.models.other_forms import refuse_other_form
from monai_uq.models.pipeline import PipelineModel
from monai_uq.models.saved_folder import SavedFolder
from monai_uq.models.saved_members import holds_predictions
from monai_uq.prediction.options import OPTION_NAMES, GivenOptions

_SAMPLING = {"checkpoint", "source", "num_samples", "seed", "tolerance", "entropy", "smooth_epistemic", "device", "amp"}
_OF_FOREIGN_NETWORKS = _SAMPLING | {"activation", "output_key", "flip_axes", "add_dropout", "labels", "identity"}
_OF_NNUNET = {"seed", "folds", "checkpoint", "mirror", "device", "postprocessing", "num_samples", "tolerance", "amp"}


Openable = OpenedModel | PathLike | BundleConfigs | Callable | Sequence[Callable]


def open_model(
    model: Openable,
    preprocessing: Callable | None = None,
    inferer: Callable | None = None,
    postprocessing: Callable | PathLike | None = None,
    **options: Unpack[OpeningOptions],
) -> OpenedModel:
    """Open any model for :func:`assess`, :func:`predict`, :func:`calibrate` and :func:`evaluate`.

    Without options, the samples come from the best source that it allows: its folds, its dropout, or augmentation.
    An option that the kind of model cannot take is refused.

    Args:
        model: the name of one of our bundles; the folder of any bundle, of an nnU-Net or of saved predictions; or a
            network, a function or a list of them.
        preprocessing: for a network. It gets the path under "image" if it has a ``LoadImaged``, and else the image.
        inferer: for a network, how one prediction is made, such as a ``SlidingWindowInferer``.
        postprocessing: for a network, makes the label from "pred". By default that is the likeliest class. For an
            nnU-Net, the ``postprocessing.json`` to apply.
        checkpoint: other weights. Several files, or a folder of them, are an ensemble. For an nnU-Net, the name of
            the file in each fold.
        identity: a name for weights that cannot be seen, such as an ONNX session's or those of the tool behind saved
            predictions. Models of one identity share calibrations and resume each other's runs, so change it with
            the weights. Without it, such a calibration holds only for this opened model, or this folder.
        labels: the name of each label value, or names such as ``["liver", "4=tumour"]``.
        second_opinion: the ``output_dir`` of an :func:`audit`, whose networks then judge saved hard masks.
        source: "dropout", "augmentation" or "ensemble", or several.
        num_samples: passes through each network. The folds that one ``model.pt`` carries share them. Each fold of an
            nnU-Net takes another mirror for each pass, and by default all its mirrors.
        seed: of the samples and the outlines; 0 by default.
        tolerance: makes dropout's sampling adaptive, as in ``MCDropoutInferer``. An nnU-Net's windows then get passes
            only until they agree.
        entropy: also write the three entropy maps.
        smooth_epistemic: False gives equation 4 exactly, as in ``MCDropoutInferer``.
        activation: "softmax" or "sigmoid", where the pipeline does not show it.
        output_key: which of a network's several outputs is the prediction.
        flip_axes: the axes of the preprocessed image that augmentation flips.
        add_dropout: a rate of dropout for a network that was trained without.
        folds: of an nnU-Net; by default all that have finished.
        mirror: False turns off an nnU-Net's mirroring.
        orientation: for our bundles, towards where the axes run in files that do not say, such as "LAS".
        device: by default the GPU if there is one. A network in Python stays where it is.
        amp: False keeps to float32. By default a CPU samples dropout in bfloat16 if a check allows it, and a GPU uses
            half precision if the bundle does.
        options: any of :class:`Options` too, such as ``min_dice``. They become the model's defaults.

    Example:
        >>> shipped = open_model("hippocampus_uq", min_dice=0.75)
        >>> model = open_model(network, inferer=SlidingWindowInferer(32), labels=["head", "tail"], num_samples=4)
    """
    given = {"preprocessing": preprocessing, "inferer": inferer, "postprocessing": postprocessing, **options}
    stated = {name: value for name, value in given.items() if value is not None and name not in OPTION_NAMES}
    of_model = cast(ModelOptions, stated)
    asked = cast(GivenOptions, {name: value for name, value in given.items() if name in OPTION_NAMES})
    if unknown := sorted(given.keys() - ModelOptions.__optional_keys__):
        meant = get_close_matches(unknown[0], ModelOptions.__optional_keys__, 1)
        raise InputError(
            f"There is no option {unknown[0]}. " + (f"Did you mean {meant[0]}?" if meant else "Leave it out.")
        )
    if isinstance(model, type):
        raise InputError(f"{model.__name__}: is a class. Give an instance of it, such as {model.__name__}().")
    if isinstance(model, OpenedModel):
        if not isinstance(model.labels, Mapping):
            raise InputError(f'{type(model).__name__}: its labels must name each value, as in {{1: "liver"}}.')
        if of_model:
            raise InputError(f"The model is open already. Pass {next(iter(of_model))} to open_model.")
        model.look_again()
        return model.asked_for(**asked)
    if (identity := options.get("identity")) is not None and not (isinstance(identity, str) and identity.strip()):
        raise InputError(f"identity is {identity!r}, but must be a name for the weights, such as 'liver-2'.")
    # Before a network is moved, since each process takes a GPU of its own.
    join_processes_on(options.get("device"))
    opened = _open(model, of_model)
    if isinstance(opened, Model) and isinstance(model, str | OsPathLike):
        opened.reopen = partial(_open, model, of_model)
    return opened.asked_for(**asked)


def _open_bundle(configs: BundleConfigs, options: ModelOptions) -> Model:
    if configs.is_ours:
        _require_known(options, _SAMPLING | {"orientation", "flip_axes"}, f"{configs.root}: is one of our bundles")
        return open_our_bundle(configs, **options)
    _require_known(options, _OF_FOREIGN_NETWORKS, f"{configs.root}: is a bundle")
    return _identified(open_foreign_bundle(configs, options), options.get("identity"))


def _identified(model: PipelineModel, identity: str | None) -> PipelineModel:
    """Give the model its identity. One that stays unnamed is still itself for as long as it is open."""
    key = identity_key(model.network, identity)
    model.identity = key[IDENTITY] if is_unnamed(key) else identity
    if identity is None and is_unnamed(key):
        model.description += "; its weights cannot be seen, so nothing is resumed unless it is given an identity"
    return model


def _open(model: PathLike | BundleConfigs | Networks, options: ModelOptions) -> OpenedModel:
    if isinstance(model, BundleConfigs):
        return _open_bundle(model, options)
    if not isinstance(model, str | OsPathLike):
        _require_known(
            options,
            _OF_FOREIGN_NETWORKS | {"preprocessing", "inferer", "postprocessing"},
            "The model is a network",
        )
        return _identified(open_pipeline(model, options), options.get("identity"))
    path = Path(model).expanduser()
    if model in list_bundles() and not is_bundle(path):
        path = bundle_path(str(model))
    if is_bundle(path):
        return _open_bundle(BundleConfigs(path), options)
    if is_nnunet(path):
        _require_known(options, _OF_NNUNET, f"{path}: is an nnU-Net")
        if callable(steps := options.get("postprocessing")):
            raise InputError(f"{path}: is an nnU-Net, whose postprocessing is the path of its postprocessing.json.")
        name, mirror = ensure_tuple(options.get("checkpoint"))[0], is_on(options.get("mirror", True) or False)
        folds, device, seed = options.get("folds"), options.get("device"), options.get("seed") or 0
        return NnUNetModel(
            path,
            folds,
            Path(name).name if name else None,
            mirror,
            device,
            seed,
            Path(steps).expanduser() if steps else None,
            options.get("num_samples"),
            options.get("tolerance"),
            is_on(options.get("amp", True) or False),
        )
    refuse_other_form(path)
    _refuse_other_folder(path)
    _require_known(
        options, {"labels", "device", "seed", "identity", "second_opinion"}, f"{path}: holds saved predictions"
    )
    audit = options.get("second_opinion")
    opinion = None if audit is None else SecondOpinion.read(audit, options.get("device"))
    saved = SavedFolder(path, labels_in(options), options.get("seed") or 0, opinion)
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


def _require_known(options: Collection[str], known: Collection[str], model: str) -> None:
    unknown = [name for name in options if name not in known]
    if unknown:
        raise InputError(f"{model}, for which {unknown[0]} has no meaning. Leave it out.")

"""Pointing a bundle's training config at the submitted labels, and at a folder of its own."""

import math
import shutil
from collections import UserDict, UserList
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from monai.bundle import ConfigParser

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.label.served import ServedBundle
from monai_uq.training.members import Members, moved_to, section_by_name
from monai_uq.training.recipes import MeshRecipe, SurfaceRecipe
from monai_uq.training.weights import read_spec

Split = Mapping[str, list[Case]]

_EPOCH_IDS = ("train::trainer::max_epochs", "max_epochs", "epochs", "num_epochs")
# A handful of cases would otherwise make an epoch of one or two steps.
_MIN_STEPS_PER_EPOCH = 20
_FINE_TUNING_RATE = 0.1


def default_epochs(bundle: ServedBundle) -> int:
    parser = bundle.parser("train")
    return next((epochs for name in _EPOCH_IDS if type(epochs := parser.get(name)) is int), 50)


def configure_training(
    bundle: ServedBundle, split: Split, max_epochs: int, fine_tune: bool, work: Path
) -> tuple[ConfigParser, Path]:
    """The config, and the file under ``work`` to which it saves its weights."""
    parser = bundle.parser("train")
    parser.update({name: max_epochs for name in _EPOCH_IDS if name in parser})
    if not bundle.is_ours:
        _configure_foreign(parser, bundle, split, work)
        return parser, work / "models" / "model.pt"
    # Objects that a config does not look into, since a case may be named "$x" or "@x".
    source = bundle.source([*split["training"], *split["validation"]])
    parser.update({"source": source, "labels": source.labels, "split": UserDict(split)})
    parser.update({"output_dir": str(work), "resume": False})
    if parser.get("steps_per_epoch", 0) is None:
        steps = len(split["training"]) // parser.get_parsed_content("batch_size")
        parser["steps_per_epoch"] = max(steps, _MIN_STEPS_PER_EPOCH)
    if fine_tune:
        _continue_from_weights(parser, bundle, split)
    parser.parse(reset=True)
    return parser, work / "model.pt"


def _continue_from_weights(parser: ConfigParser, bundle: ServedBundle, split: Split) -> None:
    """The network, its voxel size and its shape model stay those of the weights. Their calibration is dropped."""
    spec = read_spec(bundle.weights)
    parser["spec"] = replace(spec, split=_merged(spec.split, split), calibration={})
    # By reference: text from a weights file must not become part of a config, which would run it.
    for name in (spec.settings.keys() & parser.get().keys()) - {"network"}:
        parser[name] = f"$@spec.settings['{name}']"
    recipe = spec.recipe
    if isinstance(recipe, SurfaceRecipe):
        parser["network_options"] = "$@spec.settings['network']"
        parser["shape_model"] = "$monai_uq.ShapeModel(**@spec.settings['shape_model'])"
    if isinstance(recipe, MeshRecipe):
        # Each makes four faces of one, starting from an icosahedron's 20.
        parser["subdivisions"] = round(math.log((recipe.shape_model["num_vertices"] - 2) / 10, 4))
    if "learning_rate" not in bundle.overlay("train"):
        parser["learning_rate"] = _FINE_TUNING_RATE * parser["learning_rate"]


def _configure_foreign(parser: ConfigParser, bundle: ServedBundle, split: Split, work: Path) -> None:
    missing = [name for name in ("train::trainer", "train::dataset::data") if name not in parser]
    if missing:
        raise InputError(f"{bundle.config_files('train')[0]}: has no {missing[0]}, which the app needs. Add it.")
    # It writes under bundle_root, so that is a copy, without the weights that it will make.
    shutil.copytree(bundle.root, work, ignore=shutil.ignore_patterns("model.pt"))
    parser["bundle_root"] = str(work)
    folders = {"ckpt_dir": work / "models", "output_dir": work / "eval"}
    parser.update({name: str(folder) for name, folder in folders.items() if name in parser})
    for name, section in (("train::dataset::data", "training"), ("validate::dataset::data", "validation")):
        if name in parser:
            parser[name] = UserList(
                {"image": str(case.images[0]), "label": str(case.labels[0])} for case in split[section]
            )


def _merged(before: Members, now: Split) -> dict[str, list[str]]:
    """The sections of fine-tuned weights. A case that either run trained on is a training case."""
    earlier = section_by_name(now["validation"], before)
    validation = [case for case in now["validation"] if earlier.get(case.name) != "training"]
    return moved_to("training", now["training"], moved_to("validation", validation, before))

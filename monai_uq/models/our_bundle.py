"""One of our bundles as a model, built by its own inference config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from monai_uq.base.errors import InputError
from monai_uq.models.bundle_configs import BundleConfigs
from monai_uq.models.bundled import BundledModel
from monai_uq.training.ensembles import Checkpoints, checkpoint_files


def open_our_bundle(
    configs: BundleConfigs,
    checkpoint: Checkpoints | None = None,
    source: Sequence[str] | str | None = None,
    device: torch.device | str | None = None,
    **overrides: Any,
) -> BundledModel:
    """Return the model of a bundle of ours. ``overrides`` are plain values of its config, such as ``num_samples``."""
    refuse_first_version(configs.parser.get(), configs.root)
    sources = {source} if isinstance(source, str) else set(source or ())
    files = [] if checkpoint is None else checkpoint_files(checkpoint)
    if len(files) > 1:
        sources.add("ensemble")
    if "ensemble" in sources and len(files) < 2:
        raise InputError("An ensemble needs weights. Pass --checkpoint FOLDER, or two or more files.")
    for name in ("ensemble", "augmentation"):
        if name in sources:
            configs = configs.with_overlay(_overlay(configs, name, sources))
    if sources == {"ensemble"} and "num_samples" in overrides and "EnsembleInferer" in configs.text_of_id("inferer"):
        raise InputError("An ensemble has one sample from each member. Leave out num_samples.")
    for name, value in overrides.items():
        if name not in configs.parser:
            raise InputError(f"{configs.path}: has no setting {name!r}. Leave it out.")
        configs.set_value(name, value)
    if files:
        configs.set_value(*(("checkpoints", files) if len(files) > 1 else ("checkpoint", files[0])))
    configs.choose_device(device)
    return configs.build_id("model")


def refuse_first_version(config: object, root: Path) -> None:
    """Refuse the config of a copy of a 0.1.0 bundle, which predicts by steps that the package no longer has."""
    if "monai_uq.SaveMapsd" in str(config):
        raise InputError(
            f"{root}: its config saves with SaveMapsd, as those of monai_uq 0.1.0 did, and no longer runs. Copy the "
            f"bundle anew with monai-uq copy-bundle NAME FOLDER, and pass your weights, which still open, as in "
            f"--checkpoint {root / 'models' / 'model.pt'}."
        )


def _overlay(configs: BundleConfigs, name: str, sources: set[str]) -> Path:
    path = configs.path.with_name(f"{name}.json")
    if not path.is_file() or "dropout" in sources:
        raise InputError(f"{configs.root}: cannot sample from {' and '.join(sorted(sources))}. Leave out --source.")
    return path

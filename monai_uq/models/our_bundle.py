"""One of our bundles as a model, built by its own inference config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.transforms import Compose

from monai_uq.base.errors import InputError
from monai_uq.models.bundle_configs import BundleConfigs
from monai_uq.models.bundled import BundledModel, SegmentationModel, SurfaceModel
from monai_uq.prediction.way_back import steps_of
from monai_uq.training.ensembles import Checkpoints, checkpoint_files


def open_our_bundle(
    configs: BundleConfigs,
    checkpoint: Checkpoints | None = None,
    source: Sequence[str] | str | None = None,
    device: torch.device | str | None = None,
    **overrides: Any,
) -> BundledModel:
    """``overrides`` are plain values of its config, such as ``num_samples``."""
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
    return configs.build_id("model") if "model" in configs.parser else _from_its_parts(configs)


def _overlay(configs: BundleConfigs, name: str, sources: set[str]) -> Path:
    path = configs.path.with_name(f"{name}.json")
    if not path.is_file() or "dropout" in sources:
        raise InputError(f"{configs.root}: cannot sample from {' and '.join(sorted(sources))}. Leave out --source.")
    return path


def _from_its_parts(configs: BundleConfigs) -> BundledModel:
    """For a copy whose config names each step of the postprocessing, as those of version 0.1.0 do."""
    spec, *parts = (configs.build_id(name) for name in ("spec", "network", "preprocessing", "inferer"))
    names = ("figures", "num_meshes") if "shape_model" in spec.settings else ("reduction", "score", "lesions")
    options = {name: configs.build_id(name) for name in (*names, "device", "amp") if name in configs.parser}
    if "shape_model" in spec.settings:
        return SurfaceModel(spec, *parts, **options)  # type: ignore[misc, arg-type]
    # Our own steps are what the model does anyway, unless one has another threshold.
    added = [
        step
        for step in steps_of(configs.build_id("postprocessing"))
        if getattr(step, "threshold", 0.5) != 0.5
        or not (type(step).__module__.startswith("monai_uq") or type(step).__name__ == "SaveImaged")
    ]
    return SegmentationModel(spec, *parts, postprocessing=Compose(added) if added else None, **options)  # type: ignore[misc, arg-type]

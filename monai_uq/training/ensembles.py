"""An ensemble from a folder of checkpoints."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from monai.config import PathLike
from monai.utils import ensure_tuple
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.training.weights import (
    ModelSpec,
    apply_weights,
    has_spec,
    load_weights,
    other_folds,
    read_spec,
    read_weights,
    spec_of,
)

Checkpoints = PathLike | Sequence[PathLike]
# Tried in turn: a training run a fold, a bundle a fold, and a file a fold.
_LAYOUTS = (["*/model.pt"], ["*/models/model.pt"], ["*.pt", "*.pth"])


def find_checkpoints(checkpoints: Checkpoints) -> list[Path]:
    """Return the files given, or a folder's ``*/model.pt``, else ``*/models/model.pt``, else ``*.pt`` and ``*.pth``."""
    if checkpoints is None:
        raise InputError("An ensemble needs weights. Pass --checkpoints FOLDER, or a list of files.")
    paths = [Path(str(path)) for path in ensure_tuple(checkpoints)]
    if len(paths) == 1 and (folder := paths[0]).is_dir():
        # MONAI's CheckpointSaver names a run's files as model_epoch=3.pt.
        if (folder / "last.pt").exists() or any(folder.glob("*=*.pt")):
            raise InputError(f"{folder}: looks like one training run. Give the folder of the runs, or name the files.")
        layouts = ([path for pattern in layout for path in folder.glob(pattern)] for layout in _LAYOUTS)
        paths = sorted(path for path in next(filter(None, layouts), []) if not path.name.startswith("."))
    if len(paths) < 2:
        raise InputError(
            f"{checkpoints}: is not two or more checkpoints. Give a list of files, or a folder with FOLD/model.pt "
            "or FOLD.pt for each member."
        )
    return paths


def checkpoint_files(checkpoints: Checkpoints) -> list[Path]:
    """Return one file, the ``model.pt`` of a training or cross-validation, or those of :func:`find_checkpoints`."""
    paths = [Path(str(path)).expanduser() for path in ensure_tuple(checkpoints)]
    if len(paths) == 1 and not paths[0].is_dir():
        return paths
    own = paths[0] / "model.pt"
    if len(paths) == 1 and own.is_file() and (not any(paths[0].glob("*/model.pt")) or other_folds(read_weights(own))):
        return [own]
    return find_checkpoints(paths)


def load_ensemble(network: nn.Module, checkpoints: Checkpoints) -> nn.ModuleList:
    """Return a copy of the network for each checkpoint in a folder or list.

    The copies are in eval mode, and every tensor must fit.
    """
    paths = find_checkpoints(checkpoints)
    stored = [read_weights(path) for path in paths]
    if all(map(has_spec, stored)):
        _require_alike(list(map(spec_of, stored, paths)), paths)
    members = [apply_weights(copy.deepcopy(network), stored.pop(0), path) for path in paths]
    for first, second in itertools.combinations(range(len(members)), 2):
        if all(map(torch.equal, members[first].state_dict().values(), members[second].state_dict().values())):
            raise InputError(f"{paths[first]} and {paths[second]}: hold the same weights. Leave one of them out.")
    return nn.ModuleList(members).eval()


def load_checkpoints(network: nn.Module, checkpoints: Checkpoints) -> nn.Module:
    """Return the network with the weights of one file, or the ensemble of several."""
    files = checkpoint_files(checkpoints)
    return load_ensemble(network, files) if len(files) > 1 else load_weights(network, files[0])


def read_ensemble_spec(checkpoints: Checkpoints, bundle: str | None = None) -> ModelSpec:
    """Return the first member's :class:`ModelSpec`. A case that trained any member is a training case of all."""
    paths = find_checkpoints(checkpoints)
    specs = [read_spec(path, bundle) for path in paths]
    _require_alike(specs, paths)
    split: dict[str, list[str]] = {}
    for spec in specs:
        for section, members in spec.split.items():
            split[section] = list(dict.fromkeys([*split.get(section, ()), *members]))
    return replace(specs[0], split=split, calibration={})


def _require_alike(specs: Sequence[ModelSpec], paths: Sequence[Path]) -> None:
    for path, spec in zip(paths, specs, strict=True):
        if (spec.channels, spec.labels) != (specs[0].channels, specs[0].labels):
            raise InputError(
                f"{path}: was trained for {spec.channels} and {spec.labels}, but {paths[0]} for {specs[0].channels} "
                f"and {specs[0].labels}. An ensemble's members must share their channels and labels."
            )

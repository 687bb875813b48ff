"""Weights files: a plain state dictionary that also says what it was trained for."""

import copy
import io
import logging
import os
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import cast
from unittest.mock import patch

import torch
from monai.config import PathLike
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case, as_cases
from monai_uq.io.writer import new_file
from monai_uq.training.members import Members, as_members, without_names
from monai_uq.training.recipes import RECIPES, Kind, Recipe, key_of_early_calibration, kind_of_early_settings
from monai_uq.upstream.torch_internals import metadata_of
from monai_uq.upstream.untyped import Checkpoint, Config, Made

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
_SPEC_KEY = "monai_uq.spec"
_FOLDS_KEY = "monai_uq.folds"
# Where training scripts keep the weights beside an optimiser's state.
_WEIGHTS_KEYS = ("model", "state_dict", "model_state_dict", "network", "net")


@dataclass
class ModelSpec:
    """What inference must know to use a set of weights as they were trained.

    Args:
        bundle: name of the bundle that trained them.
        channels: names of the input channels, in order.
        labels: name of each label value. Class ``k`` of the network is the ``k``-th smallest value.
        settings: the bundle's own choices, such as voxel size, widths and dropout rate. Plain Python values.
        split: the cases of each section, such as "training". Cases are reduced to salted hashes of their
            voxels, and names to salted hashes when they are stored. :func:`select_cases` finds the cases again.
        calibration: what held-out cases said about the weights' spread, by kind. Plain Python values.
        kind: "volume", "picture", "lesion", "lesion_picture", "mesh" or "contour", as our bundles are, or "custom".
            It says how the network and its preprocessing are built, and how the data lie. By default the settings
            tell it.
    """

    bundle: str
    channels: list[str]
    labels: dict[int, str]
    settings: Config
    split: Members = field(default_factory=dict)
    calibration: dict[str, object] = field(default_factory=dict)
    kind: Kind | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.labels, Mapping):
            raise InputError(
                f"labels is {self.labels!r}, but must name each value, as {{0: 'background', 1: 'organ'}}."
            )
        self.labels = dict(sorted((int(value), name) for value, name in self.labels.items()))
        self.kind = self.kind or kind_of_early_settings(self.settings)
        if self.kind not in RECIPES:
            raise InputError(f"kind is {self.kind!r}, but must be one of: {', '.join(RECIPES)}.")
        given: Mapping[str, Sequence[Case | str]] = self.split
        # Not a field, so that it is never stored.
        self.given_cases = {
            section: as_cases(case for case in cases if not isinstance(case, str)) for section, cases in given.items()
        }
        self.split = as_members(given)

    @property
    def recipe(self) -> Recipe:
        """Return the settings in the type of its kind."""
        return RECIPES[self.kind or "custom"].of(self.settings, self.bundle)

    def to_stored(self) -> dict[str, object]:
        return {"format_version": FORMAT_VERSION, **asdict(self), "split": without_names(self.split)}

    @classmethod
    def from_stored(cls, stored: Checkpoint, path: PathLike) -> "ModelSpec":
        fields = copy.deepcopy(dict(stored))
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
            raise InputError(f"{path}: has format {version}, newer than {FORMAT_VERSION}. Upgrade monai_uq.")
        if version == 1 and "segmentation" in fields.get("calibration", {}):
            fields["calibration"]["segmentation"]["spread_grid"] = "input"
        for kind, fit in fields.get("calibration", {}).items():
            if kind in ("segmentation", "surface") and "key" not in fit:
                fit["key"] = key_of_early_calibration(kind, fit, fields, Path(path))
        return cls(**fields)


class Folds(nn.ModuleList):
    """The networks of one cross-validation. They are stored in one file, and share the samples of one network."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return one plain pass, which is that of the first fold, as for a loader that knows nothing of the others."""
        return self[0](inputs)


@contextmanager
def only_weights_loaded() -> Iterator[None]:
    """Within the block, others' calls of ``torch.load`` run no code either, whatever they ask for."""
    with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
        yield


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Read a file of tensors and plain values onto the CPU. Files that would run code are refused."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such weights file. Train the bundle, then pass --checkpoint OUT/model.pt.")
    if _is_torchscript(path):
        raise InputError(
            f"{path}: is a TorchScript program, and only plain weights are loaded. Give the model.pt that it was "
            "exported from or, if you trust it, give torch.jit.load of it to monai_uq.open_model in Python."
        )
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Damaged archives and forbidden pickles raise many types.
        raise InputError(
            f"{path}: is damaged, or holds more than tensors and plain values ({type(error).__name__}). "
            "Use the model.pt that training wrote."
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds a {type(content).__name__}, not weights. Use the model.pt from training.")
    return content


def _is_torchscript(path: PathLike) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


def describe_weights(network: nn.Module, spec: ModelSpec) -> OrderedDict[str, torch.Tensor]:
    """Return the network's state dictionary, with ``spec`` in the metadata that torch stores beside the tensors.

    There it cannot be parted from the weights, and MONAI's loaders and ``ckpt_export`` still see a plain file.
    Of :class:`Folds` they see the first, since the others lie in that metadata too.
    """
    state, *others = map(_state_on_the_cpu, network if isinstance(network, Folds) else [network])
    metadata_of(state)[_SPEC_KEY] = spec.to_stored()
    if others:
        metadata_of(state)[_FOLDS_KEY] = {"others": others}
    return state


def _state_on_the_cpu(network: nn.Module) -> OrderedDict[str, torch.Tensor]:
    state: Made = network.state_dict()
    state.update({name: tensor.cpu().contiguous() for name, tensor in state.items()})
    return state


def other_folds(weights: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """Return the state dictionaries of the further folds that these weights carry, if any."""
    return cast(list[dict[str, torch.Tensor]], metadata_of(weights).get(_FOLDS_KEY, {}).get("others", []))


def save_weights(network: nn.Module, spec: ModelSpec, path: PathLike) -> None:
    """Write a network's weights with their :class:`ModelSpec`.

    It replaces only weights of ours.
    """
    write_checkpoint(describe_weights(network, spec), Path(path))


def write_checkpoint(content: Mapping[str, object], path: Path) -> None:
    # Given a path, torch would store the file's name in it, and report a full disk as a RuntimeError.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with new_file(path) as partial:
        partial.write_bytes(buffer.getbuffer())


def read_spec(path: PathLike, bundle: str | None = None) -> ModelSpec:
    """Return the channels, labels, split and calibration that our weights store.

    It reads the :class:`ModelSpec` of a weights file or training state, and checks that it comes from any given
    ``bundle``.
    """
    return spec_of(read_weights(path), path, bundle)


def spec_of(weights: Mapping[str, torch.Tensor], path: PathLike, bundle: str | None = None) -> ModelSpec:
    stored = metadata_of(weights).get(_SPEC_KEY)
    if stored is None:
        raise InputError(
            f"{path}: these weights do not fit the bundle: they do not say which channels, classes and voxel size "
            "they were trained for. Use the model.pt from the bundle's training, or write one with "
            "monai_uq.save_weights."
        )
    spec = ModelSpec.from_stored(stored, path)
    if bundle not in (None, spec.bundle):
        raise InputError(f"{path}: these weights do not fit {bundle}. Use them with the bundle {spec.bundle}.")
    return spec


def load_weights(network: nn.Module, path: PathLike) -> nn.Module:
    """Load weights, or the first of their folds, into a network.

    Every tensor must fit. The network is returned.
    """
    return apply_weights(network, read_weights(path), path)


def apply_weights(network: nn.Module, weights: dict[str, torch.Tensor], path: PathLike) -> nn.Module:
    expected = network.state_dict()
    if not any(name.startswith("module.") for name in expected):
        nn.modules.utils.consume_prefix_in_state_dict_if_present(weights, "module.")
    faults = [f"{name} is missing" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name not in expected or not isinstance(tensor, torch.Tensor):
            faults.append(f"{name} is not in the network")
        elif tensor.shape != expected[name].shape:
            faults.append(f"{name} has shape {tuple(tensor.shape)}, not {tuple(expected[name].shape)}")
    if faults:
        raise InputError(
            f"{path}: these weights do not fit the {type(network).__name__}: {faults[0]}, with {len(faults) - 1} more "
            "differences. Use the network settings that they were trained with."
        )
    network.load_state_dict(weights)
    logger.info("Loaded weights from %s.", path)
    return network


def has_spec(weights: Mapping[str, torch.Tensor]) -> bool:
    return _SPEC_KEY in metadata_of(weights)


def read_weights(path: PathLike) -> dict[str, torch.Tensor]:
    content = read_checkpoint(path)
    return next((content[key] for key in _WEIGHTS_KEYS if isinstance(content.get(key), dict)), content)

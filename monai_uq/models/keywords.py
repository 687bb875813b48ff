"""The keywords of ``open_model``, which go down to each kind of model as one dictionary."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.prediction.options import GivenOptions
from monai_uq.training.ensembles import Checkpoints
from monai_uq.uncertainty.activation import Activation


class OpeningOptions(GivenOptions, total=False):
    """The keywords of :func:`open_model`."""

    checkpoint: Checkpoints | None
    identity: str | None
    labels: Mapping[int, str] | Sequence[str] | None
    second_opinion: PathLike | None
    source: str | Sequence[str] | None
    num_samples: int | None
    seed: int | None
    tolerance: float | None
    entropy: bool | None
    smooth_epistemic: bool | None
    activation: Activation | None
    output_key: int | str | None
    flip_axes: Sequence[int] | None
    add_dropout: float | None
    folds: Sequence[int | str] | None
    mirror: bool | None
    orientation: str | None
    device: torch.device | str | None
    amp: bool | None


class ModelOptions(OpeningOptions, total=False):
    """All arguments of :func:`open_model`, which other functions pass on to it."""

    preprocessing: Callable | None
    inferer: Callable | None
    postprocessing: Callable | PathLike | None


def labels_in(options: ModelOptions) -> dict[int, str]:
    """Return the names by value that the options give, with the background, or nothing."""
    labels = options.get("labels")
    return {} if labels is None else parse_labels(labels)


def postprocessing_in(options: ModelOptions) -> Callable | None:
    """Return the postprocessing that the options give to a network. Only an nnU-Net's is a file."""
    given = options.get("postprocessing")
    if given is None or callable(given):
        return given
    raise InputError(f"postprocessing is {given!r}, but a network's must be a transform or a function.")


def parse_labels(labels: Mapping[int, str] | Sequence[str], reserved: Collection[str] = ()) -> dict[int, str]:
    """Return the names by value, with the background. An entry is VALUE=NAME, or a NAME for the next value."""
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

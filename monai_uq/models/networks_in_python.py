"""Making a model of networks that do not sample by themselves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.inferers.network_state import as_members
from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.models.identity import Networks
from monai_uq.models.inspection import Inspection, inspect_pipeline
from monai_uq.models.pipeline import PipelineModel
from monai_uq.models.samplers import choose_flips, choose_sampler
from monai_uq.training.ensembles import Checkpoints, checkpoint_files, load_ensemble
from monai_uq.training.weights import load_weights
from monai_uq.uncertainty.activation import Activation


def open_pipeline(
    network: Networks,
    preprocessing: Callable | None = None,
    inferer: Callable | None = None,
    postprocessing: Callable | None = None,
    checkpoint: Checkpoints | None = None,
    activation: Activation | None = None,
    output_key: int | str | None = None,
    flip_axes: Sequence[int] | None = None,
    labels: Mapping[int, str] | None = None,
    **options: Any,
) -> PipelineModel:
    """Open a network with the arguments of :func:`open_model`. An ``inferer`` of ours is used as it is."""
    if checkpoint is not None:
        if not isinstance(network, nn.Module):
            raise InputError(f"The model is a {type(network).__name__}, but a checkpoint needs one torch module.")
        files = checkpoint_files(checkpoint)
        network = load_ensemble(network, files) if len(files) > 1 else load_weights(network, files[0])
    if not as_members(network) or not all(map(callable, as_members(network))):
        raise InputError(
            f"The model is a {type(network).__name__}. Give a name, a folder, a network or a list of networks."
        )
    if isinstance(inferer, SamplingInferer):
        chosen = {"activation": activation, "output_key": output_key, "flip_axes": flip_axes} | options
        refused = [name for name, value in chosen.items() if value is not None and name not in ("device", "amp")]
        if refused:
            raise InputError(
                f"{refused[0]} has no effect, since the {type(inferer).__name__} samples already. Set it there."
            )
        return PipelineModel(network, preprocessing, inferer, postprocessing, labels, **options)
    names = [name for _, name in sorted(({0: "background"} | dict(labels or {})).items())]
    name, num_classes = f"The {type(as_members(network)[0]).__name__}", len(names) if labels else 0
    steps = preprocessing, inferer, postprocessing
    found = inspect_pipeline(name, network, *steps, activation, output_key, None, num_classes, assumes_softmax=True)
    channel_names = dict(enumerate(names if found.activation == "softmax" else names[1:]))
    if labels and postprocessing is None and found.num_classes not in (0, len(channel_names)):
        raise InputError(
            f"labels names {len(names) - 1} structure(s), but the network has {found.num_classes} channel(s) under a "
            f"{found.activation}. Name each, or pass the other activation."
        )
    flips = choose_flips(found, channel_names, None, flip_axes)
    return open_networks(found, network, preprocessing, postprocessing, flips, flip_axes is not None, labels, **options)


def open_networks(
    found: Inspection,
    network: Networks,
    preprocessing: Callable | None,
    postprocessing: Callable | None,
    flips: tuple[dict[str, Any], str],
    has_asked_flips: bool,
    labels: Mapping[int, str] | None = None,
    source: Sequence[str] | str | None = None,
    num_samples: int | None = None,
    add_dropout: float | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    entropy: bool = False,
    **options: Any,
) -> PipelineModel:
    """Return the model with the sampler that was asked for, or else the best that ``found`` allows."""
    sampler = choose_sampler(
        found, flips[0], len(as_members(network)), source, num_samples, add_dropout, has_asked_flips
    )
    if tolerance and "dropout" not in sampler.sources:
        raise InputError(f"tolerance is for dropout, but the samples come from {sampler.sources[0]}. Leave it out.")
    inferer = sampler.build(
        found.inferer, seed=seed, entropy=entropy, **({"tolerance": tolerance} if tolerance else {})
    )
    sizes: dict[str, Any] = {
        "num_channels": found.num_channels,
        "num_classes": found.num_classes,
        "spatial_dims": found.spatial_dims,
    }
    model = PipelineModel(
        network, preprocessing, inferer, postprocessing, labels, image_key=found.image_key, **sizes | options
    )
    model.description += f"; {found.activation}: {found.activation_reason}"
    if "augmentation" in sampler.sources:
        model.description += f"; {flips[1]}"
    return model

"""Making a model of networks that do not sample by themselves."""

from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.inferers.network_state import Networks, as_members
from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.models.inspection import Inspection, inspect_pipeline
from monai_uq.models.keywords import ModelOptions, labels_in, postprocessing_in
from monai_uq.models.pipeline import PipelineModel
from monai_uq.models.samplers import Flips, choose_flips, choose_sampler
from monai_uq.training.ensembles import load_checkpoints

# The options that the pipeline takes, whichever inferer samples it.
_OF_THE_PIPELINE = ("preprocessing", "inferer", "postprocessing", "checkpoint", "labels", "identity", "device", "amp")


def open_pipeline(network: Networks, options: ModelOptions) -> PipelineModel:
    """Open a network with the arguments of :func:`open_model`. An ``inferer`` of ours is used as it is."""
    if (checkpoint := options.get("checkpoint")) is not None:
        if not isinstance(network, nn.Module):
            raise InputError(f"The model is a {type(network).__name__}, but a checkpoint needs one torch module.")
        network = load_checkpoints(network, checkpoint)
    if not as_members(network) or not all(map(callable, as_members(network))):
        raise InputError(
            f"The model is a {type(network).__name__}. Give a name, a folder, a network or a list of networks."
        )
    before, inferer, after = options.get("preprocessing"), options.get("inferer"), postprocessing_in(options)
    labels = labels_in(options)
    if isinstance(inferer, SamplingInferer):
        refused = [name for name in options if name not in _OF_THE_PIPELINE]
        if refused:
            raise InputError(
                f"{refused[0]} has no effect, since the {type(inferer).__name__} samples already. Set it there."
            )
        return PipelineModel(network, inferer, options)
    names = [name for _, name in sorted(({0: "background"} | labels).items())]
    name, num_classes = f"The {type(as_members(network)[0]).__name__}", len(names) if labels else 0
    stated = before, inferer, after, options.get("activation"), options.get("output_key")
    found = inspect_pipeline(name, network, *stated, None, num_classes, assumes_softmax=True)
    channel_names = dict(enumerate(names if found.activation == "softmax" else names[1:]))
    if labels and after is None and found.num_classes not in (0, len(channel_names)):
        raise InputError(
            f"labels names {len(names) - 1} structure(s), but the network has {found.num_classes} channel(s) under a "
            f"{found.activation}. Name each, or pass the other activation."
        )
    return open_networks(found, network, choose_flips(found, channel_names, None, options.get("flip_axes")), options)


def open_networks(found: Inspection, network: Networks, flips: Flips, options: ModelOptions) -> PipelineModel:
    """Return the model with the sampler that was asked for, or else the best that ``found`` allows."""
    sampler = choose_sampler(found, flips, len(as_members(network)), options)
    if options.get("tolerance") and "dropout" not in sampler.sources:
        raise InputError(f"tolerance is for dropout, but the samples come from {sampler.sources[0]}. Leave it out.")
    inferer = sampler.build(found.inferer, options)
    model = PipelineModel(
        network, inferer, options, found.image_key, found.num_channels, found.num_classes, found.spatial_dims
    )
    model.description += f"; {found.activation}: {found.activation_reason}"
    if "augmentation" in sampler.sources:
        model.description += f"; {flips.reason}"
    return model

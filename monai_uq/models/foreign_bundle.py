"""Anyone's bundle as a model. Its files stay as they are."""

import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from shutil import rmtree

import torch

from monai_uq.base.errors import InputError
from monai_uq.base.settings import digest
from monai_uq.inferers.network_state import Networks, as_members
from monai_uq.models.bundle_configs import BundleConfigs, find_components, read_configs
from monai_uq.models.inspection import Inspection, inspect_pipeline
from monai_uq.models.keywords import ModelOptions
from monai_uq.models.networks_in_python import open_networks
from monai_uq.models.pipeline import PipelineModel
from monai_uq.models.samplers import Flips, choose_flips
from monai_uq.prediction.options import Options
from monai_uq.training.ensembles import Checkpoints, load_checkpoints, load_ensemble
from monai_uq.training.weights import apply_weights, read_checkpoint
from monai_uq.uncertainty.activation import Activation
from monai_uq.upstream.untyped import Config, Made


def inspect_bundle(configs: BundleConfigs, activation: Activation | None, output_key: int | str | None) -> Inspection:
    inferer = None if configs.is_ours else configs.build("inferer")
    _require_usual_pipeline(configs, inferer)
    return inspect_pipeline(
        str(configs.path),
        configs.build("network"),
        configs.build_preprocessing(),
        inferer,
        configs.build("postprocessing"),
        activation,
        output_key,
        configs.tensor_format("inputs"),
        configs.tensor_format("outputs").get("num_channels", 0),
    )


def bundle_flips(configs: BundleConfigs, found: Inspection, asked: Sequence[int] | None) -> Flips:
    return choose_flips(found, configs.channel_names("outputs"), configs.training_flips(len(found.visible_axes)), asked)


def structure_names(configs: BundleConfigs, activation: Activation) -> list[str]:
    """Return the names that a bundle's metadata gives to the network's channels, without the background."""
    names = configs.channel_names("outputs")
    first = int(activation == "softmax" or names.get(0, "").casefold() == "background")
    return [names.get(channel, f"label {channel + 1 - first}") for channel in range(first, max(names, default=-1) + 1)]


def open_foreign_bundle(configs: BundleConfigs, options: ModelOptions) -> PipelineModel:
    """Open a bundle with the sampler of its overlay, if ``configs`` hold one, or else the best that it allows."""
    scratch = tempfile.mkdtemp(prefix="monai_uq_")
    if "output_dir" in configs.parser:
        # A saver of its own kind, which we cannot hold back, writes there.
        configs.parser["output_dir"] = scratch
    device = configs.choose_device(options.get("device"))
    # A bundle's own switch speaks of a GPU alone.
    amp = None if device.type == "cpu" else bool(configs.build("amp"))
    options = ModelOptions(amp=amp) | options | ModelOptions(device=device)
    if "uq_inferer" in configs.parser:
        model = _with_overlay(configs, options)
    else:
        found = inspect_bundle(configs, options.get("activation"), options.get("output_key"))
        network = _with_weights(configs, configs.build("network"), options.get("checkpoint"))
        options |= {"preprocessing": configs.build_preprocessing(), "postprocessing": configs.build("postprocessing")}
        model = open_networks(found, network, bundle_flips(configs, found, options.get("flip_axes")), options)
    model.channel_names = structure_names(configs, model.inferer.activation)
    if len(model.channels) < 2:
        model.channels = list(configs.channel_names("inputs").values())
    model.config_checksum = digest(read_configs(configs.path, *configs.overlays))
    model.description = f"{configs.root.name}: {model.description}"
    weakref.finalize(model, rmtree, scratch, ignore_errors=True)
    return model


def _with_overlay(configs: BundleConfigs, options: ModelOptions) -> PipelineModel:
    network = configs.build("network")
    if "uq_network" not in configs.parser:
        network = _with_weights(configs, network, options.get("checkpoint"))
    before, after = (configs.build_id(f"uq_postprocessing::{name}") for name in ("preprocessing", "postprocessing"))
    options = options | ModelOptions(preprocessing=before, postprocessing=after)
    image_key = configs.parser.get("uq_postprocessing::orig_key", "image")
    model = PipelineModel(network, configs.build_id("uq_inferer"), options, image_key)
    model.maps = [name for name in configs.build_id("uq_maps") if name != "seg"]
    model.must_write_probabilities = "prob" in model.maps
    if "uq_always_present" in configs.parser:
        model.options = Options(always_present=configs.build_id("uq_always_present"))
    return model


def _with_weights(configs: BundleConfigs, network: Made, checkpoint: Checkpoints | None) -> Networks:
    """Return the network with the given weights, or else with those that the bundle itself would load."""
    if checkpoint is not None:
        return load_checkpoints(network, checkpoint)
    loaders = [name for name, config in find_components(configs.parser.get()) if _loads_network(configs, name, config)]
    if loaders:
        return _as_its_loader_does(configs, loaders[0], network)
    steps = [
        f"{name}::{index}"
        for name in ("initialize", configs.run_id())
        for index, step in enumerate(configs.steps(name))
        if "load" in str(step)
    ]
    for step in steps:
        if f"{configs.evaluator_id}.run(" not in str(configs.parser[step]):
            configs.build_id(step)
    if steps or "load" in configs.text_of("network"):
        return network
    stored = sorted(configs.root.glob("models/*.pt"))
    if not stored and not any(
        hasattr(member, "parameters") and list(member.parameters()) for member in as_members(network)
    ):
        return network
    if not stored:
        raise InputError(
            f"{configs.root}: holds no models/model.pt, and its config loads no weights. Pass --checkpoint."
        )
    own = configs.root / "models" / "model.pt"
    return _with_weights(configs, network, own if own in stored else stored)


def _loads_network(configs: BundleConfigs, name: str, config: Config) -> bool:
    is_loader = str(config["_target_"]).endswith("CheckpointLoader")
    return is_loader and not ("_disabled_" in config and configs.build_id(f"{name}::_disabled_"))


def _as_its_loader_does(configs: BundleConfigs, loader: str, network: Made) -> Networks:
    path, targets = (configs.build_id(f"{loader}::{name}") for name in ("load_path", "load_dict"))
    if not Path(path).is_file():
        folds = sorted(Path(path).parent.glob("*.pt"))
        if len(folds) > 1:
            return load_ensemble(network, folds)
        raise InputError(f"{path}: no such weights file. Download the bundle's weights, or pass --checkpoint.")
    content = read_checkpoint(path)
    for key, target in targets.items():
        if isinstance(target, torch.nn.Module):
            apply_weights(target, content[key] if isinstance(content.get(key), dict) else content, path)
    return network


def _require_usual_pipeline(configs: BundleConfigs, inferer: object) -> None:
    if configs.is_ours or type(inferer).__module__.startswith("monai_uq"):
        raise InputError(f"{configs.path}: gives uncertainty already. Run it as it is.")
    handlers = str(configs.parser.get(configs.follow(f"{configs.evaluator_id}::val_handlers")))
    if configs.build("decollate") is False or "PostProcessing" in handlers:
        raise InputError(
            f"{configs.path}: postprocesses whole batches or in a handler, where we cannot reach. "
            "Give the evaluator its postprocessing, with decollate on, or see docs/drop-in.md."
        )

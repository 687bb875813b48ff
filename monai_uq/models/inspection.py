"""What a bundle's network and pipeline allow."""

from dataclasses import dataclass
from typing import Any

from monai.inferers import SimpleInferer
from monai.transforms import Activationsd, AsDiscreted, Invertd, Lambdad, NormalizeIntensityd, Orientationd, SaveImaged
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError, SamplingError
from monai_uq.inferers.network_state import as_members
from monai_uq.inferers.windows import Windows
from monai_uq.models.bundle_configs import BundleConfigs
from monai_uq.models.probe import Probe, probe_network
from monai_uq.prediction.way_back import steps_of
from monai_uq.uncertainty.activation import Activation


@dataclass(frozen=True)
class Inspection:
    """The findings. Axes are the spatial axes of the preprocessed image.

    Attributes:
        visible_axes: those that the network sees.
        saved_endings: of the files that the bundle writes.
    """

    network: Any
    inferer: Any
    probe: Probe
    activation: Activation
    activation_reason: str
    num_classes: int
    samples_inside: bool
    visible_axes: list[int]
    left_right_axis: int | None
    image_key: str
    saved_endings: list[str]
    mends_inversion: bool


def inspect_bundle(configs: BundleConfigs, activation: Activation | None, output_key: int | str | None) -> Inspection:
    inferer = configs.build("inferer") or SimpleInferer()
    _require_usual_pipeline(configs, inferer)
    network, post = as_members(configs.build("network"))[0], steps_of(configs.build("postprocessing"))
    pre = steps_of(configs.build_id(name)) if (name := configs.preprocessing_id()) else []
    channels, shape = _input_size(configs, network, inferer)
    try:
        probe = probe_network(network, channels, shape, output_key)
    except SamplingError as error:
        raise InputError(f"{configs.path}: {str(error).replace('output_key', '--output_key')}") from error
    num_classes = probe.num_classes or configs.tensor_format("outputs").get("num_channels", 0)
    if activation:
        reason = "you said so"
    elif probe.final_activation:
        activation, reason = probe.final_activation, "the network ends in it"
    else:
        activation, reason = _find_activation(configs, post, num_classes)
    windows, inverters = Windows(inferer), [step for step in post if isinstance(step, Invertd)]
    sees_slices = len(windows.visible_axes(3)) < 3
    codes = [step.ornt_transform.axcodes or "RAS" for step in pre if isinstance(step, Orientationd)]
    inverted = [step for inverter in inverters for step in steps_of(inverter.transform)]
    return Inspection(
        network,
        inferer,
        probe,
        activation,
        reason,
        num_classes,
        samples_inside=windows.inside,
        visible_axes=windows.visible_axes(len(shape) + sees_slices),
        left_right_axis=max(codes[-1].find("R"), codes[-1].find("L")) if codes else None,
        image_key=str(inverters[0].orig_keys[0]) if inverters else "image",
        saved_endings=[getattr(it.saver.folder_layout, "postfix", "") for it in post if isinstance(it, SaveImaged)],
        mends_inversion=any(isinstance(step, NormalizeIntensityd) for step in inverted),
    )


def _input_size(configs: BundleConfigs, network: Any, inferer: Any) -> tuple[int, tuple]:
    """Channels and spatial size, from the metadata and the windows, or else from the first convolution."""
    stated, roi_size = configs.tensor_format("inputs"), ensure_tuple(getattr(inferer, "roi_size", ()))
    kernel = next((it.shape for it in getattr(network, "parameters", list)() if it.dim() > 3), (1,) * 5)
    shape = roi_size if len(roi_size) > 1 else stated.get("spatial_shape") or ["*"] * (len(kernel) - 2)
    return stated.get("num_channels") or kernel[1], tuple(shape)


def _require_usual_pipeline(configs: BundleConfigs, inferer: Any) -> None:
    if type(inferer).__module__.startswith("monai_uq"):
        raise InputError(
            f"{configs.path}: gives uncertainty already, with a {type(inferer).__name__}. Run it as it is."
        )
    handlers = str(configs.parser.get(configs.follow(f"{configs.evaluator_id}::val_handlers")))
    if configs.build("decollate") is False or "PostProcessing" in handlers:
        raise InputError(
            f"{configs.path}: postprocesses whole batches or in a handler, where an overlay cannot reach. "
            "Give the evaluator its postprocessing, with decollate on, or see docs/drop-in.md."
        )


def _find_activation(configs: BundleConfigs, steps: list[Any], num_classes: int) -> tuple[Activation, str]:
    steps = [(step, step.keys.index("pred")) for step in steps if "pred" in getattr(step, "keys", ())]
    for step, index in steps:
        if isinstance(step, Activationsd) and (step.softmax[index] or step.sigmoid[index]):
            return "softmax" if step.softmax[index] else "sigmoid", "the postprocessing applies it"
    for step, index in steps:
        if isinstance(step, Activationsd | Lambdad):
            break
        if isinstance(step, AsDiscreted) and step.argmax[index]:
            return "softmax", "the postprocessing takes an argmax"
        if isinstance(step, AsDiscreted) and step.threshold[index] is not None:
            return "sigmoid", "the postprocessing applies a threshold"
    if num_classes == 1:
        return "sigmoid", "the output has one channel"
    raise InputError(
        f"{configs.path}: its postprocessing does not show whether the classes exclude each other. "
        "Pass --activation softmax if they do, or else --activation sigmoid."
    )

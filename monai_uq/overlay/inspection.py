"""What a bundle's network and pipeline allow, found by building them and running the network on noise."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from monai.inferers import SimpleInferer
from monai.transforms import Activationsd, AsDiscreted, Invertd, NormalizeIntensityd, Orientationd, SaveImaged
from monai.utils import ensure_tuple

from monai_uq.errors import InputError, SamplingError
from monai_uq.inferers.dropout import find_dropout
from monai_uq.inferers.mc_dropout import MCDropoutInferer
from monai_uq.inferers.network_state import as_members, evaluating
from monai_uq.inferers.sampling import SamplingInferer, select_output
from monai_uq.inferers.windows import Windows
from monai_uq.overlay.bundle_configs import BundleConfigs
from monai_uq.transforms.drop_in import steps_of
from monai_uq.uncertainty.activation import Activation, looks_like_probabilities

_PROBE_SIDE = 64


@dataclass(frozen=True)
class Inspection:
    """The findings. Axes are the spatial axes of the preprocessed image.

    Attributes:
        dropout: the layers and rates, or why there are none.
        from_logits: False if the network ends in its activation, and None if it could not be run.
        visible_axes: those that the network sees.
        saved_endings: of the files that the bundle writes.
    """

    network: Any
    inferer: Any
    has_dropout: bool
    dropout: str
    activation: Activation
    activation_reason: str
    from_logits: bool | None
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
    convolutions = [it for it in getattr(network, "parameters", list)() if it.dim() > 3]
    shape = configs.tensor_format("inputs").get("spatial_shape") or (
        convolutions[0].shape[2:] if convolutions else [0] * 3
    )
    channels = configs.tensor_format("inputs").get("num_channels") or (convolutions[0].shape[1] if convolutions else 1)
    roi_size = ensure_tuple(getattr(inferer, "roi_size", ()))
    image, output = _probe(network, channels, roi_size if len(roi_size) > 1 else shape)
    try:
        output = None if output is None else select_output(output, output_key)
    except SamplingError as error:
        raise InputError(f"{configs.path}: {error}".replace("output_key", "--output_key")) from error
    num_classes = configs.tensor_format("outputs").get("num_channels", 0) if output is None else output.shape[1]
    activation, reason = (activation, "you said so") if activation else _find_activation(configs, post, num_classes)
    has_dropout, dropout = _try_dropout(network, image, output_key)
    windows, inverters = Windows(inferer), [step for step in post if isinstance(step, Invertd)]
    network_dims = len(roi_size) if len(roi_size) > 1 else len(shape)
    codes = [step.ornt_transform.axcodes or "RAS" for step in pre if isinstance(step, Orientationd)]
    return Inspection(
        network,
        inferer,
        has_dropout,
        dropout,
        activation,
        reason,
        from_logits=None if output is None else not looks_like_probabilities(output, activation),
        num_classes=num_classes,
        samples_inside=windows.inside,
        visible_axes=windows.visible_axes(network_dims + (len(windows.visible_axes(3)) < 3)),
        left_right_axis=max(codes[-1].find("R"), codes[-1].find("L")) if codes else None,
        image_key=str(inverters[0].orig_keys[0]) if inverters else "image",
        saved_endings=[getattr(it.saver.folder_layout, "postfix", "") for it in post if isinstance(it, SaveImaged)],
        mends_inversion=any(
            isinstance(it, NormalizeIntensityd) for step in inverters for it in steps_of(step.transform)
        ),
    )


def _require_usual_pipeline(configs: BundleConfigs, inferer: Any) -> None:
    if isinstance(inferer, SamplingInferer) or type(inferer).__module__.startswith("monai_uq"):
        raise InputError(
            f"{configs.path}: gives uncertainty already, with a {type(inferer).__name__}. Run it as it is."
        )
    handlers = str(configs.parser.get(configs.follow(f"{configs.evaluator_id}::val_handlers")))
    if configs.build("decollate") is False or "PostProcessing" in handlers:
        raise InputError(
            f"{configs.path}: postprocesses whole batches or in a handler, where an overlay cannot reach. "
            "Give the evaluator its postprocessing, with decollate on, or see docs/drop-in.md."
        )


@torch.no_grad()
def _probe(network: Any, channels: int, shape: Any) -> tuple[torch.Tensor | None, Any]:
    """A noise image that the network takes, and its output. Some networks take only their own size."""
    sides = [side if isinstance(side, int) and side > 0 else _PROBE_SIDE for side in shape]
    for size in dict.fromkeys([tuple(min(side, _PROBE_SIDE) for side in sides), tuple(sides)]):
        image = torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0))
        try:
            with evaluating([network]):
                return image, network(image)
        except (RuntimeError, TypeError, ValueError):
            continue
    return None, None


def _try_dropout(network: Any, image: torch.Tensor | None, output_key: int | str | None) -> tuple[bool, str]:
    rates = Counter(find_dropout(network).values() if isinstance(network, torch.nn.Module) else ())
    layers = " and ".join(f"{count} layer{'s' * (count > 1)} at rate {rate:g}" for rate, count in rates.items())
    if image is None:
        return bool(rates), f"{layers or 'no active layers'}; untried, as the network does not run on one noise image"
    try:
        MCDropoutInferer(2, activation="sigmoid", from_logits=True, output_key=output_key, seed=0)(image, network)
    except SamplingError as error:
        return False, str(error).partition(". ")[0]
    return True, f"{layers or 'functional dropout'}, and two samples differ"


def _find_activation(configs: BundleConfigs, steps: list[Any], num_classes: int) -> tuple[Activation, str]:
    steps = [(step, step.keys.index("pred")) for step in steps if "pred" in getattr(step, "keys", ())]
    for step, index in steps:
        if isinstance(step, Activationsd) and (step.softmax[index] or step.sigmoid[index]):
            return "softmax" if step.softmax[index] else "sigmoid", "the postprocessing applies it"
    for step, index in steps:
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

"""What a network and its pipeline allow. The network is run on noise, so its weights do not matter."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from monai.inferers import SimpleInferer
from monai.transforms import (
    Invertd,
    NormalizeIntensityd,
    Orientation,
    SaveImaged,
)
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError, SamplingError
from monai_uq.inferers.dropout import find_dropout
from monai_uq.inferers.last_activation import LastActivation
from monai_uq.inferers.mc_dropout import MCDropoutInferer
from monai_uq.inferers.network_state import Networks, as_members, evaluating
from monai_uq.inferers.passes import select_output
from monai_uq.inferers.windows import Windows
from monai_uq.prediction.own_postprocessing import shown_activation
from monai_uq.prediction.way_back import steps_of
from monai_uq.uncertainty.activation import Activation, looks_like_probabilities
from monai_uq.upstream.untyped import Config, Made

_SMALLEST_SIDE, _SIDE = 32, 64


@dataclass(frozen=True)
class Probe:
    """What a network did when it was run on noise.

    Attributes:
        dropout: its layers and rates, or why it cannot be sampled.
        num_channels: of the input that it took, or 0 if it took none.
        num_classes: None if the network could not be run.
        output_key: which of several outputs is the prediction.
        final_activation: the one that it ends in.
    """

    has_dropout: bool
    dropout: str
    spatial_dims: int
    num_channels: int = 0
    num_classes: int | None = None
    output_key: int | str | None = None
    final_activation: Activation | None = None


@torch.no_grad()
def probe_network(
    network: Callable,
    inputs: Sequence[tuple[int, Sequence[object]]],
    output_key: int | str | None,
    stated_classes: int = 0,
) -> Probe:
    """Run the network on noise of each of the channels and sizes in ``inputs``. Only numbers fix a side."""
    module = network if isinstance(network, torch.nn.Module) else torch.nn.Identity()
    rates = Counter(find_dropout(module).values())
    layers = _describe_rates(rates)
    device = next(module.parameters(), torch.zeros(0)).device
    for channels, shape in inputs:
        sides = [side if isinstance(side, int) and side > 0 else _SIDE for side in shape]
        # Small first; some networks take only their own size.
        for size in dict.fromkeys(
            tuple(min(side, most) for side in sides) for most in (_SMALLEST_SIDE, _SIDE, max(sides))
        ):
            image = torch.randn(1, channels, *size, generator=torch.Generator().manual_seed(0)).to(device)
            try:
                with evaluating([network]), LastActivation() as last:
                    outputs = network(image)
            except (RuntimeError, TypeError, ValueError, IndexError):
                continue
            key = _choose_output(outputs, size, stated_classes) if output_key is None else output_key
            output = select_output(outputs, key)
            _refuse_labels(output)
            found = len(size), channels, output.shape[1], key, _final_activation(network, last, output)
            try:
                MCDropoutInferer(2, activation="sigmoid", from_logits=True, output_key=key, seed=0)(image, network)
            except SamplingError as error:
                return Probe(False, str(error).partition(". ")[0], *found)
            return Probe(True, f"{layers or 'functional dropout'}, and two samples differ", *found)
    untried = f"{layers or 'no active layers'}; untried, as the network does not run on a noise image"
    return Probe(bool(rates), untried, len(inputs[0][1]), output_key=output_key)


def _refuse_labels(output: torch.Tensor) -> None:
    is_whole = output.shape[1] == 1 and bool((output == output.float().round()).all()) and len(output.unique()) > 1
    if is_whole or not output.is_floating_point():
        raise SamplingError(
            "The network returns labels, which hold no doubt. Let it return its logits or probabilities."
        )


def _describe_rates(rates: Counter[float]) -> str:
    if not rates:
        return ""
    span = "-".join(f"{rate:.3g}" for rate in sorted({min(rates), max(rates)}))
    return f"{rates.total()} layer{'s' if rates.total() > 1 else ''} at rate {span}"


def _choose_output(outputs: object, size: tuple[int, ...], stated_classes: int) -> int | str | None:
    """Return the one output that has the image's size, or the first of several alike, as under deep supervision."""
    if not isinstance(outputs, Mapping | Sequence):
        return None
    named = outputs if isinstance(outputs, Mapping) else dict(enumerate(outputs))
    widths = {
        key: output.shape[1] for key, output in named.items() if torch.is_tensor(output) and output.shape[2:] == size
    }
    fitting = [key for key, width in widths.items() if width == stated_classes] or list(widths)
    are_alike = isinstance(outputs, Sequence) and len({widths[key] for key in fitting}) == 1
    return fitting[0] if len(fitting) == 1 or are_alike else None


def _final_activation(network: Callable, last: LastActivation, output: torch.Tensor) -> Activation | None:
    seen = last.that_made(output)
    if seen:
        return seen
    # An activation inside TorchScript is not seen, nor one whose result was cut or averaged afterwards.
    code = str(network.inlined_graph) if isinstance(network, torch.jit.ScriptModule) else ""
    for activation in ("softmax", "sigmoid"):
        was_applied = f"aten::{activation}" in code or last.could_have_made(output)
        if was_applied and looks_like_probabilities(output, activation):  # type: ignore[arg-type]
            return activation if output.shape[1] > 1 else "sigmoid"  # type: ignore[return-value]
    return None


@dataclass(frozen=True)
class Inspection:
    """What a network and its pipeline allow. Axes are the spatial axes of the preprocessed image.

    Attributes:
        name: of the model, for messages.
        network: the first, of several.
        num_channels: that the network takes, or 0 if that is not known.
        num_classes: likewise, of its output.
        visible_axes: those that the network sees.
        saved_endings: of the files that the postprocessing writes.
    """

    name: str
    network: Made
    inferer: Callable
    probe: Probe
    activation: Activation
    activation_reason: str
    num_channels: int
    num_classes: int
    spatial_dims: int
    samples_inside: bool
    visible_axes: list[int]
    left_right_axis: int | None
    image_key: str
    saved_endings: list[str]
    mends_inversion: bool


def inspect_pipeline(
    name: str,
    network: Networks,
    preprocessing: Callable | None,
    inferer: Callable | None,
    postprocessing: Callable | None,
    activation: Activation | None = None,
    output_key: int | str | None = None,
    stated_input: Config | None = None,
    stated_classes: int = 0,
    assumes_softmax: bool = False,
) -> Inspection:
    """Run the network on noise, and read the steps around it.

    Args:
        stated_input: a bundle's metadata of the network's input.
        assumes_softmax: take several channels for classes that exclude each other, if nothing says otherwise.
    """
    inferer = SimpleInferer() if inferer is None else inferer
    first, before, after = as_members(network)[0], steps_of(preprocessing), steps_of(postprocessing)
    inputs, known_channels = _input_sizes(stated_input or {}, first, inferer)
    try:
        probe = probe_network(first, inputs, output_key, stated_classes)
    except SamplingError as error:
        raise InputError(f"{name}: {str(error).replace('output_key', '--output_key')}") from error
    num_classes = probe.num_classes or stated_classes
    if activation:
        reason = "you said so"
    elif probe.final_activation:
        activation, reason = probe.final_activation, "the network ends in it"
    else:
        activation, reason = _find_activation(name, after, num_classes, assumes_softmax)
    windows, inverters = Windows(inferer), [step for step in after if isinstance(step, Invertd)]
    spatial_dims = probe.spatial_dims + (len(windows.visible_axes(3)) < 3)
    turns = [getattr(step, "ornt_transform", step) for step in before]
    codes = [turn.axcodes or "RAS" for turn in turns if isinstance(turn, Orientation)]
    inverted = [step for inverter in inverters for step in steps_of(inverter.transform)]
    return Inspection(
        name,
        first,
        inferer,
        probe,
        activation,
        reason,
        known_channels if known_channels == probe.num_channels else 0,
        num_classes,
        spatial_dims,
        samples_inside=windows.inside,
        visible_axes=windows.visible_axes(spatial_dims),
        left_right_axis=max(codes[-1].find("R"), codes[-1].find("L")) if codes else None,
        image_key=str(inverters[0].orig_keys[0]) if inverters else _image_key(before),
        saved_endings=[
            getattr(step.saver.folder_layout, "postfix", "") for step in after if isinstance(step, SaveImaged)
        ],
        mends_inversion=any(isinstance(step, NormalizeIntensityd) for step in inverted),
    )


def _image_key(steps: Sequence[object]) -> str:
    keys = [
        str(key) for step in steps for key in [*getattr(step, "keys", ()), *filter(None, [getattr(step, "name", None)])]
    ]
    return "image" if "image" in keys or not keys else keys[0]


def _input_sizes(stated: Config, network: Callable, inferer: Callable) -> tuple[list[tuple[int, tuple]], int]:
    """Return the channels and sizes to try, and the channels that the metadata or first convolution gives, or 0."""
    roi_size = ensure_tuple(getattr(inferer, "orig_roi_size", getattr(inferer, "roi_size", ())))
    weights: Iterable[tuple[str, torch.Tensor]] = getattr(network, "named_parameters", list)()
    kernel = next((weight.shape for name, weight in weights if name.endswith("weight") and weight.dim() > 3), None)
    shape = roi_size if len(roi_size) > 1 else stated.get("spatial_shape")
    shapes = [tuple(shape)] if shape else [("*",) * dims for dims in ([len(kernel) - 2] if kernel else [3, 2])]
    known = stated.get("num_channels") or (kernel[1] if kernel else 0)
    return [(channels, shape) for shape in shapes for channels in dict.fromkeys([known or 1, 1, 3, 4, 2])], known


def _find_activation(
    name: str, steps: list[Callable], num_classes: int, assumes_softmax: bool
) -> tuple[Activation, str]:
    shown = shown_activation(steps)
    if shown:
        return shown
    if num_classes == 1:
        return "sigmoid", "the output has one channel"
    if assumes_softmax and not steps:
        return "softmax", 'the default; for channels that may overlap, pass activation="sigmoid"'
    raise InputError(
        f"{name}: its postprocessing does not show whether the classes exclude each other. "
        "Pass --activation softmax if they do, or else --activation sigmoid."
    )

"""Choosing where a network's samples come from, and which flips it can take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from monai_uq.base.choices import SOURCES
from monai_uq.base.errors import InputError
from monai_uq.cases.names import names_a_side, without_side
from monai_uq.inferers.augmentation import AugmentationInferer
from monai_uq.inferers.ensemble import EnsembleInferer
from monai_uq.inferers.mc_dropout import NUM_SAMPLES, MCDropoutInferer
from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.inferers.views import Augmentation
from monai_uq.models.inspection import Inspection
from monai_uq.models.keywords import ModelOptions
from monai_uq.prediction.prediction import MAX_SAVED_CLASSES
from monai_uq.upstream.untyped import Config

_INFERERS: dict[str, type[SamplingInferer]] = {
    "dropout": MCDropoutInferer,
    "augmentation": AugmentationInferer,
    "ensemble": EnsembleInferer,
}


@dataclass(frozen=True)
class Flips:
    """The axes that augmentation flips and the pairs of channels that it exchanges, with the reason in words."""

    axes: list[int]
    reason: str
    swap_labels: list[list[int]] | None = None


def choose_flips(
    found: Inspection, channel_names: Mapping[int, str], trained: Sequence[int] | None, asked: Sequence[int] | None
) -> Flips:
    """Return the flips that were asked for, or else those that are known to be safe.

    Args:
        channel_names: by output channel.
        trained: the network's own axes that its training flipped, or None if that is not known.
        asked: axes of the preprocessed image.
    """
    sided = {channel: name for channel, name in channel_names.items() if names_a_side(name)}
    left_right = found.left_right_axis
    if asked is None and trained is None:
        # A flip that a network has never seen can change its label, even where the two still look much alike.
        return Flips([], "no flips, since those of its training are unknown; name them with --flip_axes")
    trained = [found.visible_axes[axis] for axis in trained or ()]
    axes = trained if asked is None else list(asked)
    if not set(axes) <= set(found.visible_axes):
        raise InputError(f"--flip_axes is {axes}, but the network sees the axes {found.visible_axes}.")
    if not (sided and axes and left_right in (None, *axes)):
        why = "as in training" if asked is None else "as you said"
        return Flips(axes, f"flips of the axes {axes}, {why}" if axes else f"no flips, {why}")
    if asked is None:
        axes = [axis for axis in axes if left_right not in (None, axis)]
        return Flips(axes, f"flips of the axes {axes}; labels tell left from right, so that flip is left out")
    if left_right is None:
        return Flips(axes, f"flips of the axes {axes}; if one is left-right, add swap_labels to the overlay")
    if left_right in trained:
        return Flips(axes, f"flips of the axes {axes}; training did not exchange left and right, so nor do we")
    pairs = _twins(sided)
    lone = sorted(sided.keys() - {channel for pair in pairs for channel in pair})
    if lone:
        raise InputError(
            f"The label {sided[lone[0]]!r} has no twin on the other side, and would be wrong in flipped samples. "
            f"Leave the axis {left_right} out of --flip_axes."
        )
    reason = f"flips of the axes {axes}, as you said, exchanging {len(pairs)} pair(s) of left and right labels"
    return Flips(axes, reason, pairs)


def _twins(sided: Mapping[int, str]) -> list[list[int]]:
    """Return the channels whose names differ by left and right alone."""
    by_name: dict[str, list[int]] = {}
    for channel, name in sided.items():
        by_name.setdefault(without_side(name), []).append(channel)
    return [channels for channels in by_name.values() if len(channels) == 2]


@dataclass(frozen=True)
class Sampler:
    """A sampling inferer as plain values, which a config can hold too.

    Attributes:
        arguments: all but the ``inferer`` that it wraps, and its ``augmentation``.
        augmentation: the arguments of that, if it has one.
    """

    sources: list[str]
    kind: type[SamplingInferer]
    arguments: Config
    augmentation: Config | None

    def build(self, inferer: Callable | None, options: ModelOptions) -> SamplingInferer:
        """Return the inferer, with any seed, entropy and tolerance among the options."""
        stated = {name: value for name in ("seed", "entropy", "tolerance") if (value := options.get(name))}
        arguments: Config = self.arguments | stated
        if self.augmentation is not None:
            arguments["augmentation"] = Augmentation(**self.augmentation)
        return self.kind(inferer=inferer, **arguments)


def choose_sampler(found: Inspection, flips: Flips, num_members: int, options: ModelOptions) -> Sampler:
    """Return what was asked for, or else the best that the network allows: an ensemble, dropout, or augmentation."""
    source, num_samples, add_dropout = options.get("source"), options.get("num_samples"), options.get("add_dropout")
    has_asked_flips = options.get("flip_axes") is not None
    asked = {source} if isinstance(source, str) else set(source or ())
    if not asked <= set(SOURCES):
        raise InputError(f"source is {source!r}, but must be among: {', '.join(SOURCES)}.")
    implied = {"dropout": add_dropout is not None, "augmentation": has_asked_flips, "ensemble": num_members > 1}
    sources = [name for name in SOURCES if name in asked or implied[name]]
    sources = sources or ["dropout" if found.probe.has_dropout else "augmentation"]
    if "ensemble" in sources and num_members < 2:
        raise InputError("An ensemble needs weights. Pass --checkpoints FOLDER, or two or more files.")
    if "dropout" in sources and not found.probe.has_dropout and add_dropout is None:
        raise InputError(f"{found.name}: has no dropout to sample. Choose another --source, or --add_dropout 0.1.")
    # None keeps the check that refuses probabilities in place of logits.
    from_logits = False if found.probe.final_activation else None
    arguments: Config = {"activation": found.activation, "from_logits": from_logits, "seed": 0}
    if found.num_classes > MAX_SAVED_CLASSES:
        arguments["reduction"] = "summary"
    if sources != ["ensemble"]:
        usual = NUM_SAMPLES if "dropout" in sources and num_members == 1 else 8
        arguments["num_samples"] = usual if num_samples is None else num_samples
    elif num_samples not in (None, num_members):
        raise InputError(
            f"num_samples is {num_samples}, but an ensemble has one sample from each of its {num_members} members. "
            "Leave it out, or add --source dropout or augmentation."
        )
    if add_dropout is not None:
        arguments["added_dropout"] = add_dropout
    if options.get("smooth_epistemic") and "dropout" not in sources:
        raise InputError(f"smooth_epistemic is for dropout, but the samples come from {sources[0]}. Leave it out.")
    if options.get("smooth_epistemic") is not None and "dropout" in sources:
        arguments["smooth_epistemic"] = options["smooth_epistemic"]
    if found.probe.output_key is not None:
        arguments["output_key"] = found.probe.output_key
    views = {"flip_axes": flips.axes} | ({} if flips.swap_labels is None else {"swap_labels": flips.swap_labels})
    return Sampler(sources, _INFERERS[sources[0]], arguments, views if "augmentation" in sources else None)

"""Choosing where a network's samples come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from monai_uq.base.choices import SOURCES
from monai_uq.base.errors import InputError
from monai_uq.inferers.augmentation import AugmentationInferer
from monai_uq.inferers.ensemble import EnsembleInferer
from monai_uq.inferers.mc_dropout import NUM_SAMPLES, MCDropoutInferer
from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.inferers.views import Augmentation
from monai_uq.models.inspection import Inspection
from monai_uq.prediction.voxels import MAX_SAVED_CLASSES


@dataclass(frozen=True)
class Sampler:
    """A sampling inferer as plain values, which a config can hold too.

    Attributes:
        arguments: all but the ``inferer`` that it wraps, and its ``augmentation``.
        augmentation: the arguments of that, if it has one.
    """

    sources: list[str]
    kind: type[SamplingInferer]
    arguments: dict[str, Any]
    augmentation: dict[str, Any] | None

    def build(self, inferer: Callable | None, **changes: Any) -> SamplingInferer:
        views: dict[str, Any] = {} if self.augmentation is None else {"augmentation": Augmentation(**self.augmentation)}
        return self.kind(inferer=inferer, **self.arguments | views | changes)


def choose_sampler(
    found: Inspection,
    flips: dict[str, Any],
    num_members: int,
    source: Sequence[str] | str | None = None,
    num_samples: int | None = None,
    add_dropout: float | None = None,
    has_asked_flips: bool = False,
) -> Sampler:
    """What was asked for, or else the best that the network allows: an ensemble, dropout, or augmentation.

    Args:
        flips: the arguments of the ``Augmentation``, if one is used.
    """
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
    arguments: dict[str, Any] = {"activation": found.activation, "from_logits": from_logits, "seed": 0}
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
    if found.probe.output_key is not None:
        arguments["output_key"] = found.probe.output_key
    kind: Any = {"dropout": MCDropoutInferer, "augmentation": AugmentationInferer, "ensemble": EnsembleInferer}[
        sources[0]
    ]
    return Sampler(sources, kind, arguments, flips if "augmentation" in sources else None)

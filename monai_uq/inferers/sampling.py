"""What every source of samples shares: its arguments, and the way from an image to one result."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SimpleInferer
from monai.utils import look_up_option

from monai_uq.base.errors import InputError
from monai_uq.base.settings import is_on, settings_of
from monai_uq.inferers.carrier import carry, with_meta_of
from monai_uq.inferers.network_state import as_members, evaluating, private_random_state
from monai_uq.inferers.passes import ForwardPasses
from monai_uq.inferers.screen import CertaintyCheck
from monai_uq.inferers.stream import SampleStream
from monai_uq.inferers.tally import SampleStatistics
from monai_uq.inferers.views import Augmentation, View
from monai_uq.inferers.windows import Statistics, Windows
from monai_uq.networks.kendall_gal import refuse_variance_head
from monai_uq.uncertainty.activation import Activation, check_output, to_logits
from monai_uq.uncertainty.moments import decompose
from monai_uq.uncertainty.result import BY_PRODUCTS, Reduction, UncertaintyResult


class SamplingInferer(Inferer):
    """Takes ``num_samples`` samples from a network, or from each of a list. ``MCDropoutInferer`` has the arguments."""

    augmentation: Augmentation | None = None
    tolerance: float | None = None
    # Whether each run of the network draws anew, so that averaging its runs would shrink the variance.
    draws_in_network = False

    def __init__(
        self,
        num_samples: int,
        inferer: Callable | None,
        activation: Activation,
        seed: int | None,
        entropy: bool,
        from_logits: bool | None,
        output_key: int | str | None,
        reduction: Reduction = "diagonal",
        sample_batch_size: int | None = None,
    ) -> None:
        self.num_samples = num_samples
        self.inferer = SimpleInferer() if inferer is None else inferer
        self.activation: Activation = look_up_option(activation, get_args(Activation))
        self.seed = seed
        self.entropy = is_on(entropy)
        self.from_logits = from_logits
        self.output_key = output_key
        self.reduction: Reduction = look_up_option(reduction, get_args(Reduction))
        self.sample_batch_size = sample_batch_size
        if sample_batch_size is not None and (not isinstance(sample_batch_size, int) or sample_batch_size < 1):
            raise InputError(f"sample_batch_size is {sample_batch_size!r}, but must be at least 1, or None.")
        if isinstance(self.inferer, SamplingInferer):
            raise InputError(
                "Samplers cannot be nested. To combine sources, pass a list of networks to any of them, "
                "and augmentation=Augmentation() to MCDropoutInferer."
            )

    def __call__(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> MetaTensor:
        """Logits (B, K, *spatial) of the mean probability, which carry the maps to ``UnpackUncertaintyd``.

        With ``from_logits=False`` it is the mean probability itself, as from the network.
        """
        result = self._sample(inputs, network, Windows(self.inferer, *args, **kwargs))
        prediction = result.mean.clone() if self.from_logits is False else to_logits(result.mean, self.activation)
        return carry(result, with_meta_of(inputs, prediction), self.sampling(len(as_members(network))))

    def predict(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> UncertaintyResult:
        """Mean, aleatoric and epistemic maps, each (B, K, *spatial), and MetaTensors if ``inputs`` is one."""
        result = self._sample(inputs, network, Windows(self.inferer, *args, **kwargs))
        return result.apply(lambda map_: with_meta_of(inputs, map_)) if isinstance(inputs, MetaTensor) else result

    def sampling(self, num_members: int) -> dict[str, Any]:
        """What decides the samples of so many networks, apart from the seed. A calibration holds for these alone."""
        return {
            "source": self._source(num_members),
            "num_samples": self.num_samples * num_members,
            "activation": self.activation,
            "windows": settings_of(self.inferer),
            "tolerance": self.tolerance or 0,
            "augmentation": settings_of(self.augmentation and vars(self.augmentation)),
        }

    @torch.no_grad()
    def _sample(self, inputs: torch.Tensor, network: Any, windows: Windows) -> UncertaintyResult:
        if not isinstance(inputs, torch.Tensor):
            raise InputError(f"The input is a {type(inputs).__name__}. Pass a tensor of shape (B, C, *spatial).")
        members = as_members(network)
        if not members:
            raise InputError("The list of networks is empty. Pass a network, or two or more.")
        windows.refuses_averaging = self.draws_in_network
        with ExitStack() as stack:
            stack.enter_context(evaluating(members))
            stack.enter_context(private_random_state(members, self.seed, [inputs.device, *windows.devices]))
            new_passes = partial(
                ForwardPasses,
                batch_size=self.sample_batch_size,
                output_key=self.output_key,
                check_output=self._check_output,
                any_batch=windows.any_batch,
            )
            passes, screen = self._prepare(members, stack, new_passes)
            stream = SampleStream(windows, passes, partial(self._new_tally, math.prod(inputs.shape[2:])), screen)
            if self.augmentation is None:
                statistics = stream.statistics(inputs, [View()] * self.num_samples)
            else:
                statistics = stream.augmented_statistics(inputs, self.augmentation, self.num_samples)
        self._conclude(members, bool(stream.samples_differ))
        extras: dict = {name: statistics.pop(name, None) for name in BY_PRODUCTS}
        return replace(self._decompose(statistics), source=self._source(len(members)), **extras)

    def _prepare(
        self, members: list[Any], stack: ExitStack, new_passes: Callable
    ) -> tuple[ForwardPasses, CertaintyCheck | None]:
        """What gives the samples, and what finds the windows that need none."""
        return new_passes(members), None

    def _conclude(self, members: list[Any], samples_differ: bool) -> None:
        raise NotImplementedError

    def _source(self, num_members: int) -> str:
        sources = self._sources()
        if self.augmentation:
            sources.append("augmentation")
        if num_members > 1:
            sources.append("ensemble")
        return "+".join(sources)

    def _sources(self) -> list[str]:
        return []

    def _check_output(self, output: torch.Tensor, network: Any, is_activated: bool | None) -> None:
        refuse_variance_head(network, output)
        check_output(output, self.activation, self.from_logits, is_activated)

    def _new_tally(self, num_voxels: int) -> SampleStatistics:
        return SampleStatistics(
            self.activation, self.from_logits is not False, self.entropy, self.reduction, num_voxels
        )

    def _decompose(self, statistics: Statistics) -> UncertaintyResult:
        return decompose(self.activation, **statistics, reduction=self.reduction)


def require_several(num_samples: int) -> int:
    if not isinstance(num_samples, int) or num_samples < 2:
        raise InputError(f"num_samples is {num_samples!r}, but a variance needs a whole number of at least 2.")
    return num_samples

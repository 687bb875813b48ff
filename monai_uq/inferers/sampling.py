"""What every source of samples shares: its arguments, and the way from an image to one result."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar, get_args

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SimpleInferer, SlidingWindowInferer
from monai.utils import look_up_option

from monai_uq.base.errors import InputError
from monai_uq.base.settings import is_on, settings_of
from monai_uq.inferers.carrier import carry, with_meta_of
from monai_uq.inferers.certainty import CertaintyCheck, estimate_unsampled
from monai_uq.inferers.dropout_switch import DropoutSwitch
from monai_uq.inferers.network_state import Network, Networks, as_members, evaluating, private_random_state
from monai_uq.inferers.passes import ForwardPasses
from monai_uq.inferers.rounding import RoundingCheck, can_use_bfloat16
from monai_uq.inferers.slabs import SlabWindows
from monai_uq.inferers.stream import SampleStream
from monai_uq.inferers.tally import NewTally, SampleStatistics, StatisticsWithSigmoid
from monai_uq.inferers.top_tally import TopClassStatistics
from monai_uq.inferers.views import Augmentation, View
from monai_uq.inferers.windows import Statistics, Windows
from monai_uq.networks.kendall_gal import refuse_variance_head
from monai_uq.uncertainty.activation import Activation, check_output, logits_for_either, to_logits
from monai_uq.uncertainty.moments import decompose, require_finite, total_variance
from monai_uq.uncertainty.result import BY_PRODUCTS, Reduction, UncertaintyResult
from monai_uq.uncertainty.smoothing import smooth_epistemic
from monai_uq.uncertainty.top_classes import TopClassResult

logger = logging.getLogger(__name__)

Output = TypeVar("Output")
# Bounds the temporary copies of a large scan's logits.
_VALUES_AT_ONCE = 1 << 22


class SamplingInferer(Inferer):
    """An inferer that samples a network, or each of a list. ``MCDropoutInferer`` explains the arguments."""

    augmentation: Augmentation | None = None
    tolerance: float | None = None
    amp = False

    def __init__(
        self,
        num_samples: int,
        inferer: Callable | None,
        activation: Activation | None,
        seed: int | None,
        entropy: bool,
        from_logits: bool | None,
        output_key: int | str | None,
        reduction: Reduction = "diagonal",
        sample_batch_size: int | None = None,
    ) -> None:
        self.num_samples = num_samples
        self.inferer = SimpleInferer() if inferer is None else inferer
        self.activation: Activation = look_up_option(activation or "softmax", get_args(Activation))
        self._is_activation_stated = activation is not None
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

    def __call__(self, inputs: torch.Tensor, network: Networks, *args: object, **kwargs: object) -> MetaTensor:
        """Return logits (B, K, *spatial) of the mean probability, which carry the maps to ``UnpackUncertaintyd``.

        If no activation was stated, their softmax is the mean softmax, and their sigmoid gives the label of the mean
        sigmoid. With ``from_logits=False`` it is the mean probability itself, as from the network.
        """

        def infer(windows: Windows) -> MetaTensor:
            result, prediction = self._sample_with_output(inputs, network, windows)
            return carry(result, with_meta_of(inputs, prediction), self.sampling(len(as_members(network))))

        return _within_memory(infer, Windows(self.inferer, *args, **kwargs), inputs)

    def predict(self, inputs: torch.Tensor, network: Networks, *args: object, **kwargs: object) -> UncertaintyResult:
        """Return the mean, aleatoric and epistemic maps (B, K, *spatial), as MetaTensors if ``inputs`` is one."""
        result = _within_memory(partial(self._sample, inputs, network), Windows(self.inferer, *args, **kwargs), inputs)
        return result.apply(lambda map_: with_meta_of(inputs, map_)) if isinstance(inputs, MetaTensor) else result

    def obstacle_to_top_classes(self) -> str:
        """Return why :meth:`predict_top_classes` cannot be used, or nothing if it can."""
        if self.activation != "softmax":
            return "the classes are those of a sigmoid"
        if self.entropy:
            return "the entropy is asked for"
        return "" if Windows(self.inferer).slides else "the inferer is no SlidingWindowInferer"

    def predict_top_classes(self, inputs: torch.Tensor, network: Networks, num_classes: int) -> TopClassResult:
        """Sample one image (1, C, *spatial) in memory that does not grow with the classes. The result is on the CPU."""
        assert isinstance(self.inferer, SlidingWindowInferer), self.obstacle_to_top_classes()
        windows = SlabWindows(self.inferer, num_classes)
        new_tally = partial(TopClassStatistics, self.from_logits is not False, spare=[])
        maps = self._statistics(inputs, network, windows, new_tally)
        del new_tally  # It holds a window's memory.
        require_finite(maps["epistemic"])
        slabs, members = windows.slabs, as_members(network)
        if self.tolerance or self._smooths(members):
            epistemic, num_samples = maps["epistemic"], self.num_samples * len(members)
            total = slabs.top.total_variance().view_as(epistemic)
            if self.tolerance:
                estimate_unsampled(maps, total, num_samples, self.tolerance)
            if self._smooths(members):
                smooth_epistemic(total.sub_(epistemic).clamp_(min=0), epistemic, num_samples)
        maps = {name: map_[0] for name, map_ in maps.items()}
        return TopClassResult(slabs.top, slabs.votes, maps, self._source(len(members)))

    def sampling(self, num_members: int) -> dict[str, object]:
        """Return the settings that decide the samples, but for the seed. A calibration holds for these alone."""
        return {
            "source": self._source(num_members),
            "num_samples": self.num_samples * num_members,
            "activation": self.activation,
            "windows": settings_of(self.inferer),
            "tolerance": self.tolerance or 0,
            "augmentation": settings_of(self.augmentation and vars(self.augmentation)),
        }

    def _sample(self, inputs: torch.Tensor, network: Networks, windows: Windows) -> UncertaintyResult:
        new_tally = partial(self._new_tally, _count_voxels(inputs))
        return self._result_of(self._statistics(inputs, network, windows, new_tally), as_members(network))

    def _sample_with_output(
        self, inputs: torch.Tensor, network: Networks, windows: Windows
    ) -> tuple[UncertaintyResult, torch.Tensor]:
        """Return the result, and what stands for the network's output in the user's postprocessing."""
        if self._is_activation_stated or self.from_logits is False:
            result = self._sample(inputs, network, windows)
            return result, result.mean.clone() if self.from_logits is False else to_logits(result.mean, self.activation)
        new_tally = partial(StatisticsWithSigmoid, "softmax", True, self.entropy, self.reduction, _count_voxels(inputs))
        statistics = self._statistics(inputs, network, windows, new_tally)
        output = statistics.pop("sigmoid_mean").contiguous()
        result = self._result_of(statistics, as_members(network))
        chunks = 1 + output.numel() // _VALUES_AT_ONCE, 2 if output.dim() > 2 else 0
        for softmax_mean, sigmoid_mean in zip(result.mean.chunk(*chunks), output.chunk(*chunks), strict=True):
            sigmoid_mean.copy_(logits_for_either(softmax_mean, sigmoid_mean))
        return result, output

    def _result_of(self, statistics: Statistics, members: Sequence[Network]) -> UncertaintyResult:
        num_samples = self.num_samples * len(members)
        if self.tolerance:
            total = total_variance(statistics["mean"], self.activation, self.reduction)
            estimate_unsampled(statistics, total, num_samples, self.tolerance)
        extras: dict = {name: statistics.pop(name, None) for name in BY_PRODUCTS}
        result = self._decompose(statistics)
        if self._smooths(members):
            smooth_epistemic(result.aleatoric, result.epistemic, num_samples)
        return replace(result, source=self._source(len(members)), **extras)

    @torch.no_grad()
    def _statistics(self, inputs: torch.Tensor, network: Networks, windows: Windows, new_tally: NewTally) -> Statistics:
        members = as_members(network)
        self._check_members(members)
        random_state = private_random_state(members, self.seed, [inputs.device, *windows.devices])
        with evaluating(members), random_state, self._dropout_on(members) as switch:
            # With dropout each run of the network draws anew, so averaging its runs would shrink the variance.
            windows.refuses_averaging = switch is not None
            networks = switch.networks if switch else members
            settings = self.sample_batch_size, self.output_key, self._check_output, windows.any_batch
            rounding, certainty_check = self._rounding_check(inputs, members, windows), None
            if switch and self.tolerance:
                plain_passes = ForwardPasses(networks, *settings, rounding=rounding)
                certainty_check = CertaintyCheck(plain_passes, switch.paused, self.tolerance)
            passes = ForwardPasses(networks, *settings, switch, rounding)
            stream = SampleStream(windows, passes, new_tally, certainty_check)
            if self.augmentation is None:
                statistics = stream.statistics(inputs, [View()] * self.num_samples)
            else:
                statistics = stream.augmented_statistics(inputs, self.augmentation, self.num_samples)
        if not stream.samples_differ:
            self._refuse_identical_samples(members)
        return statistics

    def _rounding_check(
        self, inputs: torch.Tensor, members: Sequence[Network], windows: Windows
    ) -> RoundingCheck | None:
        """Return the check that may allow bfloat16, or None if this call keeps to float32."""
        # Flips differ from each other without being noise, and bfloat16 is too coarse for probabilities near 1.
        is_allowed = self.amp and self.augmentation is None and self.from_logits is not False
        on_cpu = all(device.type == "cpu" for device in (inputs.device, *windows.devices))
        if is_allowed and on_cpu and can_use_bfloat16(members, _count_voxels(inputs)):
            return RoundingCheck(self.activation)
        return None

    def _check_members(self, members: Sequence[Network]) -> None:
        if not members:
            raise InputError("The list of networks is empty. Pass a network, or two or more.")

    def _dropout_on(self, members: Sequence[Network]) -> AbstractContextManager[DropoutSwitch | None]:
        """Return a block within which the members' dropout is on. It gives None if dropout is no source."""
        return nullcontext()

    def _smooths(self, members: Sequence[Network]) -> bool:
        """Return whether the epistemic map is estimated with the help of neighbouring voxels."""
        return False

    def _refuse_identical_samples(self, members: Sequence[Network]) -> None:
        """Raise the error for samples that are all alike, if this source of samples should make them differ."""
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

    def _check_output(self, output: torch.Tensor, network: Network, is_activated: bool | None) -> None:
        refuse_variance_head(network, output)
        check_output(output, self.activation, self.from_logits, is_activated)

    def _new_tally(self, num_voxels: int) -> SampleStatistics:
        return SampleStatistics(
            self.activation, self.from_logits is not False, self.entropy, self.reduction, num_voxels
        )

    def _decompose(self, statistics: Statistics) -> UncertaintyResult:
        return decompose(self.activation, **statistics, reduction=self.reduction)


def _count_voxels(inputs: torch.Tensor) -> int:
    if not isinstance(inputs, torch.Tensor):
        raise InputError(f"The input is a {type(inputs).__name__}. Pass a tensor of shape (B, C, *spatial).")
    return math.prod(inputs.shape[2:])


def _within_memory(infer: Callable[[Windows], Output], windows: Windows, inputs: torch.Tensor) -> Output:
    """Return what ``infer`` gives. If the whole image's maps do not fit on the GPU, they are blended on the CPU."""
    try:
        return infer(windows)
    except torch.OutOfMemoryError:
        smaller = windows.blending_on_the_cpu(inputs)
        if smaller is None:
            raise
    logger.warning("The GPU's memory ran out, so the windows are blended on the CPU.")
    return infer(smaller)


def require_several(num_samples: int) -> int:
    if not isinstance(num_samples, int) or num_samples < 2:
        raise InputError(f"num_samples is {num_samples!r}, but a variance needs a whole number of at least 2.")
    return num_samples

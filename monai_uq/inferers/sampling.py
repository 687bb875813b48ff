"""What every source of samples shares: from networks and views to moments, and from moments to one result."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any, get_args

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SimpleInferer
from monai.utils import look_up_option

from monai_uq.errors import InputError, SamplingError
from monai_uq.inferers.carrier import carry, with_meta_of
from monai_uq.inferers.network_state import as_members, evaluating, private_random_state
from monai_uq.inferers.views import Augmentation, FlipAgreement, View
from monai_uq.inferers.windows import Run, Windows, plain
from monai_uq.uncertainty.activation import Activation, check_output, to_logits, to_probabilities
from monai_uq.uncertainty.moments import ProbabilityMoments, decompose
from monai_uq.uncertainty.result import UncertaintyResult

FirstPass = Callable[[Any], AbstractContextManager]


class SamplingInferer(Inferer):
    """Takes ``num_samples`` samples from a network, or from each of a list. ``MCDropoutInferer`` has the arguments."""

    augmentation: Augmentation | None = None

    def __init__(
        self,
        num_samples: int,
        inferer: Callable | None,
        activation: Activation,
        seed: int | None,
        entropy: bool,
        from_logits: bool | None,
        output_key: int | str | None,
    ) -> None:
        self.num_samples = num_samples
        self.inferer = SimpleInferer() if inferer is None else inferer
        self.activation: Activation = look_up_option(activation, get_args(Activation))
        self.seed = seed
        self.entropy = entropy
        self.from_logits = from_logits
        self.output_key = output_key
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
        return carry(result, with_meta_of(inputs, prediction))

    def predict(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> UncertaintyResult:
        """Mean, aleatoric and epistemic maps, each (B, K, *spatial), and MetaTensors if ``inputs`` is one."""
        result = self._sample(inputs, network, Windows(self.inferer, *args, **kwargs))
        return result.apply(lambda map_: with_meta_of(inputs, map_)) if isinstance(inputs, MetaTensor) else result

    @torch.no_grad()
    def _sample(self, inputs: torch.Tensor, network: Any, windows: Windows) -> UncertaintyResult:
        if not isinstance(inputs, torch.Tensor):
            raise InputError(f"The input is a {type(inputs).__name__}. Pass a tensor of shape (B, C, *spatial).")
        if not (members := as_members(network)):
            raise InputError("The list of networks is empty. Pass a network, or two or more.")
        with ExitStack() as stack:
            stack.enter_context(evaluating(members))
            stack.enter_context(private_random_state(members, self.seed))
            call = _Call(self, windows, *self._prepare(members, stack))
            if self.augmentation is None:
                statistics = call.statistics(inputs, [View()] * self.num_samples)
            else:
                # Each case has its own orientation and intensities, and a batch of windows could mix cases.
                cases = [inputs] if len(inputs) == 1 else [inputs[index : index + 1] for index in range(len(inputs))]
                by_case = [call.augmented_statistics(case, self.augmentation) for case in cases]
                statistics = by_case[0] if len(cases) == 1 else [torch.cat(it) for it in zip(*by_case, strict=True)]
        self._conclude(members, windows, call.samples_differ)
        sources = [*self._sources(), *["augmentation"] * bool(self.augmentation), *["ensemble"] * (len(members) > 1)]
        return replace(self._decompose(statistics), source="+".join(sources))

    def _prepare(self, members: list[Any], stack: ExitStack) -> tuple[list[Any], FirstPass]:
        """The networks to call, and what watches the first pass of each."""
        return members, nullcontext

    def _conclude(self, members: list[Any], windows: Windows, samples_differ: bool) -> None:
        raise NotImplementedError

    def _sources(self) -> list[str]:
        return []

    def _check_output(self, output: torch.Tensor) -> None:
        check_output(output, self.activation, self.from_logits)

    def _probabilities(self, output: torch.Tensor) -> torch.Tensor:
        return to_probabilities(output, self.activation, self.from_logits is not False)

    def _summarize(self, samples: Iterator[torch.Tensor]) -> list[torch.Tensor]:
        moments = ProbabilityMoments(self.activation, self.entropy)
        for sample in samples:
            moments.update(self._probabilities(sample))
        return moments.statistics()

    def _decompose(self, statistics: list[torch.Tensor]) -> UncertaintyResult:
        return decompose(self.activation, *statistics)


class _Call:
    """The state of one call, which must not live on an inferer that threads share."""

    def __init__(self, sampler: SamplingInferer, windows: Windows, members: list[Any], first_pass: FirstPass) -> None:
        self.sampler, self.windows, self.members, self.first_pass = sampler, windows, members, first_pass
        self.num_checked = 0
        self.samples_differ = False

    def statistics(
        self, inputs: torch.Tensor, views: Sequence[View], agreement: FlipAgreement | None = None
    ) -> list[torch.Tensor]:
        def summarize(image: torch.Tensor, run: Run) -> list[torch.Tensor]:
            return self.sampler._summarize(self._samples(image, run, views, agreement))

        return self.windows.statistics(inputs, summarize)

    def augmented_statistics(self, case: torch.Tensor, augmentation: Augmentation) -> list[torch.Tensor]:
        visible = self.windows.visible_axes(case.dim() - 2)
        axes = augmentation.choose_axes(case, visible)
        if axes and any(map(torch.is_tensor, [*self.windows.args, *self.windows.kwargs.values()])):
            raise InputError("The network takes further tensors, which would not be flipped. Pass flip_axes=[].")
        while True:
            agreement = FlipAgreement(visible)
            views = augmentation.views(case, axes, visible, self.sampler.num_samples)
            statistics = self.statistics(case, views, agreement)
            if not (unknown := agreement.unknown_flips()):
                return statistics
            axes = [axis for axis in axes if axis not in unknown]
            found = " and ".join(f"axis {axis} (Dice {dice:.2f})" for axis, dice in unknown.items())
            if augmentation.flip_axes is not None:
                advice = "Unless the case is hard, the network was not trained so: mend flip_axes or swap_labels."
                warnings.warn(f"Flipping {found} changes the labels. {advice}", stacklevel=2)
                return statistics
            warnings.warn(
                f"Flipping {found} changes the labels, so the case is sampled again without. Name the flips that "
                "the network was trained with, as Augmentation(flip_axes=...), to treat all cases alike.",
                stacklevel=2,
            )

    def _samples(
        self, image: torch.Tensor, run: Run, views: Sequence[View], agreement: FlipAgreement | None
    ) -> Iterator[torch.Tensor]:
        first = unflipped = None
        for index, member in enumerate(self.members):
            for view in views:
                unchecked = index == self.num_checked
                with self.first_pass(member) if unchecked else nullcontext():
                    sample = view.undo(plain(select_output(run(view.apply(image), member), self.sampler.output_key)))
                if unchecked:
                    self.sampler._check_output(sample)
                    self.num_checked += 1
                if first is None:
                    first = sample
                elif sample.shape != first.shape:
                    raise InputError(
                        f"Network {index} returns the shape {tuple(sample.shape)}, but network 0 {tuple(first.shape)}. "
                        "An ensemble's members must predict the same classes."
                    )
                else:
                    # Outputs are compared, not variances: those of saturated probabilities are rightly 0.
                    self.samples_differ = self.samples_differ or not torch.equal(sample, first)
                if agreement and index == 0 and len(view.flips) == 1 and sample.dim() > 2:
                    unflipped = self._masks(first) if unflipped is None else unflipped
                    agreement.update(view, self._masks(sample), unflipped)
                yield sample

    def _masks(self, output: torch.Tensor) -> torch.Tensor:
        if self.sampler.activation == "softmax":
            return output == output.amax(dim=1, keepdim=True)
        return self.sampler._probabilities(output) > 0.5


def require_several(num_samples: int) -> int:
    if not isinstance(num_samples, int) or num_samples < 2:
        raise InputError(f"num_samples is {num_samples!r}, but a variance needs a whole number of at least 2.")
    return num_samples


def select_output(output: Any, key: int | str | None) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        return output
    if isinstance(output, Mapping | Sequence):
        outputs = output if isinstance(output, Mapping) else dict(enumerate(output))
        keys = [name for name, value in outputs.items() if isinstance(value, torch.Tensor)]
        if key in keys or (key is None and len(keys) == 1):
            return outputs[keys[0] if key is None else key]
        advice = f"Say which is the prediction with output_key, one of {keys}."
    else:
        advice = "Wrap it in a module that returns the logits."
    raise SamplingError(f"The network returns a {type(output).__name__}, not one tensor. {advice}")

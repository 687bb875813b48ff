"""Monte Carlo dropout as a MONAI inferer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SimpleInferer
from monai.utils import look_up_option

from monai_uq.errors import InputError, SamplingError
from monai_uq.inferers.carrier import carry, with_meta_of
from monai_uq.inferers.dropout import TRAIN_WITH_DROPOUT, dropout_only, find_dropout
from monai_uq.inferers.windows import plain, sample_statistics
from monai_uq.uncertainty.activation import Activation, check_output, to_logits, to_probabilities
from monai_uq.uncertainty.moments import ProbabilityMoments, decompose
from monai_uq.uncertainty.result import UncertaintyResult


class MCDropoutInferer(Inferer):
    """Predict with dropout switched on, and split the uncertainty into its aleatoric and epistemic parts.

    Only dropout is switched on. The network and the global random state are left as they were found.
    Memory does not depend on ``num_samples``. Sliding windows are sampled one by one, so their overlap
    does not change the variance.

    Args:
        num_samples: number of passes, T.
        inferer: how one prediction is made, such as a ``SlidingWindowInferer``. By default one plain pass.
        activation: "softmax" for classes that exclude each other, "sigmoid" for independent channels.
        seed: makes every call draw the same masks. With None, each call draws new ones.
        entropy: also give predictive entropy, expected entropy and mutual information.
        from_logits: False if the network gives probabilities. The default expects logits, and objects if
            they look like probabilities. True takes them as logits unchecked.
        output_key: which output to use, if the network returns a tuple, list or dict.
    """

    def __init__(
        self,
        num_samples: int = 20,
        inferer: Callable | None = None,
        activation: Activation = "softmax",
        seed: int | None = None,
        *,
        entropy: bool = False,
        from_logits: bool | None = None,
        output_key: int | str | None = None,
    ) -> None:
        if not isinstance(num_samples, int) or num_samples < 2:
            raise InputError(f"num_samples is {num_samples!r}, but a variance needs a whole number of at least 2.")
        self.num_samples = num_samples
        self.inferer = SimpleInferer() if inferer is None else inferer
        self.activation: Activation = look_up_option(activation, get_args(Activation))
        self.seed = seed
        self.entropy = entropy
        self.from_logits = from_logits
        self.output_key = output_key

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> MetaTensor:
        """Logits (B, K, *spatial) of the mean probability, which carry the maps to ``UnpackUncertaintyd``.

        With ``from_logits=False`` it is the mean probability itself, as from the network.
        """
        result = self._sample(inputs, network, *args, **kwargs)
        prediction = result.mean.clone() if self.from_logits is False else to_logits(result.mean, self.activation)
        return carry(result, with_meta_of(inputs, prediction))

    def predict(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> UncertaintyResult:
        """Mean, aleatoric and epistemic maps, each (B, K, *spatial), and MetaTensors if ``inputs`` is one."""
        result = self._sample(inputs, network, *args, **kwargs)
        return result.apply(lambda map_: with_meta_of(inputs, map_)) if isinstance(inputs, MetaTensor) else result

    @torch.no_grad()
    def _sample(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> UncertaintyResult:
        first_window, samples_differ = True, False

        def predictor(window: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            return plain(_select_output(network(plain(window), *args, **kwargs), self.output_key))

        def samples(draw: Callable[[], torch.Tensor]) -> Iterator[torch.Tensor]:
            nonlocal first_window, samples_differ
            first = draw()
            if first_window:
                self._check_output(first)
                first_window = False
            yield first
            for _ in range(self.num_samples - 1):
                sample = draw()
                # Outputs are compared, not variances: those of saturated probabilities are rightly 0.
                samples_differ = samples_differ or not torch.equal(sample, first)
                yield sample

        with dropout_only(network, self.seed):
            statistics = sample_statistics(
                self.inferer, inputs, predictor, lambda draw: self._summarize(samples(draw)), *args, **kwargs
            )
        if not samples_differ:
            raise SamplingError(
                f"All {self.num_samples} samples are identical, although {', '.join(list(find_dropout(network))[:3])} "
                f"was switched on: that dropout never runs, or does not reach this output. {TRAIN_WITH_DROPOUT}"
            )
        return self._decompose(statistics)

    def _check_output(self, output: torch.Tensor) -> None:
        check_output(output, self.activation, self.from_logits)

    def _summarize(self, samples: Iterator[torch.Tensor]) -> list[torch.Tensor]:
        moments = ProbabilityMoments(self.activation, self.entropy)
        for sample in samples:
            moments.update(to_probabilities(sample, self.activation, self.from_logits is not False))
        return moments.statistics()

    def _decompose(self, statistics: list[torch.Tensor]) -> UncertaintyResult:
        return decompose(self.activation, *statistics)


def _select_output(output: Any, key: int | str | None) -> torch.Tensor:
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

"""Equation 3 of Kwon et al. (2018): the uncertainty of Kendall and Gal (2017), in logit space."""

from collections.abc import Callable, Iterator

import torch

from monai_uq.inferers.mc_dropout import MCDropoutInferer
from monai_uq.networks.kendall_gal import split_mean_and_std
from monai_uq.uncertainty.activation import Activation, check_output, to_probabilities
from monai_uq.uncertainty.moments import RunningMoments, require_finite
from monai_uq.uncertainty.result import UncertaintyResult

_NUM_NOISE_PAIRS = 16


class KendallGalInferer(MCDropoutInferer):
    """Monte Carlo dropout for a network that ends in a ``KendallGalHead``.

    ``aleatoric`` is the mean predicted variance of the logits, and ``epistemic`` the variance of their
    predicted means. Both are in squared logits: unbounded, and not on the scale of ``MCDropoutInferer``'s.
    ``mean`` is the probability averaged over dropout and logit noise. The arguments are those of that class.
    """

    def __init__(
        self,
        num_samples: int = 20,
        inferer: Callable | None = None,
        activation: Activation = "softmax",
        seed: int | None = None,
        *,
        output_key: int | str | None = None,
    ) -> None:
        super().__init__(num_samples, inferer, activation, seed, from_logits=True, output_key=output_key)

    def _check_output(self, output: torch.Tensor) -> None:
        check_output(split_mean_and_std(output)[0], self.activation, from_logits=True)

    def _summarize(self, samples: Iterator[torch.Tensor]) -> list[torch.Tensor]:
        probabilities, variances, means = RunningMoments(), RunningMoments(), RunningMoments()
        for sample in samples:
            mean, std = split_mean_and_std(sample)
            probabilities.update(_expected_probability(mean, std, self.activation))
            variances.update(std.square())
            means.update(mean)
        return [probabilities.mean, variances.mean, means.variance]

    def _decompose(self, statistics: list[torch.Tensor]) -> UncertaintyResult:
        mean, aleatoric, epistemic = map(require_finite, statistics)
        return UncertaintyResult(mean.clamp(0, 1), aleatoric, epistemic, self.activation, variance_of="logit")


def _expected_probability(mean: torch.Tensor, std: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Average over fixed, evenly spread, mirrored noise, which adds no speckle and favours no class by its sign."""
    points = torch.quasirandom.SobolEngine(mean.shape[1]).draw(2 * _NUM_NOISE_PAIRS) + 0.25 / _NUM_NOISE_PAIRS
    noise = torch.special.ndtri(points[points[:, 0] < 0.5]).to(mean)
    noise = torch.cat([noise, -noise]).view(-1, mean.shape[1], *[1] * (mean.dim() - 2))
    total = torch.zeros_like(mean)
    for draw in noise:
        total += to_probabilities(torch.addcmul(mean, std, draw), activation)
    return total / len(noise)

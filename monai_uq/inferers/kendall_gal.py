"""Equation 3 of Kwon et al. (2018): the uncertainty of Kendall and Gal (2017), in logit space."""

from collections.abc import Callable

import torch

from monai_uq.inferers.mc_dropout import NUM_SAMPLES, MCDropoutInferer
from monai_uq.inferers.network_state import Network
from monai_uq.inferers.tally import SampleStatistics
from monai_uq.inferers.windows import Statistics
from monai_uq.networks.kendall_gal import split_mean_and_std
from monai_uq.uncertainty.activation import Activation, check_output
from monai_uq.uncertainty.logit_noise import expected_probability
from monai_uq.uncertainty.moments import RunningMoments, require_finite
from monai_uq.uncertainty.result import UncertaintyResult


class KendallGalInferer(MCDropoutInferer):
    """Monte Carlo dropout for a network that ends in a ``KendallGalHead``.

    ``aleatoric`` is the mean predicted variance of the logits, and ``epistemic`` the variance of their
    predicted means. Both are in squared logits: unbounded, and not on the scale of ``MCDropoutInferer``'s.
    ``mean`` is the probability averaged over dropout and logit noise. The arguments are those of that class.
    """

    def __init__(
        self,
        num_samples: int = NUM_SAMPLES,
        inferer: Callable | None = None,
        activation: Activation = "softmax",
        seed: int | None = None,
        *,
        output_key: int | str | None = None,
        stratified: bool = True,
    ) -> None:
        super().__init__(
            num_samples,
            inferer,
            activation,
            seed,
            from_logits=True,
            output_key=output_key,
            stratified=stratified,
            amp=False,
            smooth_epistemic=False,
        )

    def obstacle_to_top_classes(self) -> str:
        return "the network has a variance head"

    def _check_output(self, output: torch.Tensor, network: Network, is_activated: bool | None) -> None:
        check_output(split_mean_and_std(output)[0], self.activation, from_logits=True)

    def _new_tally(self, num_voxels: int) -> SampleStatistics:
        return _LogitStatistics(self.activation, num_voxels)

    def _decompose(self, statistics: Statistics) -> UncertaintyResult:
        mean, aleatoric, epistemic = (require_finite(statistics[name]) for name in ("mean", "aleatoric", "epistemic"))
        return UncertaintyResult(mean.clamp(0, 1), aleatoric, epistemic, self.activation, variance_of="logit")


class _LogitStatistics(SampleStatistics):
    def __init__(self, activation: Activation, num_voxels: int) -> None:
        super().__init__(activation, from_logits=False, entropy=False, reduction="diagonal", num_voxels=num_voxels)
        self.variances, self.means = RunningMoments(), RunningMoments()

    def update(self, output: torch.Tensor) -> None:
        mean, std = split_mean_and_std(output)
        super().update(expected_probability(mean, std, self.activation))
        self.variances.update(std.square())
        self.means.update(mean)

    def statistics(self, vote_variance: float = 1) -> Statistics:
        return super().statistics(vote_variance) | {"aleatoric": self.variances.mean, "epistemic": self.means.variance}

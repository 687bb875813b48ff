"""Equation 4 of Kwon et al. (2018) from a stream of samples. Tensors are (B, K, *spatial)."""

import torch

from monai_uq.base.errors import SamplingError
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.result import Reduction, UncertaintyResult, first_counted_class

# Beyond this many voxels times classes, a softmax's classes share a few tallies of votes, to bound the memory.
_MAX_EXACT_VOTES, _NUM_SHARED_TALLIES = 1 << 26, 7


class RunningMoments:
    """Mean and variance of a stream of tensors, by Welford's update: constant memory, and never negative.

    With ``covariance``, the variance is the full (B, K, K, *spatial) matrix between channels.
    """

    mean: torch.Tensor
    _squares: torch.Tensor

    def __init__(self, covariance: bool = False) -> None:
        self.count = 0
        self.covariance = covariance

    def update(self, sample: torch.Tensor) -> None:
        self.count += 1
        if self.count == 1:
            self.mean = sample.clone()
            self._squares = torch.zeros_like(_outer(sample) if self.covariance else sample)
            return
        step = sample - self.mean
        self.mean.add_(step, alpha=1 / self.count)
        left, right = (step.unsqueeze(1), step.unsqueeze(2)) if self.covariance else (step, step)
        self._squares.addcmul_(left, right, value=(self.count - 1) / self.count)

    @property
    def variance(self) -> torch.Tensor:
        """Return the variance, divided by the number of samples as in the paper."""
        return self._squares / self.count


class ProbabilityMoments:
    """The running moments that :func:`decompose` needs of a stream of probability samples."""

    def __init__(self, activation: Activation, with_entropy: bool = False, covariance: bool = False) -> None:
        self.activation: Activation = activation
        self.probabilities = RunningMoments(covariance)
        self.entropies = RunningMoments() if with_entropy else None

    def update(self, probabilities: torch.Tensor) -> None:
        self.probabilities.update(probabilities)
        if self.entropies:
            self.entropies.update(entropy(probabilities, self.activation))

    def statistics(self) -> dict[str, torch.Tensor]:
        """Return the maps that windows may average, by the names of :func:`decompose`'s arguments."""
        statistics = {"mean": self.probabilities.mean, "epistemic": self.probabilities.variance}
        if self.entropies:
            statistics["mutual_information"] = entropy(statistics["mean"], self.activation) - self.entropies.mean
        return statistics


class LabelVotes:
    """The running count of how often each label is the likeliest in a stream of probability samples."""

    _votes: torch.Tensor

    def __init__(self, activation: Activation) -> None:
        self.activation = activation
        self.count = 0

    def update(self, probabilities: torch.Tensor) -> None:
        if not self.count:
            self._votes = torch.zeros_like(probabilities)
        self.count += 1
        if self.activation == "sigmoid":
            self._votes += probabilities > 0.5
        else:
            likeliest = probabilities == probabilities.amax(dim=1, keepdim=True)
            # A tie splits its vote. This is many times faster than an argmax across channels.
            likeliest = likeliest.view(torch.uint8).to(probabilities.dtype)
            self._votes.addcdiv_(likeliest, likeliest.sum(dim=1, keepdim=True))

    def shares(self, num_voxels: int) -> torch.Tensor:
        """Return the share of the samples that vote for each structure, in the form that :func:`votes_for` reads."""
        if self.activation == "sigmoid":
            return self._votes / self.count
        shares = self._votes[:, 1:] / self.count
        if shares.shape[1] <= _NUM_SHARED_TALLIES or shares.shape[1] * num_voxels <= _MAX_EXACT_VOTES:
            return shares
        return torch.stack([shares[:, first::_NUM_SHARED_TALLIES].sum(1) for first in range(_NUM_SHARED_TALLIES)], 1)

    def disagreement(self, vote_variance: float = 1) -> torch.Tensor:
        """Return the chance that two new samples' labels differ, shaped as :func:`entropy`.

        Args:
            vote_variance: that of a share of these samples' votes, over that of as many independent samples.
        """
        pairs = self._votes * (self.count - self._votes) / num_pairs(self.count, vote_variance)
        return 2 * pairs if self.activation == "sigmoid" else pairs.sum(dim=1, keepdim=True)


def num_pairs(num_samples: int, vote_variance: float) -> float:
    """Return the divisor that makes v (T - v), for v votes of T, an unbiased estimate of f (1 - f).

    For independent samples it is T (T - 1).
    """
    return max(num_samples * (num_samples - vote_variance), 1)


def votes_for(structure: int, votes: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    """Return one structure's share of the votes (*spatial), given the S structures' ``probabilities``.

    Where there are fewer tallies than structures, a voxel's tally goes to the likeliest of those that share it.
    """
    tally = structure % len(votes)
    sharing = probabilities[tally :: len(votes)]
    return votes[tally] if len(sharing) == 1 else votes[tally] * (probabilities[structure] == sharing.amax(dim=0))


def entropy(probabilities: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Return the entropy in nats: (B, 1, *spatial) for softmax, and each channel's own for sigmoid."""
    if activation == "softmax":
        return torch.special.entr(probabilities).sum(dim=1, keepdim=True)
    return torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)


def decompose(
    activation: Activation,
    mean: torch.Tensor,
    epistemic: torch.Tensor,
    mutual_information: torch.Tensor | None = None,
    reduction: Reduction = "diagonal",
) -> UncertaintyResult:
    """Complete the decomposition, in place. ``epistemic`` has the form of ``reduction``, or is (B, K, K, *spatial).

    The total follows from the mean alone, so the aleatoric part is what the epistemic part leaves of it.
    That is equation 4 exactly, and it still adds up after windows have been blended.
    """
    mean = require_finite(mean).clamp_(0, 1)
    total = total_variance(mean, activation, reduction)
    if epistemic.dim() == mean.dim():
        aleatoric = total.sub_(epistemic.clamp_(max=total))
    else:
        aleatoric, epistemic = _split_matrices(mean, total, epistemic, activation)
    if mutual_information is None:
        return UncertaintyResult(mean, aleatoric, epistemic, activation, reduction=reduction)
    predictive = entropy(mean, activation)
    information = torch.minimum(mutual_information.clamp(min=0), predictive)
    entropies = predictive, predictive - information, information
    return UncertaintyResult(mean, aleatoric, epistemic, activation, *entropies, reduction=reduction)


def total_variance(mean: torch.Tensor, activation: Activation, reduction: Reduction) -> torch.Tensor:
    """Return the predictive variance in the form of ``reduction``. A sum never holds all its K terms."""
    if reduction == "diagonal":
        return (1 - mean).mul_(mean)
    total = torch.zeros_like(mean[:, :1])
    for channel in mean[:, first_counted_class(mean.shape[1], activation, reduction) :].split(1, dim=1):
        total.addcmul_(channel, 1 - channel)
    return total


def require_finite(statistic: torch.Tensor) -> torch.Tensor:
    if not statistic.sum().isfinite() and (bad_values := int((~statistic.isfinite()).sum())):
        raise SamplingError(
            f"{bad_values} of the predicted values are NaN or infinite. Check the input and the weights for NaN, "
            "and try without mixed precision."
        )
    return statistic


def _split_matrices(
    mean: torch.Tensor, total_diagonal: torch.Tensor, epistemic: torch.Tensor, activation: Activation
) -> tuple[torch.Tensor, torch.Tensor]:
    # Given the weights, sigmoid channels are independent events; softmax classes exclude each other.
    aleatoric = -_outer(mean) - epistemic if activation == "softmax" else torch.zeros_like(epistemic)
    epistemic, classes = epistemic.clone(), range(mean.shape[1])
    epistemic[:, classes, classes] = torch.minimum(epistemic[:, classes, classes], total_diagonal)
    aleatoric[:, classes, classes] = total_diagonal - epistemic[:, classes, classes]
    return aleatoric, epistemic


def _outer(vectors: torch.Tensor) -> torch.Tensor:
    return vectors.unsqueeze(1) * vectors.unsqueeze(2)

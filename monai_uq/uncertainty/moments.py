"""Equation 4 of Kwon et al. (2018) from a stream of samples. Tensors are (B, K, *spatial)."""

import torch

from monai_uq.errors import SamplingError
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.result import UncertaintyResult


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
        """Divided by the number of samples, as in the paper."""
        return self._squares / self.count


class ProbabilityMoments:
    """What :func:`decompose` needs of a stream of probability samples."""

    def __init__(self, activation: Activation, with_entropy: bool = False, covariance: bool = False) -> None:
        self.activation: Activation = activation
        self.probabilities = RunningMoments(covariance)
        self.with_entropy = with_entropy
        self._entropy_sum: torch.Tensor | float = 0.0

    def update(self, probabilities: torch.Tensor) -> None:
        self.probabilities.update(probabilities)
        if self.with_entropy:
            self._entropy_sum += entropy(probabilities, self.activation)

    def statistics(self) -> list[torch.Tensor]:
        """Mean, epistemic variance and, if asked for, mutual information: the maps that windows may average."""
        mean = self.probabilities.mean
        statistics = [mean, self.probabilities.variance]
        if self.with_entropy:
            statistics.append(entropy(mean, self.activation) - self._entropy_sum / self.probabilities.count)
        return statistics


def entropy(probabilities: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Entropy in nats: (B, 1, *spatial) for softmax, and each channel's own for sigmoid."""
    if activation == "softmax":
        return torch.special.entr(probabilities).sum(dim=1, keepdim=True)
    return torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)


def decompose(
    activation: Activation,
    mean: torch.Tensor,
    epistemic: torch.Tensor,
    mutual_information: torch.Tensor | None = None,
) -> UncertaintyResult:
    """Complete the decomposition. ``epistemic`` is (B, K, *spatial), or (B, K, K, *spatial) for full matrices.

    The total follows from the mean alone, so the aleatoric part is what the epistemic part leaves of it.
    That is equation 4 exactly, and it still adds up after windows have been blended.
    """
    mean = require_finite(mean).clamp(0, 1)
    total = mean * (1 - mean)
    if epistemic.dim() == mean.dim():
        epistemic = torch.minimum(epistemic, total)
        aleatoric = total.sub_(epistemic)
    else:
        aleatoric, epistemic = _split_matrices(mean, total, epistemic, activation)
    if mutual_information is None:
        return UncertaintyResult(mean, aleatoric, epistemic, activation)
    predictive = entropy(mean, activation)
    information = torch.minimum(mutual_information.clamp(min=0), predictive)
    return UncertaintyResult(mean, aleatoric, epistemic, activation, predictive, predictive - information, information)


def require_finite(statistic: torch.Tensor) -> torch.Tensor:
    if bad_values := int((~statistic.isfinite()).sum()):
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

"""The running statistics of one batch of windows."""

from collections.abc import Callable

import torch

from monai_uq.inferers.windows import Statistics
from monai_uq.uncertainty.activation import Activation, to_probabilities
from monai_uq.uncertainty.moments import LabelVotes, ProbabilityMoments
from monai_uq.uncertainty.result import Reduction, reduce_variance


class SampleStatistics:
    """The running moments and votes of samples (B, K, *spatial), from windows of an image with ``num_voxels``."""

    def __init__(
        self, activation: Activation, from_logits: bool, entropy: bool, reduction: Reduction, num_voxels: int
    ) -> None:
        self.activation: Activation = activation
        self.reduction: Reduction = reduction
        self.from_logits, self.num_voxels = from_logits, num_voxels
        self.moments, self.votes = ProbabilityMoments(activation, entropy), LabelVotes(activation)

    def update(self, output: torch.Tensor) -> None:
        probabilities = to_probabilities(output.contiguous(), self.activation, self.from_logits)
        self.moments.update(probabilities)
        self.votes.update(probabilities)

    def statistics(self, vote_variance: float = 1) -> Statistics:
        """Return the maps of the samples so far. :meth:`LabelVotes.disagreement` explains ``vote_variance``."""
        statistics = self.moments.statistics()
        epistemic = reduce_variance(statistics["epistemic"], self.activation, self.reduction, dim=1)
        votes = self.votes.shares(self.num_voxels)
        return statistics | {
            "epistemic": epistemic,
            "disagreement": self.votes.disagreement(vote_variance),
            "votes": votes,
        }

    def masks(self, output: torch.Tensor) -> torch.Tensor:
        """Return a mask (B, K, *spatial) of where one sample predicts each class."""
        if self.activation == "softmax":
            return output == output.amax(dim=1, keepdim=True)
        return to_probabilities(output, self.activation, self.from_logits) > 0.5


NewTally = Callable[[], SampleStatistics]


class StatisticsWithSigmoid(SampleStatistics):
    """The statistics of a softmax, and the "sigmoid_mean" of the same logits, for a network that may need either."""

    _sigmoid_sum: torch.Tensor | None = None

    def update(self, output: torch.Tensor) -> None:
        super().update(output)
        sigmoid = to_probabilities(output, "sigmoid")
        self._sigmoid_sum = sigmoid if self._sigmoid_sum is None else self._sigmoid_sum.add_(sigmoid)

    def statistics(self, vote_variance: float = 1) -> Statistics:
        assert self._sigmoid_sum is not None
        return super().statistics(vote_variance) | {"sigmoid_mean": self._sigmoid_sum / self.votes.count}

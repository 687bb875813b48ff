"""Our measures as MONAI metrics. Call one on batches or lists of cases, then ``aggregate()`` it."""

from typing import get_args

import numpy as np
import torch
from monai.metrics import CumulativeIterationMetric
from monai.utils import look_up_option
from numpy.typing import ArrayLike

from monai_uq.base.errors import InputError
from monai_uq.metrics.error_detection import compute_error_auroc
from monai_uq.metrics.filtered_dice import filtered_dice
from monai_uq.metrics.probabilities import brier_score, counted_voxels, negative_log_likelihood
from monai_uq.metrics.ranking import summarize_ranking
from monai_uq.uncertainty.activation import Activation


class CaseMetric(CumulativeIterationMetric):
    """A row of figures a case. The first is aggregated, as the mean over the cases where it is defined."""

    def aggregate(self) -> torch.Tensor:
        return self.get_buffer()[:, 0].nanmean()

    def _compute_tensor(self, y_pred: torch.Tensor, y: torch.Tensor | None = None, **kwargs: object) -> torch.Tensor:
        if y is None:
            raise InputError(f"{type(self).__name__} needs the ground truth. Pass it as y.")
        pairs = zip(*(tensor.as_subclass(torch.Tensor).cpu() for tensor in (y_pred, y)), strict=True)
        return torch.tensor(np.array([np.ravel(self._compute_case(*pair)) for pair in pairs]), dtype=torch.float64)

    def _compute_case(self, y_pred: torch.Tensor, y: torch.Tensor) -> ArrayLike:
        raise NotImplementedError


class ProbabilityMetric(CaseMetric):
    def __init__(self, activation: Activation = "softmax", margin: float | None = None) -> None:
        super().__init__()
        self.activation: Activation = look_up_option(activation, get_args(Activation))
        self.margin = margin


class BrierScoreMetric(ProbabilityMetric):
    """Brier score: the squared error of the probabilities.

    It takes probabilities (B, K, *spatial), and class indices (B, 1, *spatial) or one mask a channel.

    Args:
        activation: "softmax" sums over the classes, and "sigmoid" averages over the channels.
        margin: count only the voxels within this many of the predicted or true foreground. None counts all.
    """

    def _compute_case(self, y_pred: torch.Tensor, y: torch.Tensor) -> float:
        return brier_score(*counted_voxels(y_pred, y, self.activation, self.margin), self.activation)


class NegativeLogLikelihoodMetric(ProbabilityMetric):
    """Negative log-likelihood in nats a voxel.

    The inputs and arguments are those of :class:`BrierScoreMetric`.
    """

    def _compute_case(self, y_pred: torch.Tensor, y: torch.Tensor) -> float:
        return negative_log_likelihood(*counted_voxels(y_pred, y, self.activation, self.margin), self.activation)


class ErrorDetectionMetric(CaseMetric):
    """Error AUROC as a cumulative metric.

    It takes labels and uncertainty, stacked as (B, 2, *spatial), and the ground truth (B, 1, *spatial). See
    :func:`compute_error_auroc`.
    """

    def __init__(self, margin: float = 2) -> None:
        super().__init__()
        self.margin = margin

    def _compute_case(self, y_pred: torch.Tensor, y: torch.Tensor) -> float:
        labels, uncertainty = _labels_and_uncertainty(y_pred, y)
        return compute_error_auroc(uncertainty, labels, y[0].numpy(), self.margin)


class FilteredDiceMetric(CaseMetric):
    """Uncertainty score of the QU-BraTS challenge.

    It is a mean over the labels. The inputs are those of :class:`ErrorDetectionMetric`.

    Uncertainty runs from 0 to 1. A negative true label marks background outside the brain, which counts for Dice alone.
    The buffer also has the areas under the curves of Dice, filtered true positives and filtered true negatives.
    """

    def _compute_case(self, y_pred: torch.Tensor, y: torch.Tensor) -> np.ndarray:
        labels, uncertainty, true = *_labels_and_uncertainty(y_pred, y), y[0].numpy()
        if ((uncertainty < 0) | (uncertainty > 1 + 1e-3)).any():
            raise InputError(f"The uncertainty reaches {uncertainty.max():.3g}. Scale it to run from 0 to 1.")
        values = np.union1d(labels[labels > 0], true[true > 0])
        # A case that is rightly empty counts too, as one empty structure.
        rows = [
            filtered_dice(uncertainty, labels == value, true == value, true >= 0) for value in values.tolist() or [1]
        ]
        return np.mean(rows, axis=0)


class RiskCoverageMetric(CaseMetric):
    """Risk among the most confident cases, such as the AURC.

    It takes confidences (B, 1) and risks (B, 1). Lower is better.

    Args:
        measure: "mean_selective_risk" is the mean of :func:`compute_risk_coverage`. "aurc" is the area under that
            curve by the trapezoid rule, as in the failure-detection benchmark of Zenk et al.
    """

    def __init__(self, measure: str = "mean_selective_risk") -> None:
        super().__init__()
        self.measure = look_up_option(measure, ("mean_selective_risk", "aurc"))

    def aggregate(self) -> torch.Tensor:
        return torch.tensor(summarize_ranking(*self.get_buffer().numpy().T)[self.measure], dtype=torch.float64)

    def _compute_case(self, y_pred: torch.Tensor, y: torch.Tensor) -> list[float]:
        return [y_pred.item(), y.item()]


class IntervalCoverageMetric(CaseMetric):
    """Share of true sizes within their intervals.

    It takes intervals (B, S, 2) and true sizes (B, S). A size whose interval is NaN is left out.
    """

    def _compute_case(self, y_pred: torch.Tensor, y: torch.Tensor) -> float:
        is_held = (y_pred[:, 0] <= y) & (y <= y_pred[:, 1])
        return float(is_held[~y_pred[:, 0].isnan()].double().mean())


class IntervalWidthMetric(CaseMetric):
    """Mean width of the intervals.

    The inputs are those of :class:`IntervalCoverageMetric`.
    """

    def _compute_case(self, y_pred: torch.Tensor, y: torch.Tensor) -> float:
        return float(y_pred.diff(dim=1).nanmean())


def _labels_and_uncertainty(y_pred: torch.Tensor, y: torch.Tensor) -> np.ndarray:
    if y_pred.shape != (2, *y.shape[1:]) or len(y) != 1:
        raise InputError(
            f"y_pred has shape {tuple(y_pred.shape)} and y {tuple(y.shape)}. Give the labels and the uncertainty as "
            "the two channels of y_pred, and the true labels as the one of y."
        )
    return y_pred.numpy()

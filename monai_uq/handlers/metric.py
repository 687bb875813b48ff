"""Our metrics as Ignite handlers."""

import torch
from monai.handlers import IgniteMetricHandler
from monai.metrics import CumulativeIterationMetric

from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import InputError
from monai_uq.metrics import cumulative
from monai_uq.transforms.items import result_of
from monai_uq.upstream.untyped import Item, Made


class UncertaintyMetric(IgniteMetricHandler):
    """Ignite handler that feeds one of our metrics from an evaluator.

    Give it as the ``key_val_metric``, or among the ``additional_metrics``.

    The items need the maps, and "label" as class indices.

    Args:
        metric: one of ours; or any of MONAI's that takes probabilities and one-hot labels, as
            ``CalibrationErrorMetric`` does.
    """

    def __init__(self, metric: CumulativeIterationMetric) -> None:
        super().__init__(metric, output_transform=self._inputs_of_batch)

    def iteration_completed(self, engine: Made) -> None:
        self.update(self._inputs_of_batch(engine.state.output))

    def _inputs_of_batch(self, items: list[Item]) -> tuple[tuple[torch.Tensor, ...], ...]:
        return tuple(zip(*(self._inputs(result_of(item)) for item in items), strict=True))

    def _inputs(self, result: CaseResult) -> tuple[torch.Tensor, torch.Tensor]:
        comparison = result.comparison
        if len(comparison.truths) != 1:
            raise InputError("UncertaintyMetric needs one label a case. For several raters, use monai-uq evaluate.")
        (maps,) = comparison.of_maps
        match self.metric_fn:
            case cumulative.ErrorDetectionMetric():
                return torch.cat([maps.labels, maps.variance]), maps.true_labels
            case cumulative.FilteredDiceMetric():
                return maps.labels_and_doubt, maps.true_labels_near_foreground
            case cumulative.RiskCoverageMetric():
                return _tensor([result.confidence]), _tensor([1 - comparison.mean_dice])
            case cumulative.IntervalCoverageMetric() | cumulative.IntervalWidthMetric():
                labelled = [own for own in result.of_kind("structure") if comparison.true_sizes(own.region)]
                true_sizes = [comparison.true_sizes(own.region)[0] for own in labelled]
                return _tensor([(own.size.low, own.size.high) for own in labelled]), _tensor(true_sizes)
        if maps.probabilities is None or maps.probabilities.dense is None:
            raise InputError(f"{type(self.metric_fn).__name__} needs a probability for each structure of the label.")
        dense, classes = maps.probabilities.dense, maps.true_classes
        if isinstance(self.metric_fn, cumulative.ProbabilityMetric):
            return dense, classes
        is_one_hot = maps.probabilities.activation == "sigmoid"
        return dense, (classes if is_one_hot else torch.cat([classes == k for k in range(len(dense))])).float()


def _tensor(values: list) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)

"""Our metrics as Ignite handlers."""

from typing import Any

import torch
from monai.handlers import IgniteMetricHandler
from monai.metrics import CumulativeIterationMetric

from monai_uq.base.errors import InputError
from monai_uq.metrics import cumulative
from monai_uq.transforms.items import result_of


class UncertaintyMetric(IgniteMetricHandler):
    """Feed a metric from an evaluator's decollated items, as its ``key_val_metric`` or among ``additional_metrics``.

    The items need the maps, and "label" as class indices.

    Args:
        metric: one of ours; or any of MONAI's that takes probabilities and one-hot labels, as
            ``CalibrationErrorMetric`` does.
    """

    def __init__(self, metric: CumulativeIterationMetric) -> None:
        super().__init__(metric, output_transform=self._inputs_of_batch)

    def iteration_completed(self, engine: Any) -> None:
        self.update(self._inputs_of_batch(engine.state.output))

    def _inputs_of_batch(self, items: list[dict[Any, Any]]) -> Any:
        return tuple(zip(*(self._inputs(result_of(item)) for item in items), strict=True))

    def _inputs(self, result: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if len(result.comparisons) != 1:
            raise InputError("UncertaintyMetric needs one label a case. For several raters, use monai-uq evaluate.")
        case = result.comparisons[0]
        match self.metric_fn:
            case cumulative.ProbabilityMetric():
                return case.probabilities, case.true_classes
            case cumulative.ErrorDetectionMetric():
                return torch.cat([case.labels, case.variance]), case.true_labels
            case cumulative.FilteredDiceMetric():
                return case.labels_and_doubt, case.true_labels_near_foreground
            case cumulative.RiskCoverageMetric():
                return _tensor([result.row["confidence"]]), _tensor([1 - case.mean_dice])
            case cumulative.IntervalCoverageMetric() | cumulative.IntervalWidthMetric():
                return _tensor([result.intervals[value] for value in case.true_sizes]), _tensor(
                    [*case.true_sizes.values()]
                )
        if result.prediction.activation == "sigmoid":
            return case.probabilities, case.true_classes.float()
        return case.probabilities, torch.cat([case.true_classes == k for k in range(len(case.probabilities))]).float()


def _tensor(values: list) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)

"""Our metrics as Ignite handlers."""

from typing import Any

import torch
from monai.handlers import IgniteMetricHandler
from monai.metrics import CumulativeIterationMetric

from monai_uq.handlers.labelled import LabelledItem
from monai_uq.metrics import cumulative
from monai_uq.transforms.measures import measured_last


class UncertaintyMetric(IgniteMetricHandler):
    """Feed a metric from an evaluator's decollated items, as its ``key_val_metric`` or among ``additional_metrics``.

    The items need the maps, "label" as class indices and, for cases and volumes, :class:`MeasureCased`.

    Args:
        metric: one of ours; or any of MONAI's that takes probabilities and one-hot labels, as
            ``CalibrationErrorMetric`` does.
    """

    def __init__(self, metric: CumulativeIterationMetric) -> None:
        super().__init__(metric, output_transform=self._inputs_of_batch)

    def iteration_completed(self, engine: Any) -> None:
        self.update(self._inputs_of_batch(engine.state.output))

    def _inputs_of_batch(self, items: list[dict[str, Any]]) -> Any:
        return tuple(zip(*(self._inputs(LabelledItem(measured_last(item))) for item in items), strict=True))

    def _inputs(self, case: LabelledItem) -> tuple[torch.Tensor, torch.Tensor]:
        match self.metric_fn:
            case cumulative.ProbabilityMetric():
                return case.probabilities, case.truth
            case cumulative.ErrorDetectionMetric():
                return case.labels_and_variance, case.truth
            case cumulative.FilteredDiceMetric():
                return case.labels_and_doubt, case.truth_near_foreground
            case cumulative.RiskCoverageMetric():
                return _tensor([case.item["row"]["confidence"]]), _tensor([1 - case.mean_dice])
            case cumulative.IntervalCoverageMetric() | cumulative.IntervalWidthMetric():
                volumes = _tensor(list(case.volumes.values()))
                return volumes[:, 1:3], volumes[:, 3]
        classes = range(len(case.probabilities)) if len(case.probabilities) > 1 else [1]
        return case.probabilities, torch.cat([case.truth == k for k in classes]).float()


def _tensor(values: list) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)

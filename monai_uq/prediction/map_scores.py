"""A prediction's probabilities and variance maps beside one rater's truth."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import combinations

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import KIND_KEY
from monai_uq.metrics import probabilities as measures
from monai_uq.metrics.cumulative import FilteredDiceMetric
from monai_uq.metrics.error_detection import compute_error_auroc, near_foreground
from monai_uq.prediction.maps import REDUCTION_KEY
from monai_uq.prediction.prediction import VARIANCES, Prediction
from monai_uq.uncertainty.moments import total_variance
from monai_uq.uncertainty.result import Reduction, first_counted_class

# Voxels farther than this from any foreground are certain and right, and would flatter every measure.
MARGIN = 2


class MapScores:
    """The scores of a prediction's maps, on their own grid. Structures without a truth are left out.

    Args:
        truth: the flat indices of each label value.

    Attributes:
        probabilities: the prediction's, or None unless the truth has exactly its structures.
        variances: those of the two maps that it has, by name.
    """

    def __init__(self, prediction: Prediction, truth: Mapping[int, np.ndarray]) -> None:
        self.prediction, self.truth = prediction, truth
        self.probabilities = prediction.probabilities if list(self.truth) == prediction.values else None
        self.variances = {name: map_ for name in VARIANCES if (map_ := prediction.map(name)) is not None}

    def scores(self) -> dict[str, float]:
        """Return the columns of ``scores.csv`` that its maps allow."""
        scores = {}
        if self.variances:
            labels, true_labels = self.labels[0].numpy(), self.true_labels[0].numpy()
            scores["error_auroc"] = compute_error_auroc(self.variance[0].numpy(), labels, true_labels, MARGIN)
        if self.probabilities:
            near = (*self._near_foreground, self.probabilities.activation)
            scores |= {"brier": measures.brier_score(*near), "nll": measures.negative_log_likelihood(*near)}
            scores["ece"] = measures.expected_calibration_error(self.reliability)
        if self.probabilities and not self.prediction.structures_overlap:
            filtered = FilteredDiceMetric()([self.labels_and_doubt], [self.true_labels_near_foreground])
            scores["filtered_dice_score"] = torch.as_tensor(filtered)[0, 0].item()
        return scores

    @cached_property
    def reliability(self) -> np.ndarray:
        """(S, 3, bins): for each structure the sums of probability, truth and voxels. It needs probabilities."""
        assert self.probabilities
        return measures.reliability_bins(*self._near_foreground, self.probabilities.activation)

    @cached_property
    def labels(self) -> torch.Tensor:
        """(1, *spatial): each predicted structure's place from 1 or, if they overlap, a code for each set of them."""
        found = {region.value: region.voxels for region in self.prediction.regions}
        return self._coded([found.get(value, np.zeros(0, dtype=np.int64)) for value in self.truth])

    @cached_property
    def true_labels(self) -> torch.Tensor:
        """The truth in the form of the labels."""
        return self._coded(list(self.truth.values()))

    @cached_property
    def true_classes(self) -> torch.Tensor:
        """The truth as the probabilities need it: class indices (1, *spatial), or for a sigmoid one mask a channel."""
        if self.probabilities and self.probabilities.activation == "softmax":
            return self.true_labels
        return torch.cat([self._coded([voxels]) for voxels in self.truth.values()]).to(torch.uint8)

    @cached_property
    def variance(self) -> torch.Tensor:
        """The total variance (1, *spatial)."""
        first, *others = map(_summed, self.variances.values())
        return sum(others, start=first)[None]

    @property
    def labels_and_doubt(self) -> torch.Tensor:
        """The labels, above the total variance as a share of the most that it can be. It needs probabilities."""
        assert self.probabilities
        count = self.probabilities.num_classes
        even_odds = torch.full((1, count, 1), 1 / max(count, 2))
        most = total_variance(even_odds, self.probabilities.activation, self.reduction).sum()
        if self.is_of_logits:
            # The variance of logits has no bound but its own.
            most = self.variance.max().clamp(min=1e-12)
        return torch.cat([self.labels, (self.variance / most).clamp(max=1)])

    @property
    def true_labels_near_foreground(self) -> torch.Tensor:
        """The true labels, with -1 beyond the margin of the predicted and the true foreground."""
        foreground = ((self.labels != 0) | (self.true_labels != 0))[0].numpy()
        return self.true_labels.where(torch.from_numpy(near_foreground(foreground, MARGIN)), -1)

    @property
    def reduction(self) -> Reduction:
        return self.variances["aleatoric"].meta.get(REDUCTION_KEY, "summary")

    @property
    def is_of_logits(self) -> bool:
        return self.variances["aleatoric"].meta[KIND_KEY] == "logit_variance"

    @cached_property
    def _near_foreground(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The probabilities and the 0/1 truth, each (K, N), of the voxels that are scored."""
        assert self.probabilities
        near = near_foreground(self.probabilities.foreground() | (self.true_labels[0] != 0).numpy(), MARGIN)
        stated, voxels = self.probabilities.at_voxels(np.flatnonzero(near))
        true = self.true_classes.flatten(1)[:, voxels]
        return measures.counted_voxels(stated, true, self.probabilities.activation, None)

    def _coded(self, structures: Sequence[np.ndarray]) -> torch.Tensor:
        codes = np.zeros(math.prod(self.prediction.shape), dtype=np.int64)
        for place, voxels in enumerate(structures, start=1):
            # Wrapping round, with many structures on one voxel, does no harm: codes are only compared.
            earlier = codes[voxels] * (len(structures) + 1) if self.prediction.structures_overlap else 0
            codes[voxels] = earlier + place
        return torch.from_numpy(codes).view(1, *self.prediction.shape)


def variance_against_raters(raters: Sequence[MapScores]) -> dict[str, float]:
    """Near any outline, correlate each variance map with the variance between the raters, and sum all three."""
    first = raters[0]
    if first.probabilities is None or not all(rater.probabilities for rater in raters):
        return {}
    marked = torch.cat([first.labels, *(rater.true_labels for rater in raters)]).any(dim=0)
    near = torch.from_numpy(near_foreground(marked.numpy(), MARGIN))
    # The share of the pairs of raters who differ is an unbiased estimate of the variance summed over the classes.
    between = _mean(
        (one != other).sum(dim=0) for one, other in combinations((own.true_classes[:, near] for own in raters), 2)
    )
    activation, num_classes = first.probabilities.activation, first.probabilities.num_classes
    if activation == "sigmoid" or first_counted_class(num_classes, activation, first.reduction):
        # The maps then count only the foreground's half of it.
        between = between / 2
    scores = {}
    for name, map_ in first.variances.items():
        variance = _summed(map_)[near].double()
        is_defined = len(between) > 1 and variance.std() > 0 and between.std() > 0
        scores[f"{name}_rater_correlation"] = float(np.corrcoef(variance, between)[0, 1]) if is_defined else math.nan
        if not first.is_of_logits:
            scores[f"{name}_sum"] = float(variance.sum())
    return scores | {"rater_variance_sum": float(between.sum())}


def _summed(map_: MetaTensor) -> torch.Tensor:
    return without_metadata(map_).sum(dim=0)


def _mean(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(tensors)).double().mean(dim=0)

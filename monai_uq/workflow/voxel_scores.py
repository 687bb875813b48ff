"""A prediction that labels voxels, beside its truth."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.calibration.temperature import loss_by_temperature
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.images import source_of
from monai_uq.io.runs import KIND_KEY
from monai_uq.metrics import probabilities
from monai_uq.metrics.cumulative import FilteredDiceMetric
from monai_uq.metrics.distances import outline_scores_on
from monai_uq.metrics.error_detection import compute_error_auroc, near_foreground
from monai_uq.metrics.overlap import dice_of_indices, mean_of_defined
from monai_uq.prediction.maps import REDUCTION_KEY
from monai_uq.prediction.truth import TrueVoxels
from monai_uq.prediction.voxels import VARIANCES, VoxelPrediction
from monai_uq.uncertainty.moments import total_variance

# Voxels farther than this from any foreground are certain and right, and would flatter every measure.
MARGIN = 2
# Of a prediction that keeps only its top classes, the probabilities of so many random voxels are scored.
_MAX_SCORED = 300_000


class Comparison:
    """All is on the grid of the prediction's maps. Structures without a truth are left out.

    Args:
        maps: gives the calibrated map of a name, or None.
        surface_tolerance: of the surface Dice.
        temperature: that of the calibrated maps.
    """

    def __init__(
        self,
        prediction: VoxelPrediction,
        truth: TrueVoxels,
        maps: Callable[[str], MetaTensor | None],
        surface_tolerance: float,
        temperature: float = 1,
    ) -> None:
        self.prediction, self.truth, self.maps, self.surface_tolerance = prediction, truth, maps, surface_tolerance
        self.temperature = temperature
        self.shape = tuple(prediction.frame.shape[1:])
        found = {structure.value: structure for structure in prediction.structures}
        nothing = np.zeros(0, dtype=np.int64)
        self.predicted = {
            value: prediction.voxels_in_frame(found[value]) if value in found else nothing for value in truth
        }
        self.true_sizes = {value: len(voxels) * prediction.frame_voxel_size for value, voxels in truth.items()}
        self.dices = {value: dice_of_indices(self.predicted[value], voxels) for value, voxels in truth.items()}
        self.mean_dice = mean_of_defined(self.dices.values())
        self.can_score_probabilities = prediction.has_probabilities and list(truth) == list(found)

    @cached_property
    def structure_scores(self) -> dict[int, dict[str, float]]:
        grid = self.prediction.grid
        # Maps that were never put back have voxels of another size.
        zoom = (
            (self.prediction.frame_voxel_size / grid.voxel_size) if self.shape != grid.shape[: len(self.shape)] else 1
        )
        spacing = grid.spacing if zoom == 1 else np.asarray(self.prediction.frame.pixdim)
        return {
            value: {"dice": self.dices[value]}
            | outline_scores_on(
                self.predicted[value], voxels, self.shape, spacing, grid.measured_axes > 0, self.surface_tolerance
            )
            for value, voxels in self.truth.items()
        }

    def scores(self) -> dict[str, float]:
        """The columns of ``scores.csv`` that its maps allow."""
        scores = {"mean_dice": self.mean_dice}
        for name in next(iter(self.structure_scores.values())):
            scores |= {f"{name}_{value}": own[name] for value, own in self.structure_scores.items()}
        if self.variance is not None:
            labels, true_labels = self.labels[0].numpy(), self.true_labels[0].numpy()
            scores["error_auroc"] = compute_error_auroc(self.variance[0].numpy(), labels, true_labels, MARGIN)
        if self.can_score_probabilities:
            near = (*self._near_foreground, self.prediction.activation)
            scores |= {"brier": probabilities.brier_score(*near), "nll": probabilities.negative_log_likelihood(*near)}
            scores["ece"] = probabilities.expected_calibration_error(probabilities.reliability_bins(*near))
        if self.can_score_probabilities and not self.prediction.structures_overlap:
            filtered: Any = FilteredDiceMetric()([self.labels_and_doubt], [self.true_labels_near_foreground])
            scores["filtered_dice_score"] = filtered[0, 0].item()
        return scores

    def review_entry(self) -> dict[str, Any]:
        entry = {"dice": self.mean_dice, "true_sizes": {str(value): size for value, size in self.true_sizes.items()}}
        if self.can_score_probabilities:
            entry["reliability"] = probabilities.reliability_bins(
                *self._near_foreground, self.prediction.activation
            ).tolist()
        return entry

    @cached_property
    def labels(self) -> torch.Tensor:
        """(1, *spatial) of the prediction: each structure's place from 1 or, if they overlap, a code for each set."""
        return self._coded(self.predicted)

    @cached_property
    def true_labels(self) -> torch.Tensor:
        return self._coded(self.truth)

    @property
    def probabilities(self) -> torch.Tensor:
        map_ = self.maps("prob")
        if map_ is None:
            raise InputError(
                f"{source_of(self.prediction.image)}: has no map of probabilities for a metric of your own. A large "
                "scan of many classes keeps only the likeliest. Leave the metric out, or crop the scan."
            )
        return without_metadata(map_).cpu()

    def losses_by_temperature(self) -> list[float]:
        """Of an uncalibrated prediction, for the fit of a temperature."""
        if self.prediction.top_classes is None:
            return loss_by_temperature(self.probabilities, self.true_classes, self.prediction.activation)
        voxels, weight = _some_of(np.arange(math.prod(self.shape)))
        classes = self.true_classes.flatten()[voxels]
        return [weight * loss for loss in loss_by_temperature(self._probabilities_at(voxels), classes, "softmax")]

    @cached_property
    def true_classes(self) -> torch.Tensor:
        """To go with the probabilities: class indices (1, *spatial), or for a sigmoid one mask a channel."""
        if self.prediction.activation == "softmax":
            return self.true_labels
        return torch.cat([self._coded({value: voxels}) for value, voxels in self.truth.items()]).to(torch.uint8)

    @cached_property
    def variance(self) -> torch.Tensor | None:
        """The total, (1, *spatial)."""
        parts = [
            without_metadata(map_).sum(dim=0, keepdim=True).cpu()
            for map_ in map(self.maps, VARIANCES)
            if map_ is not None
        ]
        return sum(parts[1:], start=parts[0]) if parts else None

    @property
    def labels_and_doubt(self) -> torch.Tensor:
        """The doubt is the total variance over the most that it can be. That of logits has no bound but its own."""
        variance: Any = self.variance
        meta, count = self.maps("aleatoric").meta, self._num_classes  # type: ignore[union-attr]
        even_odds = torch.full((1, count, 1), 1 / max(count, 2))
        most = total_variance(even_odds, self.prediction.activation, meta.get(REDUCTION_KEY, "summary")).sum()
        if meta[KIND_KEY] == "logit_variance":
            most = variance.max().clamp(min=1e-12)
        return torch.cat([self.labels, (variance / most).clamp(max=1)])

    @property
    def true_labels_near_foreground(self) -> torch.Tensor:
        """-1 beyond the margin of the predicted and the true foreground."""
        foreground = ((self.labels != 0) | (self.true_labels != 0))[0].numpy()
        return self.true_labels.where(torch.from_numpy(near_foreground(foreground, MARGIN)), -1)

    @cached_property
    def _near_foreground(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.prediction.top_classes is None:
            return probabilities.counted_voxels(
                self.probabilities, self.true_classes, self.prediction.activation, MARGIN
            )
        voxels, _ = _some_of(np.flatnonzero(self.true_labels_near_foreground >= 0))
        classes = self.true_classes.flatten()[None, voxels]
        return probabilities.counted_voxels(self._probabilities_at(voxels), classes, "softmax", None)

    @property
    def _num_classes(self) -> int:
        return len(self.prediction.structures) + (self.prediction.activation == "softmax")

    def _probabilities_at(self, voxels: torch.Tensor) -> torch.Tensor:
        """(K, n) and calibrated, of a prediction that keeps only its top classes."""
        top: Any = self.prediction.top_classes
        return (top.dense_logarithms(voxels) / self.temperature).softmax(dim=1).T

    def _coded(self, structures: TrueVoxels) -> torch.Tensor:
        codes = np.zeros(math.prod(self.shape), dtype=np.int64)
        for place, voxels in enumerate(structures.values(), start=1):
            # Wrapping round, with many structures on one voxel, does no harm: codes are only compared.
            earlier = codes[voxels] * (len(structures) + 1) if self.prediction.structures_overlap else 0
            codes[voxels] = earlier + place
        return torch.from_numpy(codes).view(1, *self.shape)


def _some_of(voxels: np.ndarray) -> tuple[torch.Tensor, float]:
    """A random few, and for how many each of them stands."""
    chosen = np.random.default_rng(0).choice(voxels, min(len(voxels), _MAX_SCORED), replace=False)
    return torch.from_numpy(chosen), len(voxels) / max(len(chosen), 1)

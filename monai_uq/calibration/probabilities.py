"""The temperature of the probabilities, and the length over which the errors of outlines are alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
import torch
from scipy.interpolate import CubicSpline
from typing_extensions import Self

from monai_uq.calibration.fit import Cohort, Fit, LabelledCase
from monai_uq.calibration.outlines import fit_length, loss_by_length
from monai_uq.prediction.prediction import Prediction
from monai_uq.uncertainty.activation import Activation

_TEMPERATURES = np.geomspace(0.25, 4, 17)
_VOXELS_A_STRATUM = 20_000
# Float32 cannot tell a smaller distance from 1.
_FLOOR = 1e-7
_Positive = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class ProbabilityNote:
    """One case's losses under each temperature, and under each temperature and length. Either may be empty."""

    by_temperature: list[float]
    by_length: list[list[float]]


@dataclass(frozen=True)
class ProbabilityFit(Fit[ProbabilityNote]):
    """Neither of its two numbers changes a label.

    Attributes:
        temperature: divides the logits of the mean probability.
        outline_length: in mm or pixels. None is each structure's radius.
    """

    temperature: _Positive = 1.0
    outline_length: _Positive | None = None

    @staticmethod
    def note(labelled: LabelledCase) -> ProbabilityNote:
        prediction, comparison, by_temperature, by_length = labelled.prediction, labelled.comparison, [], []
        for rater in comparison.of_maps:
            if rater.probabilities:
                stated, voxels = rater.probabilities.at_voxels()
                losses = loss_by_temperature(
                    stated, rater.true_classes.flatten(1)[:, voxels], rater.probabilities.activation
                )
                by_temperature.append(np.multiply(losses, np.prod(prediction.shape) / stated.shape[1]))
        boxed, rng = prediction.boxed_probabilities(), np.random.default_rng(prediction.report_id)
        for region in prediction.regions:
            if region.value in boxed and (sizes := list(map(len, comparison.true_voxels(region)))):
                by_length.append(loss_by_length(boxed[region.value], prediction.grid.spacing_or_pixels, sizes, rng))
        return ProbabilityNote(
            np.mean(by_temperature, axis=0).tolist() if by_temperature else [],
            np.sum(by_length, axis=0).tolist() if by_length else [],
        )

    @classmethod
    def fit(cls, notes: Sequence[ProbabilityNote], cohort: Cohort) -> Self:
        by_temperature = [note.by_temperature for note in notes if note.by_temperature]
        by_length = [note.by_length for note in notes if note.by_length]
        temperature = fit_temperature(by_temperature) if by_temperature else 1.0
        return cls(temperature, fit_length(by_length, temperature) if by_length else None)

    def apply(self, prediction: Prediction) -> Prediction:
        return prediction.tempered(self.temperature, self.outline_length)


def loss_by_temperature(probabilities: torch.Tensor, classes: torch.Tensor, activation: Activation) -> list[float]:
    """Return a case's summed negative log-likelihood at a row of temperatures, for :func:`fit_temperature`.

    Args:
        classes: the true class indices (1, *spatial), or for sigmoid a 0/1 mask a channel.
    """
    if activation == "sigmoid":
        probabilities = torch.stack([1 - probabilities, probabilities])
    probabilities, classes = probabilities.flatten(1), classes.reshape(1, -1).long()
    easy, losses = probabilities.gather(0, classes)[0] > 0.99, np.zeros(len(_TEMPERATURES))
    # The few hard voxels carry most of the loss, so they are sampled apart from the rest.
    for stratum in (easy.nonzero()[:, 0], (~easy).nonzero()[:, 0]):
        chosen = stratum[np.random.default_rng(0).choice(len(stratum), min(len(stratum), _VOXELS_A_STRATUM), False)]
        logits = probabilities[:, chosen].double().clamp(min=_FLOOR).log()
        for index, temperature in enumerate(_TEMPERATURES):
            loss = -(logits / temperature).log_softmax(dim=0).gather(0, classes[:, chosen]).sum()
            losses[index] += float(loss) * len(stratum) / max(len(chosen), 1)
    return losses.tolist()


def fit_temperature(losses: list[list[float]]) -> float:
    """Return the temperature from 0.25 to 4 under which the labels of all cases are likeliest."""
    candidates = np.geomspace(0.25, 4, 1601)
    curve = CubicSpline(np.log(_TEMPERATURES), np.sum(losses, axis=0))
    return float(candidates[curve(np.log(candidates)).argmin()])

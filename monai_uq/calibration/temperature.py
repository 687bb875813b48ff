"""Temperature scaling of the mean probability (K, *spatial). It changes no label."""

from collections.abc import Mapping

import numpy as np
import torch
from monai.data import MetaTensor
from scipy.interpolate import CubicSpline

from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import KIND_KEY
from monai_uq.prediction.maps import REDUCTION_KEY, tagged
from monai_uq.prediction.voxels import ENTROPIES, VARIANCES, VoxelPrediction
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.moments import entropy, total_variance

_TEMPERATURES = np.geomspace(0.25, 4, 17)
_VOXELS_A_STRATUM = 20_000
# Float32 cannot tell a smaller distance from 1.
_FLOOR = 1e-7


def scale_temperature(probabilities: torch.Tensor, activation: Activation, temperature: float) -> torch.Tensor:
    powers = probabilities ** (1 / temperature)
    if activation == "sigmoid":
        return powers / (powers + (1 - probabilities) ** (1 / temperature))
    return powers / powers.sum(dim=0, keepdim=True)


def scale_prediction(prediction: VoxelPrediction, temperature: float) -> dict[str, MetaTensor]:
    """Those of its maps that a temperature changes."""
    maps = {name: map_ for name in ("prob", *VARIANCES, *ENTROPIES) if (map_ := prediction.map(name)) is not None}
    if prediction.top_classes is None:
        return scale_maps(maps, temperature)
    totals = [prediction.top_classes.total_variance(one).view(prediction.frame.shape) for one in (1, temperature)]
    return _stretched(maps, list(VARIANCES), *totals)


def scale_maps(maps: Mapping[str, MetaTensor], temperature: float) -> dict[str, MetaTensor]:
    """The "prob" of ``maps`` under a temperature. Its variances and entropies follow, and keep their two shares."""
    before, activation = without_metadata(maps["prob"]), maps["prob"].meta[KIND_KEY]
    after = scale_temperature(before, activation, temperature)
    scaled = {"prob": tagged(after, maps["prob"], activation)}
    variances = [name for name in VARIANCES if name in maps and maps[name].meta[KIND_KEY] == "variance"]
    if variances:
        reduction = maps[variances[0]].meta.get(REDUCTION_KEY, "summary")
        totals = [total_variance(probabilities[None], activation, reduction)[0] for probabilities in (before, after)]
        scaled |= _stretched(maps, variances, *totals)
    entropies = [name for name in ENTROPIES if name in maps]
    if entropies:
        totals = [entropy(probabilities[None], activation)[0] for probabilities in (before, after)]
        scaled |= _stretched(maps, entropies, *totals)
    return scaled


def _stretched(
    maps: Mapping[str, MetaTensor], names: list[str], before: torch.Tensor, after: torch.Tensor
) -> dict[str, MetaTensor]:
    factor = (after / before).where(before > 0, 1)
    return {name: tagged(without_metadata(maps[name]) * factor, maps[name], "variance") for name in names}


def loss_by_temperature(probabilities: torch.Tensor, classes: torch.Tensor, activation: Activation) -> list[float]:
    """One case's summed negative log-likelihood at a fixed row of temperatures, for :func:`fit_temperature`.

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
    """The temperature from 0.25 to 4 under which the labels of all cases are likeliest."""
    candidates = np.geomspace(0.25, 4, 1601)
    curve = CubicSpline(np.log(_TEMPERATURES), np.sum(losses, axis=0))
    return float(candidates[curve(np.log(candidates)).argmin()])

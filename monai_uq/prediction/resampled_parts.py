"""Keeping the decompositions true on another grid.

An interpolated probability is less certain than its neighbours, so its total variance exceeds their interpolated
one. As between windows, the total follows from the mean, and the aleatoric part is what the epistemic part leaves.
"""

import torch

from monai_uq.inferers.windows import plain
from monai_uq.prediction.way_back import WayBack
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.moments import entropy, total_variance
from monai_uq.uncertainty.result import Reduction

# The probabilities of a hundred classes would not fit in memory on the input's grid.
_CLASSES_AT_ONCE = 8


def moved_total_variance(
    probabilities: torch.Tensor, activation: Activation, reduction: Reduction, way_back: WayBack
) -> torch.Tensor:
    """On the input's grid, in the form of ``reduction``, of probabilities (K, *spatial) on the network's."""
    if reduction == "diagonal" or len(probabilities) <= _CLASSES_AT_ONCE:
        return total_variance(plain(way_back.move(probabilities, activation))[None], activation, reduction)[0]
    total = foreground = torch.zeros(())
    for part in plain(probabilities)[int(activation == "softmax") :].split(_CLASSES_AT_ONCE):
        moved = plain(way_back.move(part, "sigmoid"))
        total = total + (moved * (1 - moved)).sum(dim=0, keepdim=True)
        foreground = foreground + moved.sum(dim=0, keepdim=True)
    return total + foreground.clamp(max=1) * (1 - foreground).clamp(min=0) if activation == "softmax" else total


def total_entropy(probabilities: torch.Tensor, activation: Activation) -> torch.Tensor:
    return entropy(plain(probabilities)[None], activation)[0]


def split_total(total: torch.Tensor, epistemic: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The aleatoric and the epistemic part, which add up to ``total``."""
    epistemic = torch.minimum(plain(epistemic), total)
    return total - epistemic, epistemic

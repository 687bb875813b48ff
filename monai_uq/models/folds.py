"""Loading the folds that one weights file carries, and sharing one network's samples among them."""

import copy
from collections.abc import Callable

from monai.config import PathLike
from torch import nn

from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.inferers.short_axis import ShortAxisInferer
from monai_uq.inferers.surface import SurfaceInferer
from monai_uq.training.weights import Folds, apply_weights, other_folds, read_weights

# The dropout samples of one network that make a variance.
_FEWEST_SAMPLES = 2


def load_folds(network: nn.Module, path: PathLike) -> nn.Module:
    """Load a weights file into ``network``, and return that, or the ensemble of all folds if the file carries more."""
    first = read_weights(path)
    members = [apply_weights(network, first, path)]
    members += [copy.deepcopy(network) for _ in other_folds(first)]
    for member, weights in zip(members[1:], other_folds(first), strict=True):
        member.load_state_dict(weights)
    return Folds(members) if members[1:] else network


def samples_of_all_folds(num_samples: int, num_folds: int) -> int:
    """Return the number nearest to ``num_samples`` that so many folds can share equally. 1 stands for no dropout."""
    return num_folds * max(_FEWEST_SAMPLES, round(num_samples / num_folds)) if num_samples > 1 else 1


def share_samples(folds: Folds, inferer: Callable) -> tuple[Folds, Callable]:
    """Return the folds to use, and an inferer that draws each one's share of the dropout samples of ``inferer``.

    Too few samples for all folds are drawn from the first few. Any other source of samples takes the first alone.
    """
    shared = copy.copy(inferer)
    if isinstance(shared, ShortAxisInferer):
        shared.inferer = copy.copy(shared.inferer)
    sampler = shared.inferer if isinstance(shared, ShortAxisInferer) else shared
    if not (isinstance(sampler, SurfaceInferer) or (isinstance(sampler, SamplingInferer) and not sampler.augmentation)):
        return Folds([folds[0]]), inferer
    if sampler.num_samples == 1:
        return folds, inferer
    used = list(folds)[: sampler.num_samples // _FEWEST_SAMPLES]
    sampler.num_samples = samples_of_all_folds(sampler.num_samples, len(used)) // len(used)
    return Folds(used), shared

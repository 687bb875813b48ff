"""Monte Carlo dropout as a MONAI inferer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from monai_uq.base.errors import InputError
from monai_uq.base.settings import is_on
from monai_uq.inferers.dropout import explain_no_dropout, require_switchable
from monai_uq.inferers.dropout_switch import DropoutSwitch, dropout_on
from monai_uq.inferers.masks import StratifiedMasks
from monai_uq.inferers.network_state import Network
from monai_uq.inferers.sampling import SamplingInferer, require_several
from monai_uq.inferers.views import Augmentation
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.result import Reduction

NUM_SAMPLES = 10


class MCDropoutInferer(SamplingInferer):
    """Predict with dropout switched on, and split the uncertainty into its aleatoric and epistemic parts.

    Only dropout is switched on. The network and the global random state are left as they were found.
    Memory does not depend on ``num_samples``. Sliding windows are sampled one by one, so their overlap
    does not change the variance. Given a list of networks, it samples each and pools the samples.

    Args:
        num_samples: number of passes through each network, T.
        inferer: how one prediction is made, such as a ``SlidingWindowInferer``. By default one plain pass.
        activation: "softmax" for classes that exclude each other, "sigmoid" for independent channels. If it is not
            stated, the maps are a softmax's, and the returned logits give your label under either.
        seed: makes every call draw the same masks. With None, each call draws new ones.
        entropy: also give predictive entropy, expected entropy and mutual information.
        from_logits: False if the network gives probabilities. The default expects logits, and objects if
            they look like probabilities. True takes them as logits unchecked.
        output_key: which output to use, if the network returns a tuple, list or dict.
        augmentation: also gives each pass another view of the image.
        added_dropout: rate of dropout to add to a network that was trained without, at its idle dropout layers
            or else after its activations. The maps then show sensitivity to that noise, and say so in ``source``.
        reduction: "summary" or "trace" keeps one variance a voxel in place of one a class, which bounds the memory.
        sample_batch_size: the samples that share one pass. By default it is fitted to the size of the windows.
        tolerance: makes sampling adaptive. Each window first gets one pass without dropout. If no predictive
            variance in it reaches this, it keeps that pass, and its epistemic variance is estimated. 0.08 is measured.
        stratified: drop each unit in its fair share of the samples, which about halves the samples that are needed.
            Each mask has dropout's own distribution either way. False draws them independently, as in the paper.

    Example:
        >>> inferer = MCDropoutInferer(10, SlidingWindowInferer(32), seed=0)
        >>> result = inferer.predict(torch.randn(1, 1, 16, 16, 16), network)
    """

    def __init__(
        self,
        num_samples: int = NUM_SAMPLES,
        inferer: Callable | None = None,
        activation: Activation | None = None,
        seed: int | None = None,
        *,
        entropy: bool = False,
        from_logits: bool | None = None,
        output_key: int | str | None = None,
        augmentation: Augmentation | None = None,
        added_dropout: float | None = None,
        reduction: Reduction = "diagonal",
        sample_batch_size: int | None = None,
        tolerance: float | None = None,
        stratified: bool = True,
    ) -> None:
        shared = inferer, activation, seed, entropy, from_logits, output_key, reduction, sample_batch_size
        super().__init__(require_several(num_samples), *shared)
        if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 0.25):
            raise InputError(f"tolerance is {tolerance!r}, but must be at least 0 and below 0.25, or None.")
        self.tolerance = tolerance
        if added_dropout is not None and not 0 < added_dropout < 1:
            raise InputError(f"added_dropout is {added_dropout!r}, but must be a rate between 0 and 1, or None.")
        self.augmentation = augmentation
        self.added_dropout = added_dropout
        self.stratified = is_on(stratified)

    def sampling(self, num_members: int) -> dict[str, object]:
        return super().sampling(num_members) | {"masks": "stratified" if self.stratified else "independent"}

    def _dropout_on(self, members: Sequence[Network]) -> AbstractContextManager[DropoutSwitch]:
        masks = StratifiedMasks(self.num_samples, torch.initial_seed()) if self.stratified else None
        return dropout_on(members, self.added_dropout, masks)

    def _refuse_identical_samples(self, members: Sequence[Network]) -> None:
        raise explain_no_dropout(require_switchable(members[0]))

    def _sources(self) -> list[str]:
        return ["dropout" if self.added_dropout is None else f"added_dropout={self.added_dropout:g}"]

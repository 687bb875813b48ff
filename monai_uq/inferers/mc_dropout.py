"""Monte Carlo dropout as a MONAI inferer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from monai_uq.base.errors import InputError
from monai_uq.base.settings import is_on
from monai_uq.inferers.certainty import checked_tolerance
from monai_uq.inferers.dropout import drops_elements, explain_no_dropout, require_switchable
from monai_uq.inferers.dropout_switch import DropoutSwitch, dropout_on
from monai_uq.inferers.masks import StratifiedMasks
from monai_uq.inferers.network_state import Network
from monai_uq.inferers.sampling import SamplingInferer, require_several
from monai_uq.inferers.views import Augmentation
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.result import Reduction

NUM_SAMPLES = 10


class MCDropoutInferer(SamplingInferer):
    """Monte Carlo dropout inferer that splits the uncertainty into its aleatoric and epistemic parts.

    Only dropout is switched on, and the network and the global random state are left as they were found. Memory does
    not depend on ``num_samples``. Given a list of networks, it samples each and pools the samples.

    Args:
        num_samples: the passes through each network.
        inferer: how one prediction is made, such as a ``SlidingWindowInferer``.
        activation: "softmax" or "sigmoid". If none is stated, the maps are a softmax's, and the returned logits give
            your label under either.
        seed: makes every call draw the same masks.
        entropy: adds predictive entropy, expected entropy and mutual information.
        from_logits: False if the network gives probabilities. True skips the check for that.
        output_key: which of a network's several outputs is the prediction.
        augmentation: also gives each pass another view of the image.
        added_dropout: a rate of dropout to add to a network that was trained without.
        reduction: "summary" or "trace" keeps one variance a voxel in place of one a class.
        sample_batch_size: the samples that share one pass. By default it fits the windows.
        tolerance: makes sampling adaptive. A window gets no samples if its predictive variance without dropout stays
            below this, such as 0.08.
        stratified: drops each unit in its fair share of the samples. False draws independent masks, as in the paper.
        amp: lets a CPU use bfloat16 if a check shows that it costs less than the sampling noise.
        smooth_epistemic: lowers the epistemic map's noise with the help of neighbouring voxels. False gives equation 4
            exactly. By default it is on for one network with stratified element-wise dropout and no augmentation.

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
        amp: bool = True,
        smooth_epistemic: bool | None = None,
    ) -> None:
        shared = inferer, activation, seed, entropy, from_logits, output_key, reduction, sample_batch_size
        super().__init__(require_several(num_samples), *shared)
        self.tolerance = checked_tolerance(tolerance)
        if added_dropout is not None and not 0 < added_dropout < 1:
            raise InputError(f"added_dropout is {added_dropout!r}, but must be a rate between 0 and 1, or None.")
        self.augmentation = augmentation
        self.added_dropout = added_dropout
        self.stratified = is_on(stratified)
        self.amp = is_on(amp)
        self.smooth_epistemic = None if smooth_epistemic is None else is_on(smooth_epistemic)

    def sampling(self, num_members: int) -> dict[str, object]:
        return super().sampling(num_members) | {"masks": "stratified" if self.stratified else "independent"}

    def _dropout_on(self, members: Sequence[Network]) -> AbstractContextManager[DropoutSwitch]:
        masks = StratifiedMasks(self.num_samples, torch.initial_seed()) if self.stratified else None
        return dropout_on(members, self.added_dropout, masks)

    def _smooths(self, members: Sequence[Network]) -> bool:
        if self.smooth_epistemic is not None:
            return self.smooth_epistemic
        # Neighbours share the noise of a dropped channel, and what members or flips add to the variance is no noise.
        is_dropout_alone = len(members) == 1 and self.augmentation is None
        network, with_added = require_switchable(members[0]), self.added_dropout is not None
        return self.stratified and is_dropout_alone and drops_elements(network, with_added)

    def _refuse_identical_samples(self, members: Sequence[Network]) -> None:
        raise explain_no_dropout(require_switchable(members[0]))

    def _sources(self) -> list[str]:
        return ["dropout" if self.added_dropout is None else f"added_dropout={self.added_dropout:g}"]

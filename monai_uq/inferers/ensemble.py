"""An ensemble's members as the samples."""

from collections.abc import Callable, Sequence

from monai_uq.base.errors import SamplingError
from monai_uq.inferers.network_state import Network
from monai_uq.inferers.sampling import SamplingInferer
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.result import Reduction


class EnsembleInferer(SamplingInferer):
    """Deep ensemble inferer, which runs each of several networks once. The epistemic part is their disagreement.

    In place of the network, pass a list or an ``nn.ModuleList``, such as ``load_ensemble`` makes of a folder of
    checkpoints. The arguments are those of ``MCDropoutInferer``.

    Example:
        >>> folds = [UNet(3, 1, 3, channels=(4, 8), strides=(2,)) for _ in range(3)]
        >>> result = EnsembleInferer().predict(torch.randn(1, 1, 16, 16, 16), folds)
    """

    def __init__(
        self,
        inferer: Callable | None = None,
        activation: Activation | None = None,
        seed: int | None = None,
        *,
        entropy: bool = False,
        from_logits: bool | None = None,
        output_key: int | str | None = None,
        reduction: Reduction = "diagonal",
    ) -> None:
        super().__init__(1, inferer, activation, seed, entropy, from_logits, output_key, reduction)

    def _check_members(self, members: Sequence[Network]) -> None:
        super()._check_members(members)
        if len(members) < 2:
            raise SamplingError(
                "An ensemble needs two or more networks. Pass a list of them, or load_ensemble(network, folder)."
            )

    def _refuse_identical_samples(self, members: Sequence[Network]) -> None:
        raise SamplingError(
            f"All {len(members)} networks give identical outputs. Load each checkpoint into a network of its own, "
            "as load_ensemble does."
        )

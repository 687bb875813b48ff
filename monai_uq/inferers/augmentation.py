"""Test-time augmentation as a MONAI inferer."""

from collections.abc import Callable, Sequence

from monai_uq.base.errors import SamplingError
from monai_uq.inferers.network_state import Network
from monai_uq.inferers.sampling import SamplingInferer, require_several
from monai_uq.inferers.views import Augmentation
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.result import Reduction


class AugmentationInferer(SamplingInferer):
    """Test-time augmentation inferer, which samples flipped and mildly changed views. It needs no dropout.

    The epistemic part is the disagreement between views that should all give one answer.
    ``augmentation`` says which views; the other arguments are those of ``MCDropoutInferer``.

    Example:
        >>> views = Augmentation(flip_axes=[], noise=0.1)  # name the axes that training flipped
        >>> result = AugmentationInferer(8, augmentation=views).predict(torch.randn(1, 1, 16, 16, 16), network)
    """

    def __init__(
        self,
        num_samples: int = 8,
        inferer: Callable | None = None,
        activation: Activation | None = None,
        seed: int | None = None,
        *,
        entropy: bool = False,
        from_logits: bool | None = None,
        output_key: int | str | None = None,
        augmentation: Augmentation | None = None,
        reduction: Reduction = "diagonal",
        sample_batch_size: int | None = None,
    ) -> None:
        shared = inferer, activation, seed, entropy, from_logits, output_key, reduction, sample_batch_size
        super().__init__(require_several(num_samples), *shared)
        self.augmentation = augmentation or Augmentation()

    def _refuse_identical_samples(self, members: Sequence[Network]) -> None:
        raise SamplingError(
            "Every view gives the identical output. Check that the image is not blank, and give the "
            "Augmentation flip_axes, intensity or noise."
        )

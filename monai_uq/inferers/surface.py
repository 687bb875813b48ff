"""Predicting a Gaussian over a shape's vertices, with an epistemic part from dropout or an ensemble."""

import torch
from monai.inferers import Inferer
from torch import nn

from monai_uq.base.errors import InputError, SamplingError
from monai_uq.inferers.dropout_switch import dropout_on
from monai_uq.inferers.network_state import Network, Networks, as_members, evaluating, private_random_state
from monai_uq.inferers.passes import ForwardPasses
from monai_uq.inferers.views import View
from monai_uq.inferers.windows import without_metadata
from monai_uq.networks.surface_heads import find_surface_head
from monai_uq.shapes.gaussian import SurfaceResult, VertexGaussian


class SurfaceInferer(Inferer):
    """Monte Carlo dropout or ensemble inferer for networks with a surface head.

    The samples are combined by the law of total variance.

    The networks and the global random state are left as they were found.

    Args:
        num_samples: dropout passes through each network. 1 is one pass with dropout off.
        seed: makes every call draw the same masks.
    """

    def __init__(self, num_samples: int = 20, seed: int | None = None) -> None:
        if not isinstance(num_samples, int) or num_samples < 1:
            raise InputError(f"num_samples is {num_samples!r}, but must be a whole number of at least 1.")
        self.num_samples = num_samples
        self.seed = seed

    def __call__(
        self, inputs: torch.Tensor, network: Networks, *args: object, **kwargs: object
    ) -> dict[str, torch.Tensor]:
        """Return the result of :meth:`predict` as tensors that an engine can decollate."""
        return self.predict(inputs, network).to_tensors()

    @torch.no_grad()
    def predict(self, inputs: torch.Tensor, network: Networks) -> SurfaceResult:
        """Return the shapes in images (B, C, *spatial), in the units of the shape model."""
        gaussians = []
        for index, member in enumerate(as_members(network)):
            seed = None if self.seed is None else self.seed + index
            gaussians += self._sample(without_metadata(inputs), member, seed)
        return SurfaceResult.from_members(gaussians)

    def _sample(self, inputs: torch.Tensor, network: Network, seed: int | None) -> list[VertexGaussian]:
        if not isinstance(network, nn.Module):
            raise InputError(f"The network is a {type(network).__name__}. Pass the module that has the surface head.")
        head = find_surface_head(network)
        with private_random_state([network], seed), (dropout_on if self.num_samples > 1 else evaluating)([network]):
            passes = ForwardPasses([network], 1, None, lambda *_: None, any_batch=True)
            samples = passes.samples(inputs, lambda image, member: member(image), [View()] * self.num_samples)
            outputs = torch.stack([output for _, _, output in samples])
        if not outputs.isfinite().all():
            raise SamplingError("The network's output is not finite. Check the image's intensities and the weights.")
        if len(outputs) > 1 and (outputs == outputs[0]).all():
            raise SamplingError(
                f"All {len(outputs)} samples are identical: no dropout reaches the surface head. "
                "Train with dropout, or pass num_samples=1: an epistemic part then needs a list of networks."
            )
        return [head.distribution(output.float()) for output in outputs]

"""Objectives for surface heads. Each takes a head's output (B, P) and the true vertices (B, V, D)."""

import math
from collections.abc import Callable, Mapping

import torch
from monai.losses import DiceLoss
from torch import nn
from torch.distributions import MultivariateNormal, Normal
from torch.nn import functional

from monai_uq.base.errors import InputError
from monai_uq.networks.surface_heads import PPCASurfaceHead, SurfaceHead
from monai_uq.shapes.gaussian import VertexGaussian


class _HeadLoss:
    """A loss on a head's output. It is no module, so that the head's weights are not counted among its own."""

    def __init__(self, head: SurfaceHead) -> None:
        self.head = head

    def _predict(self, output: torch.Tensor, target: torch.Tensor) -> VertexGaussian:
        gaussian = self.head.distribution(output.as_subclass(torch.Tensor))
        if target.shape != gaussian.mean.shape:
            raise InputError(f"The true vertices have shape {tuple(target.shape)}, not {tuple(gaussian.mean.shape)}.")
        return gaussian


class VertexErrorLoss(_HeadLoss):
    """Mean squared vertex distance, for the baseline heads."""

    def __call__(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return (self._predict(output, target).mean - target).square().sum(dim=2).mean()


class MarginalLikelihoodLoss(_HeadLoss):
    """Exact negative log-likelihood for a ``PPCASurfaceHead``.

    It is that of equations 8 and 9 of Tóthová et al., in nats a coordinate.

    Args:
        head: the one that made the output.
        squared_error_weight: adds this much of :class:`VertexErrorLoss`. The likelihood alone neglects the mean
            of cases to which it has given a large variance.
        robust_above: a shape's loss grows only logarithmically above this, so that gross misses do not swamp the rest.
    """

    def __init__(self, head: SurfaceHead, squared_error_weight: float = 0, robust_above: float | None = None) -> None:
        super().__init__(head)
        self.squared_error_weight = squared_error_weight
        self.robust_above = robust_above

    def __call__(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        gaussian = self._predict(output, target)
        losses = -gaussian.log_prob(target) / target[0].numel()
        losses = losses + self.squared_error_weight * (gaussian.mean - target).square().sum(dim=2).mean(dim=1)
        if self.robust_above is not None:
            losses = losses.clamp(max=self.robust_above) + (losses - self.robust_above).relu().log1p()
        return losses.mean()


class PPCALowerBoundLoss(_HeadLoss):
    """Lower-bound loss of Tóthová et al. (equation 7).

    It is a sampled lower bound summed over the batch, plus the aggregate KL term.

    The aggregate is the batch's mixture with weights 1/N, which the paper's equation 18 leaves out. That
    changes the loss by a constant.

    Args:
        head: the one that made the output. The bound ignores any variance of the shift.
        kl_weight: the paper's lambda.
        num_draws: the paper's L.
    """

    head: PPCASurfaceHead

    def __init__(self, head: PPCASurfaceHead, kl_weight: float = 1e5, num_draws: int = 10) -> None:
        super().__init__(head)
        self.kl_weight = kl_weight
        self.num_draws = num_draws

    def __call__(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        noise = self._predict(output, target).noise
        mean, scale = self.head.latent(output)
        latent = MultivariateNormal(mean, scale_tril=scale, validate_args=False)
        draws = latent.rsample((self.num_draws,))
        coefficients = torch.cat([draws, self.head.shift(output).expand(self.num_draws, -1, -1)], dim=2)
        shapes = self.head.shape_model(coefficients.flatten(0, 1)).unflatten(0, draws.shape[:2])
        bound = Normal(shapes, noise.sqrt()[..., None], validate_args=False).log_prob(target).sum() / self.num_draws
        aggregate = latent.log_prob(draws[:, :, None]).logsumexp(dim=2) - math.log(len(mean))
        prior = Normal(0.0, 1.0, validate_args=False).log_prob(draws).sum(dim=2)
        return self.kl_weight * (aggregate - prior).mean() - bound


class SurfaceLoss(nn.Module):
    """Training loss of our surface bundles.

    It is a vertex loss where the shape is present, plus losses on the masks and the presence if the network predicts
    them.

    The input comes from ``surface_outputs``, and the target is the label of a ``ShapePatchDataset``.
    """

    def __init__(self, vertex_loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.vertex_loss = vertex_loss
        self.overlap = DiceLoss(sigmoid=True, batch=True, squared_pred=True)

    def forward(self, input: Mapping[str, torch.Tensor], target: Mapping[str, torch.Tensor]) -> torch.Tensor:
        known, present = ~target["presence"].isnan(), target["presence"] == 1
        loss = input["surface"][:0].sum()
        if present.any():
            loss = self.vertex_loss(input["surface"][present], target["vertices"][present])
        if "masks" in input:
            loss = loss + self.overlap(input["masks"], target["masks"])
            loss = loss + 3 * functional.binary_cross_entropy_with_logits(input["masks"], target["masks"])
        if "presence" in input and known.any():
            presence = functional.binary_cross_entropy_with_logits(input["presence"][known], target["presence"][known])
            loss = loss + 0.05 * presence
        return loss

"""Gaussians over all vertices of a shape, held as low rank plus diagonal."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.distributions import LowRankMultivariateNormal


@dataclass(frozen=True)
class VertexGaussian:
    """Low-rank Gaussians over the vertices of a batch of shapes.

    The covariance is ``factor @ factor.T + noise``, and is never built whole.

    Attributes:
        mean: (B, V, D).
        factor: (B, V, D, R): the ways in which the vertices move together.
        noise: (B, V): each vertex's own variance, the same in every direction.
    """

    mean: torch.Tensor
    factor: torch.Tensor
    noise: torch.Tensor

    def __getitem__(self, index: slice | torch.Tensor | np.ndarray | tuple[slice, slice]) -> "VertexGaussian":
        """Index the batch and vertex axes, as in ``gaussian[:, :50]``. Both axes must remain."""
        return VertexGaussian(self.mean[index], self.factor[index], self.noise[index])

    def scaled(self, length: float = 1.0, variance: float = 1.0) -> "VertexGaussian":
        """Return the Gaussians with all lengths times ``length``, and the covariance also times ``variance``."""
        spread = length * math.sqrt(variance)
        return VertexGaussian(self.mean * length, self.factor * spread, self.noise * spread**2)

    def vertex_covariance(self) -> torch.Tensor:
        """Return each vertex's own covariance, (B, V, D, D)."""
        identity = torch.eye(self.mean.shape[-1], dtype=self.mean.dtype, device=self.mean.device)
        return self.factor @ self.factor.mT + self.noise[..., None, None] * identity

    def std_along(self, directions: torch.Tensor) -> torch.Tensor:
        """Return each vertex's standard deviation (B, V) along its unit direction (B, V, D)."""
        return ((self.factor * directions[..., None]).sum(dim=2).square().sum(dim=-1) + self.noise).sqrt()

    def std_of_sum(self, weights: torch.Tensor) -> torch.Tensor:
        """Return the standard deviation (B,) of the sum of all coordinates times ``weights`` (B, V, D)."""
        shared = torch.einsum("bvdr,bvd->br", self.factor, weights).square().sum(dim=1)
        return (shared + (self.noise * weights.square().sum(dim=2)).sum(dim=1)).sqrt()

    def ellipses(self, radius: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each vertex's ellipse or ellipsoid at this Mahalanobis radius.

        Returns:
            Half-axes (B, V, D), longest first, and their directions as the columns of (B, V, D, D).
        """
        variances, directions = torch.linalg.eigh(self.vertex_covariance())
        return radius * variances.flip(-1).clamp(min=0).sqrt(), directions.flip(-1)

    def squared_radii(self, vertices: torch.Tensor) -> torch.Tensor:
        """Return the squared Mahalanobis distance (B, V) of each of ``vertices`` (B, V, D) under its own Gaussian."""
        error = vertices - self.mean
        return (error * torch.linalg.solve(self.vertex_covariance(), error[..., None])[..., 0]).sum(dim=-1)

    def log_prob(self, vertices: torch.Tensor) -> torch.Tensor:
        """Return the exact log density (B,) of whole shapes (B, V, D), at a cost linear in V."""
        # The Woodbury identity subtracts two large terms when the noise is small.
        # Apple's GPUs lack double precision.
        device = "cpu" if self.mean.is_mps else self.mean.device
        mean, factor, noise, points = (
            part.to(device).double() for part in (self.mean, self.factor, self.noise, vertices)
        )
        diagonal = noise[..., None].expand_as(mean).flatten(1)
        normal = LowRankMultivariateNormal(mean.flatten(1), factor.flatten(1, 2), diagonal, validate_args=False)
        return normal.log_prob(points.flatten(1)).to(self.mean.dtype).to(self.mean.device)

    def sample(self, num_samples: int, seed: int | None = None, with_noise: bool = False) -> torch.Tensor:
        """Draw coherent shapes (num_samples, B, V, D). The vertices' own noise makes them jagged, so it is optional."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        draws = torch.randn(num_samples, len(self.mean), self.factor.shape[-1], generator=generator).to(self.mean)
        shapes = self.mean + torch.einsum("bvdr,sbr->sbvd", self.factor, draws)
        if with_noise:
            shapes = shapes + self.noise.sqrt()[..., None] * torch.randn(shapes.shape, generator=generator).to(shapes)
        return shapes


@dataclass(frozen=True)
class SurfaceResult:
    """Predicted shape with its aleatoric and epistemic covariance.

    Attributes:
        aleatoric: the mean of the members' means, with the mean of their covariances.
        epistemic: the same mean, with the covariance of the members' means, dividing by their number.
    """

    aleatoric: VertexGaussian
    epistemic: VertexGaussian

    @classmethod
    def from_members(cls, members: Sequence[VertexGaussian]) -> "SurfaceResult":
        """Combine the predictions of dropout samples or of an ensemble's networks, whose shape models may differ."""
        means, weight = torch.stack([member.mean for member in members], dim=-1), len(members) ** -0.5
        mean, noise = means.mean(dim=-1), torch.stack([member.noise for member in members]).mean(dim=0)
        within = VertexGaussian(mean, weight * torch.cat([member.factor for member in members], dim=-1), noise)
        return cls(within, VertexGaussian(mean, weight * (means - mean[..., None]), torch.zeros_like(noise)))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> "SurfaceResult":
        mean, noise = tensors["mean"], tensors["noise"]
        epistemic = VertexGaussian(mean, tensors["epistemic_factor"], torch.zeros_like(noise))
        return cls(VertexGaussian(mean, tensors["aleatoric_factor"], noise), epistemic)

    def to_tensors(self) -> dict[str, torch.Tensor]:
        factors = {"aleatoric_factor": self.aleatoric.factor, "epistemic_factor": self.epistemic.factor}
        return {"mean": self.aleatoric.mean, "noise": self.aleatoric.noise, **factors}

    @property
    def num_members(self) -> int:
        return self.epistemic.factor.shape[-1]

    @cached_property
    def total(self) -> VertexGaussian:
        """Return the Gaussian with the mean and covariance of the members' mixture."""
        factor = torch.cat([self.aleatoric.factor, self.epistemic.factor], dim=-1)
        return VertexGaussian(self.aleatoric.mean, factor, self.aleatoric.noise)

    def apply(self, function: Callable[[VertexGaussian], VertexGaussian]) -> "SurfaceResult":
        """Return a result with ``function`` applied to both parts."""
        return SurfaceResult(function(self.aleatoric), function(self.epistemic))

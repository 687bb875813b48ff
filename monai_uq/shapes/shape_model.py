"""A linear model of shapes with corresponding vertices."""

import torch
from monai.config import NdarrayOrTensor
from torch import nn
from typing_extensions import Self

from monai_uq.base.errors import InputError


class ShapeModel(nn.Module):
    """PCA model of contours or meshes, made by ``ShapeModel.fit``.

    A shape is ``mean + modes @ (sqrt(variances) * latent) + shift``, with a unit Gaussian latent.

    Make one with :meth:`fit`. The constructor gives an empty one, to be filled by ``load_state_dict``.
    "Coefficients" are the M latents followed by the D coordinates of the shift.

    Attributes:
        mean: (V, D), centred on the origin, in the units of the shapes.
        modes: (V, D, M), orthonormal.
        variances: (M,), falling.
        residual_variance: variance a coordinate that the modes leave unexplained.
        cells: (F, D) vertex indices of the edges or triangles; F is 0 for loose landmarks.
    """

    mean: torch.Tensor
    modes: torch.Tensor
    variances: torch.Tensor
    residual_variance: torch.Tensor
    cells: torch.Tensor

    def __init__(self, num_vertices: int, spatial_dims: int, num_modes: int, num_cells: int = 0) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(num_vertices, spatial_dims))
        self.register_buffer("modes", torch.zeros(num_vertices, spatial_dims, num_modes))
        self.register_buffer("variances", torch.ones(num_modes))
        self.register_buffer("residual_variance", torch.zeros(()))
        self.register_buffer("cells", torch.zeros(num_cells, spatial_dims, dtype=torch.long))

    @classmethod
    def fit(cls, shapes: NdarrayOrTensor, num_modes: int, cells: NdarrayOrTensor | None = None) -> Self:
        """Fit the principal components of shapes (N, V, D), each moved to its centre. Size and rotation stay."""
        points = torch.as_tensor(shapes).as_subclass(torch.Tensor).double()
        if points.dim() != 3 or points.shape[2] not in (2, 3) or not points.isfinite().all():
            raise InputError(f"The shapes must be finite and (N, V, 2) or (N, V, 3), but are {tuple(points.shape)}.")
        points = points - points.mean(dim=1, keepdim=True)
        _, singular, directions = torch.linalg.svd((points - points.mean(dim=0)).flatten(1), full_matrices=False)
        variances = singular.square() / max(len(points) - 1, 1)
        rank = int((variances > 1e-10 * points.square().mean()).sum())
        if not 0 < num_modes <= rank:
            raise InputError(
                f"num_modes is {num_modes}, but these {len(points)} shapes vary in {rank} ways. "
                "Choose 1 to that many modes, or add shapes."
            )
        model = cls(points.shape[1], points.shape[2], num_modes, 0 if cells is None else len(cells))
        model.mean.copy_(points.mean(dim=0))
        model.modes.copy_(directions[:num_modes].T.view_as(model.modes))
        model.variances.copy_(variances[:num_modes])
        model.residual_variance.copy_(variances[num_modes:].sum() / model.mean.numel())
        if cells is not None:
            model.cells.copy_(torch.as_tensor(cells))
        return model

    def sizes(self) -> dict[str, int]:
        """Return the constructor's arguments."""
        vertices, dims, modes = self.modes.shape
        return {"num_vertices": vertices, "spatial_dims": dims, "num_modes": modes, "num_cells": len(self.cells)}

    def radius(self) -> torch.Tensor:
        """Return the root mean square distance of the mean shape's vertices from its centre."""
        return self.mean.square().sum(dim=1).mean().sqrt()

    def basis(self) -> torch.Tensor:
        """Return how each coefficient moves each vertex, (V, D, M + D)."""
        shift = torch.eye(self.mean.shape[1], dtype=self.mean.dtype, device=self.mean.device)
        return torch.cat([self.modes * self.variances.sqrt(), shift.expand(self.mean.shape[0], -1, -1)], dim=2)

    def forward(self, coefficients: torch.Tensor) -> torch.Tensor:
        """Map coefficients (B, M + D) to vertices (B, V, D)."""
        return self.mean + torch.einsum("vdk,bk->bvd", self.basis(), coefficients)

    def encode(self, vertices: torch.Tensor) -> torch.Tensor:
        """Return the coefficients (B, M + D) of the nearest shape that the model can make."""
        latent = torch.einsum("vdm,bvd->bm", self.modes, vertices - self.mean) / self.variances.sqrt()
        return torch.cat([latent, vertices.mean(dim=1)], dim=1)

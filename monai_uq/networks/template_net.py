"""The default surface network: a U-Net, and a shape model that settles onto its soft masks."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from monai_uq.base.errors import InputError
from monai_uq.networks.dropout_unet import DropoutUNet
from monai_uq.networks.surface_heads import PPCASurfaceHead
from monai_uq.shapes.geometry import vertex_normals
from monai_uq.shapes.shape_model import ShapeModel

_WIDTH = 96


class TemplateSurfaceNet(nn.Module):
    """U-Net that fits a shape model to its own masks, with a ``PPCASurfaceHead``.

    It takes a 2D or 3D image of any size. Lengths are in pixels from the image's centre.

    The U-Net marks the inside of each structure. The mean shape is placed on the last one, and fitted to
    the edges found along its normals. The head corrects that fit, and reads its covariance from how sharp
    the edges are and how well they were met. Masks teach a network far faster than vertices do, and
    the fit does not depend on where in the image the shape is. Train it with ``SurfaceLoss``.

    Args:
        in_channels: number of channels of the image.
        shape_model: with cells. Its vertices are ``num_structures`` blocks of one length, the outermost last.
        features: widths of the U-Net's levels.
        dropout: rate of the U-Net's channel-wise dropout.
        noise_variance: see ``PPCASurfaceHead``.
        shift_variance: see ``PPCASurfaceHead``.
    """

    offsets: torch.Tensor

    def __init__(
        self,
        in_channels: int,
        shape_model: ShapeModel,
        num_structures: int = 1,
        features: Sequence[int] = (16, 32, 64, 128),
        dropout: float = 0.1,
        noise_variance: float | None = None,
        shift_variance: bool = True,
    ) -> None:
        super().__init__()
        num_vertices, dims, num_modes = shape_model.modes.shape
        if not len(shape_model.cells):
            raise InputError("The shape model has no cells, so no normals. Pass its edges or faces to ShapeModel.fit.")
        self.num_structures = num_structures
        self.register_buffer("offsets", torch.linspace(-5, 5, 21), persistent=False)
        # Variance of the edges in each round of the fit, in squared pixels: loose at first, so that size comes first.
        self.edge_variances = [100.0, 30.0, 10.0, 3.0, 1.0, 0.5, 0.25, 0.25]
        self.unet = DropoutUNet(dims, in_channels, num_structures + 1, features, dropout)
        self.read_vertex = nn.Sequential(nn.Linear(21 * (1 + in_channels) + 2, 32), nn.SiLU(), nn.Linear(32, 16))
        self.read_shape = nn.Sequential(nn.Linear(2 * num_vertices, 32), nn.SiLU())
        self.combine = nn.Sequential(nn.Linear(16 * num_structures + 32 + num_modes + 1, _WIDTH), nn.SiLU())
        self.head = PPCASurfaceHead(_WIDTH, shape_model, noise_variance, shift_variance)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.outputs(image)["surface"]

    def outputs(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the head's "surface" (B, P), the logits of the "masks" (B, S, *spatial) and of "presence" (B,)."""
        masks, presence = self.segment(image)
        logits, model = masks.detach(), self.head.shape_model
        proposal = self._fit(logits)
        vertices = self.head.shape_model(proposal)
        rays = self._rays(vertices, vertex_normals(vertices, model.cells))
        profiles = self._own_profiles(logits, rays)
        blur = (profiles.sigmoid() * (-profiles).sigmoid()).sum(dim=2, keepdim=True)
        shades = _sample(image.float(), rays).permute(0, 2, 1, 3).flatten(2)
        edge = torch.cat([(profiles / 4).tanh(), shades / 2, self._edge_offsets(profiles)[..., None], blur], dim=2)
        local = self.read_vertex(edge)
        pooled = local.unflatten(1, (self.num_structures, -1)).mean(dim=2).flatten(1)
        context = torch.cat([proposal[:, : model.variances.shape[0]] / 2, presence.detach()[:, None] / 4], dim=1).tanh()
        features = torch.cat([pooled, self.read_shape(local[..., :2].flatten(1)), context], dim=1)
        return {"surface": self.head(self.combine(features) / 4, proposal), "masks": masks, "presence": presence}

    def segment(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits of each structure's inside (B, S, *spatial), and of the image holding the shape (B,)."""
        dense = self.unet(image).float()
        outer = dense[:, -2].detach().flatten(1)
        return dense[:, :-1], (outer.softmax(dim=1) * (dense[:, -1].flatten(1) + outer / 2)).sum(dim=1)

    def _fit(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the coefficients of the likeliest shape, given that each vertex should lie on its structure's edge."""
        model = self.head.shape_model
        basis, dims = model.basis(), model.mean.shape[1]
        centre = find_centre(logits[:, -1].sigmoid(), 2 * model.radius())
        coefficients = functional.pad(centre, [basis.shape[2] - dims, 0])
        # The latent is drawn to 0. The shift has no prior, and is only held where no edge constrains it.
        prior = functional.pad(torch.ones_like(model.variances), [0, dims])
        for variance in self.edge_variances:
            vertices = self.head.shape_model(coefficients)
            normals = vertex_normals(vertices, model.cells)
            offsets = self._edge_offsets(self._own_profiles(logits, self._rays(vertices, normals)))
            effect = torch.einsum("bvd,vdk->bkv", normals, basis)
            pull = effect @ offsets[..., None] / variance - (prior * coefficients)[..., None]
            stiffness = effect @ effect.mT / variance + torch.diag(prior + 1e-2)
            coefficients = coefficients + torch.linalg.solve(stiffness, pull)[..., 0]
        return coefficients

    def _rays(self, vertices: torch.Tensor, normals: torch.Tensor) -> torch.Tensor:
        return vertices[:, :, None] + self.offsets[:, None] * normals[:, :, None]

    def _own_profiles(self, logits: torch.Tensor, rays: torch.Tensor) -> torch.Tensor:
        """Return the logit of each vertex's structure along its ray, (B, V, offsets). Beyond the image is outside."""
        by_structure = rays.unflatten(1, (self.num_structures, -1)).flatten(0, 1)
        return _sample(logits.flatten(0, 1)[:, None] + 6, by_structure).reshape(rays.shape[:3]) - 6

    def _edge_offsets(self, profiles: torch.Tensor) -> torch.Tensor:
        # Whatever lies behind the first inside point counts as inside, so the far side of a thin part is ignored.
        inside = profiles.flip(2).cummax(dim=2)[0].sigmoid()
        return (inside - 0.5).sum(dim=2) * (self.offsets[1] - self.offsets[0])


def find_centre(weights: torch.Tensor, reach: torch.Tensor) -> torch.Tensor:
    """Return the centre (B, D) of the heaviest blob in ``weights`` (B, *spatial), in pixels from the image's centre."""
    axes = [torch.arange(size, device=weights.device) - (size - 1) / 2 for size in weights.shape[1:]]
    points = torch.stack(torch.meshgrid(axes, indexing="ij"))
    weights = weights.square() + 1e-12
    centre = _block_means(points).flatten(1).T[_block_means(weights).flatten(1).argmax(dim=1)]
    points = points.flatten(1).T
    for _ in range(3):
        near = weights.flatten(1) * (torch.cdist(centre, points) < reach + 8)
        centre = near @ points / near.sum(dim=1, keepdim=True)
    return centre


def _block_means(maps: torch.Tensor) -> torch.Tensor:
    """Return the means of maps (N, *spatial) over blocks of about 8 pixels a side. Apple's GPUs cannot pool so."""
    for size in maps.shape[1:]:
        averaging = functional.adaptive_avg_pool1d(torch.eye(size), [(size + 7) // 8])
        # This takes the first spatial axis and puts the result last, so the axes end in their order.
        maps = maps.movedim(1, -1) @ averaging.to(maps.device, maps.dtype)
    return maps


def _sample(maps: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """Return the values (B, C, V, R) of maps (B, C, *spatial) at points (B, V, R, D) in pixels from the centre."""
    grid = (2 * points / torch.tensor(maps.shape[2:], device=points.device)).flip(-1)
    if maps.dim() == 4:
        return functional.grid_sample(maps, grid, align_corners=False)
    return functional.grid_sample(maps, grid[:, None], align_corners=False)[:, :, 0]

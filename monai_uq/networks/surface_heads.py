"""Last layers that predict a shape: that of Tóthová et al. (2018), and the paper's two baselines."""

import torch
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.shapes.gaussian import VertexGaussian
from monai_uq.shapes.shape_model import ShapeModel


class SurfaceHead(nn.Module):
    """A linear layer from features to one tensor (B, P), which :meth:`distribution` reads."""

    def __init__(self, in_features: int, out_features: int, shape_model: ShapeModel) -> None:
        super().__init__()
        self.shape_model = shape_model
        self.linear = nn.Linear(in_features, out_features)
        # Every image starts from the mean shape.
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def distribution(self, output: torch.Tensor) -> VertexGaussian:
        """Return the predicted vertices, with a variance of 1 where the head predicts none."""
        mean = output.unflatten(1, self.shape_model.mean.shape)
        return VertexGaussian(mean, mean.new_zeros(*mean.shape, 1), torch.ones_like(mean[..., 0]))

    def coefficient_units(self) -> torch.Tensor:
        """Return how much each coefficient varies between images, (M + D,)."""
        model = self.shape_model
        return torch.cat([torch.ones_like(model.variances), model.radius().expand(model.mean.shape[1])])


class DirectVertexHead(SurfaceHead):
    """Baseline head that regresses every vertex.

    Of the shape model it uses only the mean, as its start.
    """

    def __init__(self, in_features: int, shape_model: ShapeModel) -> None:
        super().__init__(in_features, shape_model.mean.numel(), shape_model)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map features (B, ...) with ``in_features`` values each to vertices, flattened to (B, V * D)."""
        return self.shape_model.mean.flatten() + self.shape_model.radius() * self.linear(features.flatten(1))


class DeterministicPCAHead(SurfaceHead):
    """Baseline head that regresses a shape's PCA coefficients (Milletari et al. 2017)."""

    def __init__(self, in_features: int, shape_model: ShapeModel) -> None:
        super().__init__(in_features, shape_model.basis().shape[2], shape_model)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Map features (B, ...) with ``in_features`` values each to vertices, flattened to (B, V * D)."""
        return self.shape_model(self.coefficient_units() * self.linear(features.flatten(1))).flatten(1)


class PPCASurfaceHead(SurfaceHead):
    """Probabilistic PCA head that maps any backbone's features to a Gaussian over a contour's or mesh's vertices.

    This is the model of Tóthová et al. (2018), whose equations 8 and 9 :meth:`distribution` makes of its output.
    Lengths are in the units of the shape model.

    Args:
        in_features: number of values that the backbone gives for one image.
        shape_model: the training shapes' principal components, which become part of the weights.
        noise_variance: a fixed variance of the vertices' noise, as in the paper. None learns it.
        shift_variance: whether the shape's position is uncertain too. In the paper it is not.

    Example:
        >>> images, vertices = torch.randn(20, 1, 8, 8), torch.randn(20, 50, 2)  # yours, or from contour_from_mask
        >>> head = PPCASurfaceHead(64, ShapeModel.fit(vertices, num_modes=4))
        >>> surface_network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(0.1), head)
        >>> MarginalLikelihoodLoss(head)(surface_network(images), vertices).backward()
        >>> torch.optim.Adam(head.parameters()).step()  # one step of your training
        >>> surface = SurfaceInferer(num_samples=10).predict(images[:1], surface_network)
        >>> half_axes, directions = surface.total.ellipses(radius=2.45)  # uncalibrated 95% regions
    """

    def __init__(
        self,
        in_features: int,
        shape_model: ShapeModel,
        noise_variance: float | None = None,
        shift_variance: bool = True,
    ) -> None:
        num_vertices, _, size = shape_model.basis().shape
        if noise_variance is not None and noise_variance <= 0:
            raise InputError(f"noise_variance is {noise_variance}, but must be above 0, or None to learn it.")
        super().__init__(in_features, 2 * size + size * (size - 1) // 2 + 2, shape_model)
        self.size = size
        self.num_random = size if shift_variance else len(shape_model.variances)
        self.noise_variance = noise_variance or 0.0
        self.log_vertex_noise = nn.Parameter(torch.zeros(num_vertices), requires_grad=noise_variance is None)

    def forward(self, features: torch.Tensor, proposal: torch.Tensor | None = None) -> torch.Tensor:
        """Map features (B, ...) to (B, P): the coefficients' mean and Cholesky factor, and each vertex's noise.

        Args:
            proposal: coefficients (B, M + D) that the backbone has found itself, and the head only corrects.
        """
        size, model = self.size, self.shape_model
        raw = self.linear(features.flatten(1)).float()
        mean, log_std, lower, log_spread, log_noise = raw.split([size, size, raw.shape[1] - 2 * size - 2, 1, 1], dim=1)
        units, small = self.coefficient_units(), 0.02 * model.radius()
        if proposal is None:
            mean = units * mean
        else:
            # In these units each coefficient moves the vertices by a fiftieth of the shape's radius.
            units = torch.minimum(units, small / model.basis().square().sum(dim=1).mean(dim=0).sqrt())
            mean = proposal + units * mean
        rows, columns = torch.tril_indices(size, size, -1, device=raw.device).unbind(0)
        correlation = torch.eye(size, device=raw.device).repeat(raw.shape[0], 1, 1)
        correlation[:, rows, columns] = lower * size**-0.5
        is_random = torch.arange(size, device=raw.device) < self.num_random
        # The upper bounds keep the spread on an unfamiliar image near the size of the shape itself.
        scale = (is_random * units * (log_std + log_spread).clamp(-12, 3).exp())[:, :, None] * correlation
        log_noise = (log_noise + 2 * log_spread + self.log_vertex_noise).clamp(-8, 6)
        noise = (model.residual_variance + small.square()) * log_noise.exp()
        if self.noise_variance > 0:
            noise = torch.full_like(noise, self.noise_variance)
        return torch.cat([mean, scale.flatten(1), noise], dim=1)

    def latent(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the latent's mean (B, M) and the Cholesky factor (B, M, M) of its covariance: equation 3."""
        mean, scale, _ = self._unpack(output)
        modes = len(self.shape_model.variances)
        return mean[:, :modes], scale[:, :modes, :modes]

    def shift(self, output: torch.Tensor) -> torch.Tensor:
        """Return the mean shift, (B, D)."""
        return self._unpack(output)[0][:, len(self.shape_model.variances) :]

    def distribution(self, output: torch.Tensor) -> VertexGaussian:
        """Return the predictive mean and covariance of the vertices: equations 8 and 9."""
        mean, scale, noise = self._unpack(output)
        factor = torch.einsum("vdk,bkr->bvdr", self.shape_model.basis(), scale[:, :, : self.num_random])
        return VertexGaussian(self.shape_model(mean), factor, noise)

    def _unpack(self, output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        widths = [self.size, self.size**2, len(self.log_vertex_noise)]
        if output.shape[1:] != (sum(widths),):
            raise InputError(f"The output has shape {tuple(output.shape)}, but this head gives (B, {sum(widths)}).")
        mean, scale, noise = output.as_subclass(torch.Tensor).split(widths, dim=1)
        return mean, scale.unflatten(1, (self.size, self.size)), noise


def find_surface_head(network: nn.Module) -> SurfaceHead:
    heads = [module for module in network.modules() if isinstance(module, SurfaceHead)]
    if len(heads) != 1:
        raise InputError(f"The {type(network).__name__} has {len(heads)} surface heads. Give it one PPCASurfaceHead.")
    return heads[0]

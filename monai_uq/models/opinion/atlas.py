"""Where in the field of view each of many structures usually lies."""

import torch
from torch import nn

# What a class's logit gains at its usual place, and loses far from it. The network can overrule both.
_GAIN, _LOSS = 5, 3
# Added to each variance, so that a structure that was seen once is not pinned to that spot.
_LEAST_VARIANCE = 0.04**2


class Atlas(nn.Module):
    """A normal distribution of each class's place, which is added to the logits. Until it is fitted, it adds 0.

    A network takes thousands of steps to tell a hundred structures apart, but few to choose among those that lie near.
    """

    coefficients: torch.Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        # For each class, its gain less half the squared Mahalanobis distance, as a quadratic form of (x, y, z, 1).
        self.register_buffer("coefficients", torch.zeros(num_classes, 4, 4))

    def fit(self, index: int, places: torch.Tensor) -> None:
        """Fit one class to the places (N, 3) of some of its voxels, from -1 to 1."""
        covariance = places.T.cov(correction=0) + _LEAST_VARIANCE * torch.eye(3)
        centring = torch.cat([torch.eye(3), -places.mean(dim=0)[:, None]], dim=1)
        self.coefficients[index] = -centring.T @ covariance.inverse() @ centring / 2
        self.coefficients[index, 3, 3] += _GAIN

    def forward(self, places: torch.Tensor) -> torch.Tensor:
        """Return what is added to the logits (N, classes) at these places (N, 3)."""
        points = nn.functional.pad(places, (0, 1), value=1)
        # Its terms are large and cancel, which few bits cannot hold.
        with torch.autocast(places.device.type, enabled=False):
            gains = (points[:, :, None] * points[:, None]).flatten(1) @ self.coefficients.flatten(1).T
        return gains.clamp(min=-_LOSS)

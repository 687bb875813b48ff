"""The last layer of Kendall and Gal (2017): a Gaussian over each voxel's logits."""

from collections.abc import Sequence

import torch
from monai.networks.layers import Conv, same_padding
from torch import nn

from monai_uq.base.errors import InputError

# exp(2 * 20) still fits float32 with room for sums.
_MAX_LOG_STD = 20.0


class KendallGalHead(nn.Module):
    """Head that predicts the mean and standard deviation of each logit (Kendall and Gal).

    It maps any backbone's features (B, F, *spatial) to (B, 2K, *spatial): K means, then K log standard deviations.

    Train it with ``KendallGalLoss`` and predict with ``KendallGalInferer``.

    Args:
        spatial_dims: 2 or 3.
        in_channels: F.
        out_channels: K.
        kernel_size: odd size of the convolution.
    """

    def __init__(
        self, spatial_dims: int, in_channels: int, out_channels: int, kernel_size: int | Sequence[int] = 1
    ) -> None:
        super().__init__()
        convolution = Conv[Conv.CONV, spatial_dims]
        self.conv = convolution(in_channels, 2 * out_channels, kernel_size, padding=same_padding(kernel_size))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        mean, spread = self.conv(features).chunk(2, dim=1)
        # Above 1 the deviation grows linearly, as the mean does. An exponential outruns the mean on strong
        # features, and then has no gradient to come back by.
        return torch.cat([mean, spread.clamp(max=0) + spread.relu().log1p()], dim=1)


def split_mean_and_std(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean and the standard deviation of the logits, each (B, K, *spatial) in at least float32."""
    if output.dim() < 2 or output.shape[1] % 2:
        raise InputError(
            f"The output has shape {tuple(output.shape)}, not a mean and a log standard deviation for each class. "
            "End the network with a KendallGalHead."
        )
    mean, log_std = output.to(torch.promote_types(output.dtype, torch.float32)).chunk(2, dim=1)
    return mean, log_std.clamp(max=_MAX_LOG_STD).exp()


def refuse_variance_head(network: object, output: torch.Tensor) -> None:
    """Refuse a ``KendallGalHead``, whose deviations a sampler of plain logits would take for further classes."""
    modules = network.modules() if isinstance(network, nn.Module) else ()
    heads = [module for module in modules if isinstance(module, KendallGalHead)]
    if heads and output.shape[1:2] == (heads[-1].conv.out_channels,):
        raise InputError(
            "The network ends in a KendallGalHead, half of whose channels are deviations, not classes. Predict with "
            "KendallGalInferer, which takes a list of networks too; in a bundle, leave out this overlay."
        )

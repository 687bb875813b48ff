"""The sampled likelihood of Kendall and Gal (2017)."""

import math
from collections.abc import Callable
from typing import Literal, get_args

import torch
from monai.utils import look_up_option
from torch import nn
from torch.nn import functional

from monai_uq.base.errors import InputError
from monai_uq.networks.kendall_gal import split_mean_and_std
from monai_uq.uncertainty.activation import Activation

Estimator = Literal["log_mean_exp", "one_draw"]


class KendallGalLoss(nn.Module):
    """Negative log-likelihood for a ``KendallGalHead``.

    It is that of the labels under Gaussian noise on the logits, in nats a voxel.

    Args:
        activation: "softmax" or "sigmoid".
        estimator: "log_mean_exp" is minus the log of the likelihood averaged over the draws, as Kendall and
            Gal define it. "one_draw" is the cross-entropy of one noisy logit, as Kwon et al. ran it.
            Cross-entropy is convex, so there noise only ever raises the loss and the best variance is 0.
        num_draws: number of draws for "log_mean_exp".
        mean_loss: another loss, such as ``DiceLoss``, that is given the mean logits and added.
    """

    def __init__(
        self,
        activation: Activation = "softmax",
        estimator: Estimator = "log_mean_exp",
        num_draws: int = 20,
        mean_loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.activation = look_up_option(activation, get_args(Activation))
        self.num_draws = 1 if look_up_option(estimator, get_args(Estimator)) == "one_draw" else num_draws
        self.mean_loss = mean_loss

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Return the loss of a head's output (B, 2K, *spatial).

        ``target`` is class indices (B, 1, *spatial) for softmax, and 0 or 1 (B, K, *spatial) for sigmoid.
        """
        mean, std = split_mean_and_std(input.as_subclass(torch.Tensor))
        target = target.as_subclass(torch.Tensor)
        expected = mean.shape if self.activation == "sigmoid" else mean[:, :1].shape
        if target.shape != expected:
            raise InputError(f"The target has shape {tuple(target.shape)}, but needs {tuple(expected)}.")
        if self.activation == "softmax" and mean.shape[1] == 1:
            raise InputError('The head has one class, whose softmax is always 1. Pass activation="sigmoid".')
        logits = mean + std * torch.randn(self.num_draws, *mean.shape, dtype=mean.dtype, device=mean.device)
        if self.activation == "sigmoid":
            log_likelihood = functional.logsigmoid(torch.where(target > 0.5, logits, -logits))
        else:
            log_likelihood = logits.log_softmax(dim=2).take_along_dim(target.long()[None], dim=2)
        loss = math.log(self.num_draws) - log_likelihood.logsumexp(dim=0).mean()
        return loss if self.mean_loss is None else loss + self.mean_loss(mean, target)

"""Sampling in bfloat16 on a CPU, where its rounding is seen to cost less than the noise of the samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

import torch
from torch import nn

from monai_uq.inferers.network_state import Network, modules_of
from monai_uq.uncertainty.activation import Activation, to_probabilities
from monai_uq.upstream.processor import has_bfloat16
from monai_uq.upstream.torch_internals import has_forward_hooks

# Yields the logits (B, K, *spatial) of so many samples of one window, in bfloat16 or not. Each call starts anew, and
# gives the same samples if torch's random state is the same.
Draw = Callable[[int, bool], Iterator[torch.Tensor]]

# One sample's rounding error may be this share of the standard error of the mean of independent samples. Stratified
# masks have been seen to leave as little as a third of that error.
_MAX_SHARE_OF_NOISE = 0.2
# The samples from which the noise is estimated, and the most values of each that are looked at.
_NUM_COMPARED, _MAX_VALUES = 3, 1 << 20
# A window is checked if it has this many times the doubt of the last one that was.
_MORE_DOUBT = 4
# Below so many voxels times weights, a pass is too short to gain what the check costs.
_LEAST_WORK = 1 << 30


def can_use_bfloat16(networks: Sequence[Network], num_voxels: int) -> bool:
    """Return whether bfloat16 is worth a check, for networks that run on the CPU over an image of ``num_voxels``.

    The first network is checked for all, so they must be built alike. Hooks were written for float32 and for one call
    a sample, and TorchScript changes its arithmetic as it warms up.
    """
    if not has_bfloat16() or torch.is_autocast_enabled("cpu"):
        return False
    build = _build_of(networks[0])
    if sum(shape.numel() for shape, dtype in build if dtype == torch.float32) * num_voxels < _LEAST_WORK:
        return False
    if any(isinstance(module, torch.jit.ScriptModule) or has_forward_hooks(module) for module in modules_of(networks)):
        return False
    return all(_build_of(network) == build for network in networks[1:])


def _build_of(network: Network) -> list[tuple[torch.Size, torch.dtype]]:
    return [(weight.shape, weight.dtype) for weight in network.parameters()] if isinstance(network, nn.Module) else []


def precision(bfloat16: bool) -> AbstractContextManager:
    """Return a block in which the CPU computes in bfloat16, or one that changes nothing."""
    return torch.autocast("cpu", torch.bfloat16) if bfloat16 else nullcontext()


class RoundingCheck:
    """The choice between bfloat16 and float32 for the windows of one image. Nothing is carried to the next image.

    A window is checked by running its first sample in both types. The first window may be empty, so the check is
    repeated whenever a window holds much more doubt.

    Attributes:
        has_passed: whether the latest check has allowed bfloat16.
    """

    def __init__(self, activation: Activation) -> None:
        self.activation: Activation = activation
        self.has_passed = False
        self._checked_doubt: float | None = None

    def checked_samples(self, draw: Draw, num_samples: int) -> Iterator[torch.Tensor]:
        """Yield the logits of a window's samples, of which there are at least two, in the type that is allowed."""
        in_bfloat16, random_state = self.has_passed or self._checked_doubt is None, torch.get_rng_state()
        samples = draw(num_samples, in_bfloat16)
        held = [next(samples)]
        first = self._probabilities(held[0])
        doubt = float((first * (1 - first)).sum())
        # Written so that a NaN is checked.
        if self._checked_doubt is None or not doubt <= _MORE_DOUBT * self._checked_doubt:
            self._checked_doubt = doubt
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(random_state)
                rounding = (self._probabilities(next(draw(1, not in_bfloat16))) - first).square_().sum()
            held += islice(samples, _NUM_COMPARED - 1)
            compared = torch.stack([first, *map(self._probabilities, held[1:])])
            variance = (compared - compared.mean(dim=0)).square_().sum() / (len(held) - 1)
            self.has_passed = bool(rounding < _MAX_SHARE_OF_NOISE**2 * variance / num_samples)
            if in_bfloat16 and not self.has_passed:
                torch.set_rng_state(random_state)
                held, samples = [], draw(num_samples, False)
        while held:
            yield held.pop(0)
        yield from samples

    def _probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the probabilities of evenly spaced slices."""
        slices = logits[:, :, :: 1 + logits.numel() // _MAX_VALUES] if logits.dim() > 2 else logits
        return to_probabilities(slices.contiguous(), self.activation)

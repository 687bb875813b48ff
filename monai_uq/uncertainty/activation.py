"""From network outputs to probabilities and back. Tensors are (B, K, *spatial)."""

import warnings
from typing import Literal

import torch

from monai_uq.base.errors import InputError

Activation = Literal["softmax", "sigmoid"]
_NEAR_AN_END = 0.01
# A logit so far from 0 keeps its sign when it is rounded.
_CLEAR_OF_ZERO = 1e-3
# A logit so far below the largest adds less to a softmax than float32 can show.
_UNSEEN_BY_SOFTMAX = 16


def to_probabilities(output: torch.Tensor, activation: Activation, from_logits: bool = True) -> torch.Tensor:
    """Return probabilities in float32, or in float64 for such an output. A logit that overflowed counts as huge."""
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    if not from_logits:
        return output
    if activation == "sigmoid":
        return output.sigmoid()
    largest = torch.finfo(output.dtype).max / 2
    return output.clamp(-largest, largest).softmax(dim=1)


def to_logits(probabilities: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Return finite logits whose activation gives these probabilities."""
    limits = torch.finfo(probabilities.dtype)
    logits = probabilities.clamp(min=limits.tiny).log_()
    if activation == "sigmoid":
        logits -= (1 - probabilities).clamp_(min=limits.eps / 2).log_()
    return logits


def logits_for_either(softmax_mean: torch.Tensor, sigmoid_mean: torch.Tensor) -> torch.Tensor:
    """Return logits whose softmax is ``softmax_mean``, and whose sigmoid gives the label of ``sigmoid_mean``.

    A softmax ignores a constant that is added to all channels of a voxel. It is chosen so that the sigmoid is exact
    for the channel that is nearest to a half, and as far as the order of the channels allows, so that all others lie
    on their side of a half.
    """
    logits, wanted = to_logits(softmax_mean, "softmax"), to_logits(sigmoid_mean, "sigmoid")
    most_doubtful = wanted.abs().min(dim=1, keepdim=True).indices
    shift = wanted.gather(1, most_doubtful) - logits.gather(1, most_doubtful)
    weakest_on = logits.where(wanted > 0, torch.inf).min(dim=1, keepdim=True)
    strongest_off = logits.where(wanted <= 0, -torch.inf).max(dim=1, keepdim=True)
    lowest, highest = _CLEAR_OF_ZERO - weakest_on.values, -_CLEAR_OF_ZERO - strongest_off.values
    # Where the softmax ranks a channel that is off above one that is on, the surer of the two keeps its side.
    on_is_surer = wanted.gather(1, weakest_on.indices) > -wanted.gather(1, strongest_off.indices)
    logits += shift.clamp_(lowest, highest.maximum(lowest).where(on_is_surer, highest))
    is_unseen = torch.maximum(logits, wanted) < logits.amax(dim=1, keepdim=True) - _UNSEEN_BY_SOFTMAX
    return wanted.where(is_unseen, logits)


def looks_like_probabilities(output: torch.Tensor, activation: Activation) -> bool:
    if output.numel() and not (output.amin() >= 0 and output.amax() <= 1):
        return False
    return activation == "sigmoid" or bool(((output.sum(dim=1, dtype=torch.float32) - 1).abs() < 1e-2).all())


def check_output(
    output: torch.Tensor, activation: Activation, from_logits: bool | None, is_activated: bool | None = None
) -> None:
    """Refuse an output that ``activation`` would turn into a wrong map without any error.

    ``from_logits=None`` means logits that must not look like probabilities. ``is_activated`` says whether the
    network was seen to apply an activation, and is None where that cannot be seen.
    """
    if output.dim() < 2:
        raise InputError(f"The output has shape {tuple(output.shape)}, but needs a class axis after the first.")
    if activation == "softmax" and output.shape[1] == 1:
        raise InputError('The output has one channel, whose softmax is always 1. Pass activation="sigmoid".')
    if from_logits:
        return
    is_probability = looks_like_probabilities(output, activation)
    if from_logits is False and not is_probability:
        raise InputError(
            f"from_logits is False, but the values are not {activation} probabilities (they run from "
            f"{output.min():.3g} to {output.max():.3g}). Pass from_logits=True, or the other activation."
        )
    if from_logits is False or not looks_like_probabilities(output, "sigmoid"):
        return
    if is_activated is None:
        # An untrained network's logits can lie within [0, 1] by chance, but seldom crowd at its ends.
        at_an_end = (output < _NEAR_AN_END) | (output > 1 - _NEAR_AN_END)
        is_activated = output.dim() > 2 and bool(at_an_end.float().mean() > 0.25)
    if is_probability:
        advice = (
            f"The values look like probabilities, and a second {activation} would flatten them. "
            "Pass from_logits=False, or from_logits=True if they really are logits."
        )
    else:
        advice = (
            'The values all lie between 0 and 1, as after a sigmoid. If so, pass activation="sigmoid" and '
            "from_logits=False; if they really are logits, from_logits=True."
        )
    if is_activated or (is_probability and activation == "softmax"):
        raise InputError(advice)
    if is_probability or output.dim() > 2:
        warnings.warn(advice, stacklevel=2)

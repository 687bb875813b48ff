"""Which flips a network can take."""

from collections.abc import Mapping, Sequence
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.cases.sides import names_a_side, without_side
from monai_uq.models.inspection import Inspection


def choose_flips(
    found: Inspection, channel_names: Mapping[int, str], trained: Sequence[int] | None, asked: Sequence[int] | None
) -> tuple[dict[str, Any], str]:
    """The arguments of the ``Augmentation``, and the reason for them.

    Args:
        channel_names: by output channel.
        trained: the network's own axes that its training flipped, or None if that is not known.
        asked: axes of the preprocessed image.
    """
    sided = {channel: name for channel, name in channel_names.items() if names_a_side(name)}
    left_right = found.left_right_axis
    if asked is None and trained is None:
        # A flip that a network has never seen can change its label, even where the two still look much alike.
        return {"flip_axes": []}, "no flips, since those of its training are unknown; name them with --flip_axes"
    trained = [found.visible_axes[axis] for axis in trained or ()]
    axes = trained if asked is None else list(asked)
    if not set(axes) <= set(found.visible_axes):
        raise InputError(f"--flip_axes is {axes}, but the network sees the axes {found.visible_axes}.")
    if not (sided and axes and left_right in (None, *axes)):
        why = "as in training" if asked is None else "as you said"
        return {"flip_axes": axes}, f"flips of the axes {axes}, {why}" if axes else f"no flips, {why}"
    if asked is None:
        axes = [axis for axis in axes if left_right not in (None, axis)]
        return {"flip_axes": axes}, f"flips of the axes {axes}; labels tell left from right, so that flip is left out"
    if left_right is None:
        return {"flip_axes": axes}, f"flips of the axes {axes}; if one is left-right, add swap_labels to the overlay"
    if left_right in trained:
        return {"flip_axes": axes}, f"flips of the axes {axes}; training did not exchange left and right, so nor do we"
    pairs = _twins(sided)
    lone = sorted(sided.keys() - {channel for pair in pairs for channel in pair})
    if lone:
        raise InputError(
            f"The label {sided[lone[0]]!r} has no twin on the other side, and would be wrong in flipped samples. "
            f"Leave the axis {left_right} out of --flip_axes."
        )
    reason = f"flips of the axes {axes}, as you said, exchanging {len(pairs)} pair(s) of left and right labels"
    return {"flip_axes": axes, "swap_labels": pairs}, reason


def _twins(sided: Mapping[int, str]) -> list[list[int]]:
    """The channels whose names differ by left and right alone."""
    by_name: dict[str, list[int]] = {}
    for channel, name in sided.items():
        by_name.setdefault(without_side(name), []).append(channel)
    return [channels for channels in by_name.values() if len(channels) == 2]

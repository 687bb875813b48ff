"""Which flips a bundle's network can take."""

from collections.abc import Sequence
from typing import Any

from monai_uq.base.errors import InputError
from monai_uq.overlay.bundle_configs import BundleConfigs
from monai_uq.overlay.inspection import Inspection


def choose_flips(configs: BundleConfigs, found: Inspection, asked: Sequence[int] | None) -> tuple[dict[str, Any], str]:
    """The arguments of the ``Augmentation``, and the reason for them."""
    sided, left_right = configs.sided_labels(), found.left_right_axis
    trained = configs.training_flips(len(found.visible_axes))
    if asked is None and trained is None:
        return {}, "the training's flips are unknown, so every flip but left-right is tried on each case"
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
    pairs = configs.label_pairs()
    return {"flip_axes": axes, "swap_labels": pairs}, (
        f"flips of the axes {axes}, as you said, exchanging {len(pairs)} pair(s) of left and right labels; "
        f"{len(sided) - 2 * len(pairs)} sided label(s) have no twin, and are wrong in flipped samples"
    )

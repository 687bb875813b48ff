"""The changed views of an image that test-time augmentation predicts from."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.inferers.windows import without_metadata

# Below this Dice of any class with the unflipped labels, the network does not know a flip. Fewer voxels cannot tell.
_MIN_AGREEMENT, _MIN_VOXELS = 0.5, 100
# Nor does it if a class of many voxels changes its size by more than this share, which would bias the mean.
_MAX_SIZE_CHANGE, _MANY_VOXELS = 0.05, 20_000


@dataclass(frozen=True)
class View:
    """One way to see a window (B, C, *spatial), and to undo that in the output.

    Attributes:
        flips: tensor dimensions.
        swaps: output channels that a flip exchanges.
        intensity: gain, offset and noise level, each (1, C).
    """

    flips: tuple[int, ...] = ()
    swaps: Mapping[int, int] = field(default_factory=dict)
    intensity: tuple[torch.Tensor, ...] = ()

    def apply(self, image: torch.Tensor) -> torch.Tensor:
        if self.intensity:
            shape = (1, -1, *[1] * (image.dim() - 2))
            gain, offset, noise = (part.to(image.device, non_blocking=True).view(shape) for part in self.intensity)
            changed = image * gain + offset + noise * torch.randn(image.shape, device=image.device)
            # Exact zeros are padding or a stripped background, which training never saw otherwise.
            image = changed.where(image != 0, 0).to(image.dtype if image.is_floating_point() else changed.dtype)
        return image.flip(self.flips) if self.flips else image

    def undo(self, output: torch.Tensor) -> torch.Tensor:
        if self.swaps:
            if not set(self.swaps) <= set(range(output.shape[1])):
                raise InputError(f"swap_labels names {sorted(self.swaps)}, but there are {output.shape[1]} channels.")
            output = output[:, [self.swaps.get(channel, channel) for channel in range(output.shape[1])]]
        return output.flip(self.flips) if self.flips and output.dim() > 2 else output


class Augmentation:
    """Settings of test-time augmentation: its flips and intensity changes.

    The first sample is the image as it is.

    Args:
        flip_axes: spatial axes of the input to flip, in every combination. Name those that training flipped.
            The default is every axis but left-right, by the image's affine; a flip that the network turns out
            not to know is then left out, with a warning.
        swap_labels: pairs of output channels, such as left and right kidney, that a left-right flip exchanges.
        intensity: each channel's contrast changes by up to this share, and its brightness by up to this many
            standard deviations. Exact zeros stay.
        noise: standard deviation of added noise, relative to the channel's own.
    """

    def __init__(
        self,
        flip_axes: int | Sequence[int] | None = None,
        swap_labels: Sequence[Sequence[int]] = (),
        intensity: float = 0.1,
        noise: float = 0.05,
    ) -> None:
        channels = [channel for pair in swap_labels for channel in ensure_tuple(pair)]
        if any(len(ensure_tuple(pair)) != 2 for pair in swap_labels) or len(set(channels)) < len(channels):
            raise InputError(f"swap_labels is {swap_labels!r}, but must be pairs of channels, as [[2, 3], [4, 5]].")
        if swap_labels and flip_axes is None:
            raise InputError("swap_labels needs a left-right flip. Name that axis among flip_axes.")
        if not (0 <= intensity < 1 and noise >= 0):
            raise InputError(f"intensity is {intensity} and noise {noise}, but they must be in [0, 1) and at least 0.")
        self.flip_axes = None if flip_axes is None else sorted(set(ensure_tuple(flip_axes)))
        self.swaps = {first: second for pair in swap_labels for first, second in (pair, pair[::-1])}
        self.intensity = intensity
        self.noise = noise

    def choose_axes(self, image: torch.Tensor, visible: Sequence[int]) -> list[int]:
        """Return the axes to flip in one case (1, C, *spatial), of which the network sees the ``visible``."""
        if self.flip_axes is not None:
            if not set(self.flip_axes) <= set(visible):
                raise InputError(f"flip_axes is {self.flip_axes}, but the network sees the spatial axes {visible}.")
            return self.flip_axes
        left_right = _left_right_axis(image)
        if left_right is None:
            warnings.warn(
                "The input is no MetaTensor, so left and right are unknown and nothing is flipped. "
                "Name the axes with Augmentation(flip_axes=...).",
                stacklevel=2,
            )
            return []
        return [axis for axis in visible if axis != left_right]

    def views(self, image: torch.Tensor, axes: Sequence[int], visible: Sequence[int], count: int) -> list[View]:
        """Return views that cycle through the flips of ``axes``, single ones first. A case's windows all share them."""
        left_right = _left_right_axis(image) if len(axes) != 1 or isinstance(image, MetaTensor) else axes[0]
        if self.swaps and left_right not in axes:
            raise InputError(
                f"swap_labels needs a left-right flip, but flip_axes is {list(axes)} and the image's left-right axis "
                f"is {'unknown, as it is no MetaTensor' if left_right is None else left_right}."
            )
        values = without_metadata(image).reshape(1, image.shape[1], -1).float()
        std, mean = (part.cpu() for part in torch.std_mean(values, dim=2, correction=0))
        flips = itertools.cycle([part for size in range(len(axes) + 1) for part in itertools.combinations(axes, size)])
        # A generator of their own keeps the views apart from the noise that earlier windows have drawn.
        views, rng = [View()], np.random.default_rng(torch.initial_seed())
        # A Latin hypercube: each change falls once into each of count - 1 equal bins.
        bins = rng.random((count - 1, 2, *std.shape)).argsort(axis=0)
        changes = torch.from_numpy((bins + rng.random(bins.shape)) / max(count - 1, 1)).float()
        for flipped, change in zip(itertools.islice(flips, 1, count), changes, strict=True):
            contrast, brightness = self.intensity * (2 * change - 1)
            intensity = (1 + contrast, brightness * std - contrast * mean, self.noise * std)
            dimensions = tuple(2 + visible.index(axis) for axis in flipped)
            swaps = self.swaps if left_right in flipped else {}
            views.append(View(dimensions, swaps, intensity if self.intensity or self.noise else ()))
        return views


class FlipAgreement:
    """Each class's Dice between the labels after a single flip and the unflipped ones, over all windows of a case.

    Args:
        visible: the spatial axes that the network sees.
        compares_unflipped: count the views without a flip instead, under the axis -1.
    """

    def __init__(self, visible: Sequence[int], compares_unflipped: bool = False) -> None:
        self.visible, self.num_flips = visible, int(not compares_unflipped)
        self.counts: dict[int, torch.Tensor] = {}

    def update(self, view: View, masks: torch.Tensor, unflipped: torch.Tensor) -> None:
        """Count one window's masks, both (B, K, *spatial)."""
        axis, space = self.visible[view.flips[0] - 2] if view.flips else -1, (0, *range(2, masks.dim()))
        counts = torch.stack([part.sum(space) for part in (masks & unflipped, masks, unflipped, ~unflipped)])
        self.counts[axis] = self.counts.get(axis, 0) + counts

    def unknown_flips(self) -> dict[int, float]:
        """Return the axes that fail, with the Dice of their worst class."""
        failing = {}
        for axis, (same, flipped, unflipped, _) in self.counts.items():
            both = flipped + unflipped
            worst = min((2 * same / both)[both >= _MIN_VOXELS].tolist(), default=1)
            is_biased = ((flipped - unflipped).abs() > _MAX_SIZE_CHANGE * unflipped) & (unflipped >= _MANY_VOXELS)
            if worst < _MIN_AGREEMENT or is_biased.any():
                failing[axis] = worst
        return failing

    def known_flips(self) -> set[int]:
        """Return the axes that pass on a case which holds enough of a structure to tell."""
        telling = {axis for axis, counts in self.counts.items() if (counts[2:].amin(dim=0) >= _MIN_VOXELS).any()}
        return telling - self.unknown_flips().keys()


def _left_right_axis(image: torch.Tensor) -> int | None:
    if not isinstance(image, MetaTensor):
        return None
    affine = image.affine.reshape(-1, *image.affine.shape[-2:])[0]
    return int(nib.io_orientation(to_affine_nd(3, affine.cpu().numpy()))[:, 0].argmin())

"""From the samples of each window to the statistics of a whole image."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from monai.utils import ensure_tuple

from monai_uq.base.errors import InputError
from monai_uq.inferers.certainty import CertaintyCheck
from monai_uq.inferers.passes import ForwardPasses
from monai_uq.inferers.tally import NewTally
from monai_uq.inferers.views import Augmentation, FlipAgreement, View
from monai_uq.inferers.windows import Box, CallNetwork, Statistics, Windows

# So many values of two samples are compared at once, which bounds the temporary copies.
_MAX_COMPARED = 1 << 22
# The named flips that have been seen to work or been warned of. An augmentation's own attributes are its settings.
_CHECKED_FLIPS: WeakKeyDictionary[Augmentation, set[int]] = WeakKeyDictionary()


class SampleStream:
    """The state of one call, which must not live on an inferer that threads share.

    Args:
        windows: the user's inferer.
        passes: gives the samples.
        new_tally: makes the running statistics of a batch of windows.
        certainty_check: finds the windows that need no samples. None samples all alike.
    """

    def __init__(
        self, windows: Windows, passes: ForwardPasses, new_tally: NewTally, certainty_check: CertaintyCheck | None
    ) -> None:
        self.windows, self.passes, self.new_tally, self.certainty_check = windows, passes, new_tally, certainty_check
        self.samples_differ: bool | torch.Tensor = False

    def statistics(
        self, inputs: torch.Tensor, views: Sequence[View], agreement: FlipAgreement | None = None
    ) -> Statistics:
        return self.windows.statistics(inputs, partial(self._summarize, inputs, views, agreement))

    def augmented_statistics(self, inputs: torch.Tensor, augmentation: Augmentation, count: int) -> Statistics:
        if len(inputs) == 1:
            return self._augmented_case(inputs, augmentation, count)
        # Each case has its own orientation and intensities, and a batch of windows could mix cases.
        cases = [self._augmented_case(inputs[index : index + 1], augmentation, count) for index in range(len(inputs))]
        return {name: torch.cat([case[name] for case in cases]) for name in cases[0]}

    def _augmented_case(self, case: torch.Tensor, augmentation: Augmentation, count: int) -> Statistics:
        visible = self.windows.visible_axes(case.dim() - 2)
        axes = augmentation.choose_axes(case, visible)
        if axes and any(map(torch.is_tensor, [*self.windows.args, *self.windows.kwargs.values()])):
            raise InputError("The network takes further tensors, which would not be flipped. Pass flip_axes=[].")
        while True:
            agreement = FlipAgreement(visible)
            views = augmentation.views(case, axes, visible, count)
            statistics = self.statistics(case, views, agreement)
            if augmentation.flip_axes is not None:
                self._check_named_flips(case, views, agreement, _CHECKED_FLIPS.setdefault(augmentation, set()))
                return statistics
            unknown = agreement.unknown_flips()
            if not unknown:
                return statistics
            axes = [axis for axis in axes if axis not in unknown]
            warnings.warn(
                f"Flipping {_in_words(unknown)} changes the labels, so the case is sampled again without. Name the "
                "flips that the network was trained with, as Augmentation(flip_axes=...), to treat all cases alike.",
                stacklevel=2,
            )

    def _check_named_flips(
        self, case: torch.Tensor, views: Sequence[View], agreement: FlipAgreement, checked: set[int]
    ) -> None:
        """Warn of the flips that the network does not know, and add those that need no more checks to ``checked``.

        A view changes the intensities too, and a hard case varies under any change. So a flip is blamed only if it
        changes the labels by itself, while the view's intensities by themselves do not.
        """
        checked |= agreement.known_flips()
        visible, suspects, unknown = agreement.visible, agreement.unknown_flips().keys() - checked, dict[int, float]()
        for axis in sorted(suspects):
            view = next(view for view in views if view.flips == (2 + visible.index(axis),))
            flipped, changed = FlipAgreement(visible), FlipAgreement(visible, compares_unflipped=True)
            self.statistics(case, [View(), replace(view, intensity=())], flipped)
            checked |= flipped.known_flips()
            if flipped.unknown_flips():
                self.statistics(case, [View(), View(intensity=view.intensity)], changed)
                unknown |= {} if changed.unknown_flips() else flipped.unknown_flips()
        if unknown:
            checked.update(unknown)
            source = getattr(case, "meta", {}).get("filename_or_obj")
            named = f" of {ensure_tuple(source)[0]}" if source else ""
            warnings.warn(
                f"Flipping {_in_words(unknown)} changes the labels{named}, which changed intensities do not. The "
                "network was probably not trained with that flip: mend flip_axes or swap_labels.",
                stacklevel=3,
            )

    def _summarize(
        self,
        inputs: torch.Tensor,
        views: Sequence[View],
        agreement: FlipAgreement | None,
        image: torch.Tensor,
        call: CallNetwork,
        boxes: Sequence[Box],
    ) -> Statistics:
        if self.certainty_check is None:
            return self._sample(image, call, views, agreement)
        parts = self.windows.heaviest_parts(inputs, boxes)
        statistics, doubtful = self.certainty_check(image, call, self.new_tally, parts)
        if not self.samples_differ:
            # A network whose dropout does not work must not pass for certain.
            doubtful[0] = True
        if doubtful.any():
            rows = doubtful if self.passes.any_batch else torch.ones_like(doubtful)
            for name, statistic in self._sample(image[rows], call, views, agreement).items():
                statistics[name][rows] = statistic
            statistics["samples_spent"][rows] = len(views) * len(self.passes.networks)
        return statistics

    def _sample(
        self, image: torch.Tensor, call: CallNetwork, views: Sequence[View], agreement: FlipAgreement | None
    ) -> Statistics:
        tally, shape, first, unflipped = self.new_tally(), None, None, None
        for index, view, sample in self.passes.samples(image, call, views):
            if shape is None:
                shape, first = sample.shape, sample
                if agreement and sample.dim() > 2 and any(len(view.flips) == agreement.num_flips for view in views):
                    unflipped = tally.masks(sample)
            elif sample.shape != shape:
                raise InputError(
                    f"Network {index} returns the shape {tuple(sample.shape)}, but network 0 {tuple(shape)}. "
                    "An ensemble's members must predict the same classes."
                )
            elif first is not None:
                # Reading the answer from a GPU would stall it.
                differ = _differ(sample, first)
                self.samples_differ = bool(differ) if differ.is_cpu else differ | self.samples_differ
            is_changed = index == 0 and view is not views[0]
            if agreement and unflipped is not None and is_changed and len(view.flips) == agreement.num_flips:
                agreement.update(view, tally.masks(sample), unflipped)
            tally.update(sample)
            # A hundred classes' logits are too large to hold during the next pass.
            first = None if self.samples_differ is True else first
            del sample
        return tally.statistics(self.passes.masks.vote_variance if self.passes.masks else 1)


def _in_words(unknown_flips: Mapping[int, float]) -> str:
    return " and ".join(f"axis {axis} (Dice {dice:.2f})" for axis, dice in unknown_flips.items())


def _differ(sample: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
    """Return whether two outputs differ by more than the rounding between batches.

    Logits are compared, since saturated probabilities rightly have no variance.
    """
    others = [0, *range(2, first.dim())]
    if first.is_cpu and first.dim() > 2 and first.numel() > _MAX_COMPARED and first.shape[2] > 1:
        halves = zip(sample.chunk(2, dim=2), first.chunk(2, dim=2), strict=True)
        return torch.tensor(any(_differ(*half) for half in halves))
    size = torch.maximum(first.amax(others), -first.amin(others))
    return ~((sample - first).abs_().amax(others) <= 1e-5 * size).all()

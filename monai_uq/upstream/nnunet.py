"""Watching nnU-Net's predictor at work. It has no public way to see a mirrored pass, or a window's place."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

# A 2D window has one index among its slices.
Window = tuple[slice | int, ...]
# Given a window's place in the padded image, and the logits (1, K, *window) of each mirrored pass.
WindowWatcher = Callable[[Window, list[torch.Tensor]], None]


def lay_windows(predictor: "nnUNetPredictor", image: torch.Tensor) -> tuple[torch.Tensor, list[Window]]:
    """Return an image (C, X, Y, Z) as nnU-Net pads it to hold a window, and the places of its windows in that."""
    from acvl_utils.cropping_and_padding.padding import pad_nd_image

    padded = pad_nd_image(image, predictor.configuration_manager.patch_size, "constant", {"value": 0})
    return padded, [window[1:] for window in predictor._internal_get_sliding_window_slicers(padded.shape[1:])]


@contextmanager
def watching_windows(predictor: "nnUNetPredictor", watcher: WindowWatcher) -> Iterator[None]:
    """Show ``watcher`` every window of every fold once, within the block. The predictor's arithmetic is untouched.

    If the GPU's memory runs out, nnU-Net repeats the fold from its first window. Those that the watcher has taken
    are not shown again, so it must take a window wholly or not at all. The others are then gathered on the CPU.
    """
    watch = _Watch(predictor, watcher)
    replaced = {
        "_internal_get_sliding_window_slicers": watch.begin_fold,
        "_internal_predict_sliding_window_return_logits": watch.attempt_fold,
        "_internal_maybe_mirror_and_predict": watch.predict_window,
    }
    hook = predictor.network.register_forward_hook(watch.note_pass)
    vars(predictor).update(replaced)
    try:
        yield
    finally:
        hook.remove()
        for name in replaced:
            delattr(predictor, name)


class _Watch:
    """Stand-ins for three of a predictor's methods, which call the originals and note where it has got to."""

    def __init__(self, predictor: "nnUNetPredictor", watcher: WindowWatcher) -> None:
        self._watcher = watcher
        self._list_windows = predictor._internal_get_sliding_window_slicers
        self._predict_fold = predictor._internal_predict_sliding_window_return_logits
        self._predict_window = predictor._internal_maybe_mirror_and_predict
        axes = [axis + 2 for axis in predictor.allowed_mirroring_axes or ()] if predictor.use_mirroring else []
        self._flips = [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]
        self._passes: list[torch.Tensor] = []

    def begin_fold(self, size: tuple[int, ...]) -> list[Window]:
        self._windows, self._num_shown = self._list_windows(size), 0
        return self._windows

    def attempt_fold(self, data: torch.Tensor, windows: list[Window], do_on_device: bool = True) -> torch.Tensor:
        self._num_predicted, self._has_room = 0, do_on_device
        return self._predict_fold(data, windows, do_on_device)

    def predict_window(self, image: torch.Tensor) -> torch.Tensor:
        try:
            logits = self._predict_window(image)
            if self._num_predicted == self._num_shown:
                with torch.autocast(image.device.type, enabled=False):
                    self._watcher(self._windows[self._num_shown][1:], self._passes)
                self._num_shown += 1
        finally:
            self._passes.clear()
        self._num_predicted += 1
        return logits

    def note_pass(self, network: torch.nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        # Flipping also copies the first pass, to which nnU-Net adds the others.
        self._passes.append((output if self._has_room else output.cpu()).flip(self._flips[len(self._passes)]))

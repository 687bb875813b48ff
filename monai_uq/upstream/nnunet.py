"""Watching nnU-Net's predictor at work. It has no public way to see a mirrored pass, or a window's place."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# Given the padded image's size, a window's place in it, and the logits (1, K, *window) of each mirrored pass.
WindowWatcher = Callable[[tuple[int, ...], tuple[Any, ...], list[torch.Tensor]], None]


@contextmanager
def watching_windows(predictor: Any, watcher: WindowWatcher) -> Iterator[None]:
    """Within the block, ``watcher`` sees every window of every fold. The predictor's own arithmetic is untouched."""
    list_windows, predict_window = (
        predictor._internal_get_sliding_window_slicers,
        predictor._internal_maybe_mirror_and_predict,
    )
    axes = [axis + 2 for axis in predictor.allowed_mirroring_axes or ()] if predictor.use_mirroring else []
    flips = [chosen for count in range(len(axes) + 1) for chosen in itertools.combinations(axes, count)]
    waiting: list[tuple[tuple[int, ...], tuple[Any, ...]]] = []
    outputs: list[torch.Tensor] = []

    def note_windows(size: tuple[int, ...]) -> list[tuple[Any, ...]]:
        windows = list_windows(size)
        waiting[:] = [(tuple(size), window[1:]) for window in windows]
        return windows

    def note_output(network: Any, inputs: Any, output: torch.Tensor) -> None:
        # Also a copy of the first, to which nnU-Net adds the others.
        outputs.append(output.flip(flips[len(outputs)]))

    def predict_and_show(window: torch.Tensor) -> torch.Tensor:
        outputs.clear()
        logits = predict_window(window)
        watcher(*waiting.pop(0), outputs)
        return logits

    hook = predictor.network.register_forward_hook(note_output)
    predictor._internal_get_sliding_window_slicers = note_windows
    predictor._internal_maybe_mirror_and_predict = predict_and_show
    try:
        yield
    finally:
        hook.remove()
        del predictor._internal_get_sliding_window_slicers, predictor._internal_maybe_mirror_and_predict

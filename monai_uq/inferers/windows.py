"""Sampling inside the windows of a MONAI inferer, or around an inferer whose workings are unknown.

Each window draws its own dropout masks. Blending windows within a sample would average independent draws
and shrink the variance, so each window is sampled on its own and its statistics are blended instead.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from monai.inferers import SimpleInferer, SliceInferer, SlidingWindowInferer, SlidingWindowInfererAdapt

Predictor = Callable[..., torch.Tensor]
# Given a function that draws one sample, gives maps (B, *, *spatial) that may be averaged between windows.
Summarizer = Callable[[Callable[[], torch.Tensor]], list[torch.Tensor]]

# These only average what the network returns. A subclass with a __call__ of its own may do anything.
_AVERAGING_CALLS = [
    kind.__call__ for kind in (SimpleInferer, SlidingWindowInferer, SlidingWindowInfererAdapt, SliceInferer)
]


def sample_statistics(
    inferer: Callable, inputs: torch.Tensor, predictor: Predictor, summarize: Summarizer, *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    """The maps that ``summarize`` makes of the samples of ``predictor``, over the whole of ``inputs``."""
    averages = type(inferer).__call__ in _AVERAGING_CALLS and "process_fn" not in kwargs
    return (_sample_inside if averages else _sample_around)(inferer, inputs, predictor, summarize, *args, **kwargs)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory without metadata, which is slow to carry and garbled by concatenation."""
    return tensor.as_subclass(torch.Tensor)


def _sample_inside(
    inferer: Callable, inputs: torch.Tensor, predictor: Predictor, summarize: Summarizer, *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    widths: list[int] = []

    def summarize_window(window: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        window = window.to(inputs.dtype)
        statistics = summarize(lambda: predictor(window, *args, **kwargs))
        widths[:] = [statistic.shape[1] for statistic in statistics]
        # One tensor, since buffered windows silently drop every output but the first.
        return torch.cat(statistics, dim=1)

    # Windows are blended in the dtype of the input, and half precision would flush small variances to 0.
    low_precision = inputs.dtype in (torch.float16, torch.bfloat16)
    blended = inferer(inputs.float() if low_precision else inputs, summarize_window, *args, **kwargs)
    return list(plain(blended).split(widths, dim=1))


def _sample_around(
    inferer: Callable, inputs: torch.Tensor, predictor: Predictor, summarize: Summarizer, *args: Any, **kwargs: Any
) -> list[torch.Tensor]:
    windows = passes = 0

    def counting_predictor(window: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        nonlocal windows
        windows += len(window)
        return predictor(window, *args, **kwargs)

    def draw() -> torch.Tensor:
        nonlocal passes
        passes += 1
        return plain(inferer(inputs, counting_predictor, *args, **kwargs))

    statistics = summarize(draw)
    if windows > passes * len(inputs):
        warnings.warn(
            f"{type(inferer).__name__} runs the network several times a case, and is sampled as a whole. Wherever it "
            "averages those runs, the epistemic variance is too small. MONAI's SlidingWindowInferer and SliceInferer "
            "are sampled inside each window and have no such bias.",
            stacklevel=2,
        )
    return statistics

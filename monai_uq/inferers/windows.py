"""Sampling inside the windows of a MONAI inferer, or around an inferer whose workings are unknown.

Each window draws its own dropout masks. Blending windows within a sample would average independent draws
and shrink the variance, so each window is sampled on its own and its statistics are blended instead.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from monai.inferers import (
    AvgMerger,
    PatchInferer,
    SimpleInferer,
    SliceInferer,
    SlidingWindowInferer,
    SlidingWindowInfererAdapt,
)

from monai_uq.base.errors import SamplingError
from monai_uq.inferers.averaging import WatchedNetwork

# What a network returns for an image.
Run = Callable[[torch.Tensor, Any], Any]
# Maps (B, *, *spatial) that may be averaged between windows, and what makes them of an image.
Statistics = dict[str, torch.Tensor]
Summarizer = Callable[[torch.Tensor, Run], Statistics]

# These only average what the network returns. A subclass with a __call__ of its own may do anything.
_AVERAGING_CALLS = [
    kind.__call__ for kind in (SimpleInferer, SlidingWindowInferer, SlidingWindowInfererAdapt, SliceInferer)
]


class Windows:
    """The user's inferer, with the further arguments of one call.

    Attributes:
        inside: whether each window is sampled, or the inferer as a whole.
        any_batch: whether a network may be run on any batch of the images, as no further argument is tied to them.
        refuses_averaging: whether an inferer that is sampled as a whole must still be checked for averaging.
        devices: any other than the input's on which the inferer runs its windows.
    """

    def __init__(self, inferer: Any, *args: Any, **kwargs: Any) -> None:
        self.inferer, self.args, self.kwargs = inferer, args, kwargs
        self.inside = _only_averages(inferer) and "process_fn" not in kwargs
        self.any_batch = self.inside and not (args or kwargs or getattr(inferer, "with_coord", False))
        self.refuses_averaging = False
        self.devices = [torch.device(inferer.sw_device)] if getattr(inferer, "sw_device", None) is not None else []

    def visible_axes(self, spatial_dims: int) -> list[int]:
        """The input's spatial axes that a sampled image has, in order."""
        across = self.inferer.spatial_dim if self.inside and isinstance(self.inferer, SliceInferer) else None
        return [axis for axis in range(spatial_dims) if axis != across]

    def statistics(self, inputs: torch.Tensor, summarize: Summarizer) -> Statistics:
        """The maps of ``summarize`` over the whole of ``inputs``."""
        return self._blend(inputs, summarize) if self.inside else summarize(inputs, self._run_inferer)

    def _blend(self, inputs: torch.Tensor, summarize: Summarizer) -> Statistics:
        inferer, before, after = self.inferer, None, None
        widths: dict[str, int] = {}
        if isinstance(inferer, PatchInferer):
            # Its own steps belong to each sample, not to their statistics.
            inferer, before, after = copy.copy(inferer), inferer.preprocessing, inferer.postprocessing
            inferer.preprocessing = inferer.postprocessing = inferer.output_keys = None

        def summarize_window(window: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            def run(image: torch.Tensor, network: Callable) -> Any:
                output = network(before(image) if before else image, *args, **kwargs)
                return after(output) if after else output

            statistics = summarize(without_metadata(window).to(inputs.dtype), run)
            widths.update({name: statistic.shape[1] for name, statistic in statistics.items()})
            # One tensor, since buffered windows silently drop every output but the first.
            return torch.cat(list(statistics.values()), dim=1)

        # Windows are blended in the dtype of the input, and half precision would flush small variances to 0.
        wide = inputs if inputs.dtype in (torch.float32, torch.float64) else inputs.float()
        blended = without_metadata(inferer(wide, summarize_window, *self.args, **self.kwargs))
        return dict(zip(widths, blended.split(list(widths.values()), dim=1), strict=True))

    def _run_inferer(self, image: torch.Tensor, network: Callable) -> Any:
        def infer(network: Callable) -> Any:
            return self.inferer(image, network, *self.args, **self.kwargs)

        watched = WatchedNetwork(network)
        output = infer(watched)
        if self.refuses_averaging and watched.num_images > len(image):
            if watched.is_averaged_by(infer):
                raise SamplingError(
                    f"{getattr(self.inferer, '__name__', type(self.inferer).__name__)} averages several runs of the "
                    "network, each with dropout masks of its own, which would make the epistemic variance too small. "
                    "Use MONAI's SlidingWindowInferer, SliceInferer or PatchInferer, which are sampled inside each "
                    "window, or tiles that do not overlap. For flips, pass augmentation=Augmentation()."
                )
            self.refuses_averaging = False
        return output


def without_metadata(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory without metadata, which is slow to carry and garbled by concatenation."""
    return tensor.as_subclass(torch.Tensor)


def _only_averages(inferer: Any) -> bool:
    if type(inferer).__call__ is PatchInferer.__call__:
        return inferer.merger_cls is AvgMerger and set(inferer.merger_kwargs) <= {"device", "count_dtype"}
    return type(inferer).__call__ in _AVERAGING_CALLS

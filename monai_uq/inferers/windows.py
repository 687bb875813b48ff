"""Sampling inside the windows of a MONAI inferer, or around an inferer whose workings are unknown.

Each window draws its own dropout masks. Blending windows within a sample would average independent draws
and shrink the variance, so each window is sampled on its own and its statistics are blended instead.
"""

import copy
from collections.abc import Callable, Sequence

import torch
from monai.inferers import (
    AvgMerger,
    PatchInferer,
    SimpleInferer,
    SliceInferer,
    SlidingWindowInferer,
    SlidingWindowInfererAdapt,
)
from monai.utils import ensure_tuple_rep, fall_back_tuple

from monai_uq.base.errors import SamplingError
from monai_uq.inferers.averaging import WatchedNetwork
from monai_uq.inferers.network_state import Network
from monai_uq.upstream.untyped import HandedOn

# Gives an image to a network, with the inferer's further arguments and steps, and returns the output.
CallNetwork = Callable[[torch.Tensor, Network], object]
# Maps (B, *, *spatial) by name, which may be averaged between windows.
Statistics = dict[str, torch.Tensor]
Box = tuple[slice, ...]
# Makes those maps of a batch of windows. It is told where each window lies, if that is known.
Summarizer = Callable[[torch.Tensor, CallNetwork, Sequence[Box]], Statistics]

# These only average what the network returns. A subclass with a __call__ of its own may do anything.
_SLIDING_CALLS = [SlidingWindowInferer.__call__, SlidingWindowInfererAdapt.__call__]
_AVERAGING_CALLS = [*_SLIDING_CALLS, SimpleInferer.__call__, SliceInferer.__call__]


class Windows:
    """The user's inferer, with the further arguments of one call.

    Attributes:
        inside: whether each window is sampled, or the inferer as a whole.
        any_batch: whether a network may be run on any batch of the images, as no further argument is tied to them.
        slides: whether the inferer is MONAI's own sliding window, and can say where each window lies.
        refuses_averaging: whether an inferer that is sampled as a whole must still be checked for averaging.
        devices: the devices, beside the input's, on which the inferer runs its windows.
    """

    def __init__(self, inferer: Callable, *args: object, **kwargs: object) -> None:
        self.inferer, self.args, self.kwargs = inferer, args, kwargs
        self.inside = _only_averages(inferer) and "process_fn" not in kwargs
        self.any_batch = self.inside and not (args or kwargs or getattr(inferer, "with_coord", False))
        self.slides = self.any_batch and type(inferer).__call__ in _SLIDING_CALLS
        self.refuses_averaging = False
        sw_device = getattr(inferer, "sw_device", None)
        self.devices = [] if sw_device is None else [torch.device(sw_device)]

    def visible_axes(self, spatial_dims: int) -> list[int]:
        """Return the input's spatial axes that a sampled image has, in order."""
        across = self.inferer.spatial_dim if self.inside and isinstance(self.inferer, SliceInferer) else None
        return [axis for axis in range(spatial_dims) if axis != across]

    def statistics(self, inputs: torch.Tensor, summarize: Summarizer) -> Statistics:
        """Return the maps of ``summarize`` over the whole of ``inputs``."""
        return self._blend(inputs, summarize) if self.inside else summarize(inputs, self._run_inferer, ())

    def window_size(self, inputs: torch.Tensor) -> tuple[int, ...]:
        """Return the size in voxels of the windows of a ``SlidingWindowInferer``."""
        assert isinstance(self.inferer, SlidingWindowInferer)
        return tuple(fall_back_tuple(self.inferer.roi_size, inputs.shape[2:]))

    def heaviest_parts(self, inputs: torch.Tensor, boxes: Sequence[Box]) -> list[Box]:
        """Return the part of each Gaussian window to which no other's centre is nearer. Other windows have none."""
        if not (boxes and isinstance(self.inferer, SlidingWindowInferer) and self.inferer.mode == "gaussian"):
            return []
        overlaps = ensure_tuple_rep(self.inferer.overlap, inputs.dim() - 2)
        return [tuple(map(_nearest_part, box, inputs.shape[2:], overlaps)) for box in boxes]

    def blending_on_the_cpu(self, inputs: torch.Tensor) -> "Windows | None":
        """Return the same windows, run where they are but blended on the CPU.

        None if that is impossible or so already.
        """
        if not (self.inside and isinstance(self.inferer, SlidingWindowInferer)):
            return None
        if torch.device(self.inferer.device or inputs.device).type == "cpu":
            return None
        moved = copy.copy(self)
        moved.inferer = copy.copy(self.inferer)
        moved.inferer.device = "cpu"
        return moved

    def _blend(self, inputs: torch.Tensor, summarize: Summarizer) -> Statistics:
        inferer, before, after = self.inferer, None, None
        widths: dict[str, int] = {}
        if isinstance(inferer, PatchInferer):
            # Its own steps belong to each sample, not to their statistics.
            inferer, before, after = copy.copy(inferer), inferer.preprocessing, inferer.postprocessing
            inferer.preprocessing = inferer.postprocessing = inferer.output_keys = None
        if self.slides and isinstance(inferer, SlidingWindowInferer):
            inferer = copy.copy(inferer)
            inferer.with_coord = True

        def summarize_window(window: torch.Tensor, *args: HandedOn, **kwargs: object) -> torch.Tensor:
            boxes = [tuple(place[2:]) for place in args[0]] if self.slides else []
            args = () if self.slides else args

            def call(image: torch.Tensor, network: Network) -> object:
                output = network(before(image) if before else image, *args, **kwargs)
                return after(output) if after else output

            statistics = summarize(without_metadata(window).to(inputs.dtype), call, boxes)
            widths.update({name: statistic.shape[1] for name, statistic in statistics.items()})
            # One tensor, since buffered windows silently drop every output but the first.
            return torch.cat(list(statistics.values()), dim=1)

        # Windows are blended in the dtype of the input, and half precision would flush small variances to 0.
        wide = inputs if inputs.dtype in (torch.float32, torch.float64) else inputs.float()
        blended = inferer(wide, summarize_window, *self.args, **self.kwargs)
        assert isinstance(blended, torch.Tensor)
        return dict(zip(widths, without_metadata(blended).split(list(widths.values()), dim=1), strict=True))

    def _run_inferer(self, image: torch.Tensor, network: Network) -> object:
        def infer(network: Network) -> object:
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


def _nearest_part(window: slice, image_size: int, overlap: float) -> slice:
    """Return that part along one axis. MONAI's windows start at even steps, and the last ends with the image."""
    size = window.stop - window.start
    step, last = max(int(size * (1 - overlap)), 1), max(image_size - size, 0)
    to_previous, to_next = (window.start - 1) % step + 1, min(step, last - window.start)
    return slice((size - to_previous) // 2 if window.start else 0, (size + to_next + 1) // 2 if to_next else size)


def without_metadata(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory without metadata, which is slow to carry and garbled by concatenation."""
    return tensor.as_subclass(torch.Tensor)


def _only_averages(inferer: Callable) -> bool:
    if isinstance(inferer, PatchInferer) and type(inferer).__call__ is PatchInferer.__call__:
        return inferer.merger_cls is AvgMerger and set(inferer.merger_kwargs) <= {"device", "count_dtype"}
    return type(inferer).__call__ in _AVERAGING_CALLS

"""Running networks on many views of a window, as fast as each network allows."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from monai_uq.base.errors import InputError, SamplingError
from monai_uq.inferers.dropout_switch import DropoutSwitch
from monai_uq.inferers.kernels import FastKernels
from monai_uq.inferers.last_activation import LastActivation
from monai_uq.inferers.network_state import Network, modules_of
from monai_uq.inferers.rounding import RoundingCheck, precision
from monai_uq.inferers.sharing import SharedLayers
from monai_uq.inferers.views import View
from monai_uq.inferers.windows import CallNetwork, without_metadata
from monai_uq.upstream.torch_internals import is_compiled

logger = logging.getLogger(__name__)

# The voxels and the samples of one batch. Larger batches fall out of a CPU's cache.
_CPU_BATCH, _GPU_BATCH = (1 << 17, 4), (1 << 23, 20)


class ForwardPasses:
    """The passes of one call. What a network cannot take is given up for the rest of it.

    Args:
        networks: ready to be called.
        batch_size: the samples that share a pass. None fits it to the size of the window.
        output_key: says which of several outputs is the prediction.
        check_output: is given each network's first output, the network, and whether it applied an activation.
        any_batch: whether batches may be split, and their memory layout changed.
        dropout: the switch of the networks' dropout, if that is on in these passes.
        rounding: decides on bfloat16. Passes without dropout follow its last verdict. None keeps to float32.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        batch_size: int | None,
        output_key: int | str | None,
        check_output: Callable[[torch.Tensor, Network, bool | None], None],
        any_batch: bool,
        dropout: DropoutSwitch | None = None,
        rounding: RoundingCheck | None = None,
    ) -> None:
        self.networks, self.output_key, self.check_output = networks, output_key, check_output
        self.dropout, self.masks = dropout, dropout.masks if dropout else None
        self.any_batch = self.tuned = any_batch and not any(map(_mixes_its_batch, modules_of(networks)))
        self.batch_size = batch_size if self.any_batch else 1
        self.max_images: float = math.inf
        self.num_checked = 0
        self.rounding = rounding if self.tuned else None
        self.kernels = FastKernels()

    def samples(
        self, image: torch.Tensor, call: CallNetwork, views: Sequence[View]
    ) -> Iterator[tuple[int, View, torch.Tensor]]:
        """Yield the network's index, the view, and the output with the view undone, for each network and view."""
        for index in range(len(self.networks)):
            if self.masks:
                self.masks.begin_window()
            draw = partial(self._outputs, index, image, call, views)
            if self.rounding and self.dropout and index == 0:
                outputs = self.rounding.checked_samples(draw, len(views))
            else:
                outputs = draw(len(views), bool(self.rounding and self.rounding.has_passed))
            for view in views:
                yield index, view, view.undo(next(outputs))

    def _outputs(
        self, index: int, image: torch.Tensor, call: CallNetwork, views: Sequence[View], count: int, bfloat16: bool
    ) -> Iterator[torch.Tensor]:
        """Yield one network's outputs for the first ``count`` views."""
        done, dropout = 0, self.dropout
        can_share = dropout and count > 1 and not any(view.flips or view.intensity for view in views)
        shared = SharedLayers(lambda: dropout.draws) if dropout and can_share else None
        while done < count:
            batch = views[done : min(done + self._samples_a_pass(image), count)]
            if self.masks:
                self.masks.begin_pass(range(done, done + len(batch)), len(batch) * len(image))
            if shared:
                shared.begin_pass(len(batch))
            if dropout and dropout.draws_shared:
                # Such a network may write its random weights in ways that the kernels cannot see.
                self.kernels = FastKernels()
            in_bfloat16 = bfloat16 and self.rounding is not None
            try:
                output = self._run(index, torch.cat([view.apply(image) for view in batch]), call, shared, in_bfloat16)
            except Exception as error:  # A network that wants one type, layout or batch size may raise anything.
                if isinstance(error, InputError) or not self._give_way(error, len(batch) * len(image), in_bfloat16):
                    raise
                continue
            if len(batch) > 1 and dropout and dropout.draws_shared:
                continue
            done += len(batch)
            # Each is handed over, since a hundred classes' logits are too large to hold during the next pass.
            outputs = list(output.chunk(len(batch)))
            del output
            while outputs:
                yield outputs.pop(0)

    def _samples_a_pass(self, image: torch.Tensor) -> int:
        if self.dropout and self.dropout.draws_shared:
            return 1
        voxels, most = _CPU_BATCH if image.is_cpu else _GPU_BATCH
        wanted = self.batch_size or min(voxels // image[:, :1].numel(), most)
        return max(1, int(min(wanted, self.max_images / len(image))))

    def _run(
        self, index: int, images: torch.Tensor, call: CallNetwork, shared: SharedLayers | None, bfloat16: bool
    ) -> torch.Tensor:
        network, unchecked = self.networks[index], index == self.num_checked
        parts = images.split(int(self.max_images)) if len(images) > self.max_images else [images]
        last = LastActivation() if unchecked and not any(map(_is_scripted_or_compiled, modules_of([network]))) else None
        with ExitStack() as stack:
            if unchecked and self.dropout:
                stack.enter_context(self.dropout.must_draw(index, len(parts[0])))
            if self.tuned and images.is_cpu:
                stack.enter_context(precision(bfloat16))
                stack.enter_context(self.kernels.sharing(shared if len(parts) == 1 else None))
            if last:
                stack.enter_context(last)
            outputs = [without_metadata(select_output(call(part, network), self.output_key)) for part in parts]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        if self.tuned and output.shape[:1] != images.shape[:1]:
            raise ValueError(f"{len(images)} images gave the shape {tuple(output.shape)}.")
        if unchecked:
            self.check_output(output, network, last.could_have_made(output) if last else None)
            self.num_checked += 1
        return output

    def _give_way(self, error: Exception, num_images: int, in_bfloat16: bool) -> bool:
        """Fall back to a smaller batch, to float32 or to plain kernels, and return whether any was left to try."""
        num_images = int(min(num_images, self.max_images))
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            self.max_images = num_images // 2
            logger.warning("Memory ran out with %d window(s) a pass.", num_images)
            return self.any_batch and num_images > 1
        self.rounding = None
        if in_bfloat16:
            return True
        was_tuned, self.tuned, self.batch_size = self.tuned, False, 1
        return was_tuned


def _is_scripted_or_compiled(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or is_compiled(module)


def _mixes_its_batch(module: torch.nn.Module) -> bool:
    """Return whether this is batch norm without running statistics, which normalises the samples by each other."""
    name = getattr(module, "original_name", type(module).__name__)
    return "BatchNorm" in name and getattr(module, "running_mean", True) is None


def select_output(output: object, key: int | str | None) -> torch.Tensor:
    """Return the prediction among a network's outputs: that under ``key``, or else the only tensor."""
    if isinstance(output, torch.Tensor):
        return output
    if isinstance(output, Mapping | Sequence):
        outputs = output if isinstance(output, Mapping) else dict(enumerate(output))
        keys = [name for name, value in outputs.items() if isinstance(value, torch.Tensor)]
        if key in keys or (key is None and len(keys) == 1):
            return outputs[keys[0] if key is None else key]
        advice = f"Say which is the prediction with output_key, one of {keys}."
    else:
        advice = "Wrap it in a module that returns the logits."
    raise SamplingError(f"The network returns a {type(output).__name__}, not one tensor. {advice}")

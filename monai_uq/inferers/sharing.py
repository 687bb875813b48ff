"""Computing once what all samples of a window have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from monai_uq.inferers.convolutions import Geometry, Kernel, PreparedKernels
from monai_uq.inferers.layout import channels_last
from monai_uq.upstream.torch_internals import version_of

# The bytes that are kept for one window. The logits of many classes are not worth a copy.
_MAX_BYTES = 1 << 28


@dataclass(frozen=True)
class _Convolved:
    """One sample's input to a convolution, and the output. Nobody else holds these tensors."""

    kernel: Kernel
    images: torch.Tensor
    bias: torch.Tensor | None
    output: torch.Tensor


@dataclass(frozen=True)
class _Joined:
    """Two tensors, their concatenation, and how often that had then been changed in place."""

    first: torch.Tensor
    second: torch.Tensor
    whole: torch.Tensor
    version: int | None


class SharedLayers:
    """The convolutions that dropout has not reached, in the passes over one window.

    These are the ones before the first dropout, and the skip half of one that follows a concatenation. The order of
    the calls only suggests them: a result is reused if its weights and every bit of its input are the same.

    Args:
        count_draws: says how often dropout has run.
    """

    def __init__(self, count_draws: Callable[[], int]) -> None:
        self._count_draws = count_draws
        # By the place of the convolution in a pass. None stands for one that has differed after all.
        self._known: dict[int, _Convolved | None] = {}
        self.begin_pass(1)

    def begin_pass(self, num_samples: int) -> None:
        """Note that the next batch holds so many samples, one after the other."""
        self._num_samples, self._place, self._draws_before = num_samples, 0, self._count_draws()
        self._made_before_dropout = WeakTensorKeyDictionary()
        self._just_joined: _Joined | None = None

    def note_call(self, function: Callable, args: Sequence[object], output: object) -> None:
        """Note any call of the network's to torch."""
        self._just_joined = None
        if not isinstance(output, torch.Tensor):
            return
        if self._count_draws() == self._draws_before:
            self._made_before_dropout[output] = True
        elif function is torch.cat and args and isinstance(args[0], Sequence) and len(args[0]) == 2:
            self._just_joined = _Joined(args[0][0], args[0][1], output, version_of(output))

    def convolve(
        self,
        kernels: PreparedKernels,
        images: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        geometry: Geometry,
        dtype: torch.dtype,
    ) -> torch.Tensor | None:
        """Return the convolution in ``dtype`` if some of it is shared, and else None."""
        self._place += 1
        if self._known.get(self._place, True) is None or len(images) % self._num_samples:
            return None
        if self._count_draws() == self._draws_before:
            images = channels_last(images, dtype)
            shared = self._once(kernels.kernel(weight, geometry, images), images, bias)
            return None if shared is None else _repeated(shared, self._num_samples)
        halves = self._halves(images) if geometry.groups == 1 and geometry.output_padding is None else None
        if halves is None:
            return None
        (skip, skip_channels), (rest, rest_channels) = ((channels_last(part, dtype), its) for part, its in halves)
        shared = self._once(kernels.kernel(weight, geometry, skip, skip_channels), skip, None)
        if shared is None:
            return None
        output = kernels.kernel(weight, geometry, rest, rest_channels)(rest, bias)
        output.unflatten(0, (self._num_samples, -1)).add_(shared)
        return output

    def _halves(self, images: torch.Tensor) -> list[tuple[torch.Tensor, range]] | None:
        """Return the skip and the other part, each with its channels, if the last call made ``images`` of the two."""
        joined = self._just_joined
        # TorchScript changes tensors without any call that is noted.
        if joined is None or joined.whole is not images or joined.version != version_of(images):
            return None
        first, second = joined.first, joined.second
        if not (first.dim() == second.dim() and first.shape[1] + second.shape[1] == images.shape[1]):
            return None
        halves = [(first, range(first.shape[1])), (second, range(first.shape[1], images.shape[1]))]
        if first in self._made_before_dropout:
            return halves
        return halves[::-1] if second in self._made_before_dropout else None

    def _once(self, kernel: Kernel, images: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | None:
        """Return the output for one sample, if all samples so far have had the same input."""
        known = self._known.get(self._place)
        self._known[self._place] = None
        room = _MAX_BYTES - sum(one.images.nbytes + one.output.nbytes for one in self._known.values() if one)
        if known is None and images.nbytes // self._num_samples <= room:
            first = images[: len(images) // self._num_samples].clone()
            known = _Convolved(kernel, first, _copy_of(bias), kernel(first, bias))
        if not (known and known.kernel is kernel and _is_same(known.bias, bias) and self._repeat(images, known.images)):
            return None
        if known.images.nbytes + known.output.nbytes <= room:
            self._known[self._place] = known
        return known.output

    def _repeat(self, images: torch.Tensor, of_one_sample: torch.Tensor) -> bool:
        """Return whether every sample of channels-last ``images`` has the bits of that one."""
        if images.shape != (self._num_samples * len(of_one_sample), *of_one_sample.shape[1:]):
            return False
        # NumPy compares several times as fast as torch.
        bits, expected = (part.movedim(1, -1).view(-1).view(torch.int16).numpy() for part in (images, of_one_sample))
        return bool(np.equal(bits.reshape(self._num_samples, -1), expected).all())


def _repeated(images: torch.Tensor, count: int) -> torch.Tensor:
    return torch.cat([images.movedim(1, -1)] * count).movedim(-1, 1)


def _copy_of(bias: torch.Tensor | None) -> torch.Tensor | None:
    return None if bias is None else bias.clone()


def _is_same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)

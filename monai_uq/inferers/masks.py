"""Stratified dropout masks: over T samples, each unit is dropped as nearly ``rate * T`` times as can be.

A unit draws one uniform number u. Sample t sees u + order(t) / T, modulo 1, for a random order of 0 to T - 1, and
drops the unit if that lies below the rate. That is uniform whatever the order, and independent between units, so each
single mask has exactly dropout's distribution. Only the samples depend on each other: they form a Latin hypercube.

The expected epistemic variance is V - Var(mean), where V is the variance over all masks. Stratifying removes the part
of Var(mean) that is a sum over single units, and the rest grows by at most T / (T - 1) (Owen 1997). So the expectation
lies between V (1 - 1 / (T - 1)) and V, and needs no correction.
"""

import math

import numpy as np
import torch

from monai_uq.inferers.layout import channels_last, channels_last_format

# The uniform numbers have 16 bits, which meet a rate to within 1e-5.
_NUM_LEVELS = 1 << 16
# Units take their orders from a table in turn. Its length is prime, so that it does not keep step with the channels.
_NUM_ORDERS = 1021
# On a CPU, a mask of so many values stays in the cache.
_CPU_BLOCK = 256 * _NUM_ORDERS


class StratifiedMasks:
    """The masks of ``num_samples`` samples of each window. They are drawn again for each pass, and never kept.

    Attributes:
        rates: the dropout rates of the layers that it has served.
    """

    def __init__(self, num_samples: int, seed: int) -> None:
        self.num_samples, self.seed = num_samples, seed
        self.rates: set[float] = set()
        bins = np.arange(num_samples) * _NUM_LEVELS // num_samples
        self._shifts = (
            np.random.default_rng(seed).permuted(np.tile(bins[:, None], _NUM_ORDERS), axis=0).astype(np.int16)
        )
        self._shifts_on: dict[torch.device, torch.Tensor] = {}
        self._window, self._layer, self._samples, self._num_images = 0, 0, range(1), 0

    def begin_window(self) -> None:
        """Go on to new masks. Until then, a sample that is run again gets the same."""
        self._window += 1

    def begin_pass(self, samples: range, num_images: int) -> None:
        """Note that the next batch holds these samples, one after the other, and so many images in all."""
        self._layer, self._samples, self._num_images = 0, samples, num_images

    def can_serve(self, values: torch.Tensor) -> bool:
        """Return whether the samples can be told apart. A transformer may have put its tokens first."""
        is_batch_first = values.dim() > 1 and len(values) == self._num_images and values.shape[1] != len(values)
        is_image = values.dim() > 3 and len(values) == self._num_images
        return values.numel() > 0 and (len(self._samples) == 1 or is_batch_first or is_image)

    def drop(self, values: torch.Tensor, rate: float) -> torch.Tensor:
        """Return ``values`` after element-wise dropout."""
        self._layer += 1
        self.rates.add(rate)
        if not values.is_contiguous(memory_format=channels_last_format(values)):
            values = values.contiguous()
        output, num_dropped = torch.empty_like(values), min(round(rate * _NUM_LEVELS), _NUM_LEVELS - 1)
        # In the order of memory, a row for each sample.
        size = values.numel() // len(self._samples)
        sources, targets = (part.as_strided((len(self._samples), size), (size, 1)) for part in (values, output))
        seeds = np.random.SeedSequence([self.seed, self._window, self._layer])
        bits, block = np.random.SFC64(seeds), _CPU_BLOCK if values.is_cpu else size
        for source, target in zip(sources.split(block, dim=1), targets.split(block, dim=1), strict=True):
            target.copy_(self._kept(source.shape[1], num_dropped, bits, values.device))
            torch.addcmul(source.new_zeros(()), source, target, value=1 / (1 - num_dropped / _NUM_LEVELS), out=target)
        return output

    def drop_channels(self, values: torch.Tensor, rate: float) -> torch.Tensor:
        """Return ``values`` (B, C, *spatial) after dropout of whole channels."""
        ones = values.new_ones(*values.shape[:2], *[1] * (values.dim() - 2))
        if values.dtype != torch.bfloat16:
            return values * self.drop(ones, rate)
        # The factor 1 / (1 - rate) would be rounded the same way in every voxel.
        kept = self.drop(ones, rate).sign_()
        # Spread along a row, the mask fills the processor's vectors.
        along_row = channels_last(kept.expand(*kept.shape[:-1], values.shape[-1]))
        return (values * along_row).mul_(1 / (1 - rate))

    @property
    def vote_variance(self) -> float:
        """Return the variance of the samples' share of votes for a label, over that of as many independent samples.

        Where a logit is near linear in the masks, half of a vote's variance, summed across a boundary, is a sum over
        single units. Stratifying removes that half, but for the rounding of ``rate * T`` to whole drops.
        For any other network the true value lies between 0 and T / (T - 1), so at T = 10 the disagreement is off by
        at most 7% of itself.
        """
        left = [_variance_left(rate, self.num_samples) for rate in self.rates]
        return (1 + sum(left) / len(left)) / 2 if left else 1.0

    def _kept(self, count: int, num_dropped: int, bits: np.random.BitGenerator, device: torch.device) -> torch.Tensor:
        """Return 1 for each unit that is kept, (samples, count). Sums of 16 bits wrap round, which is the modulo."""
        rows, lowest = math.ceil(count / _NUM_ORDERS), -_NUM_LEVELS // 2
        samples = slice(self._samples.start, self._samples.stop)
        if device.type == "cpu":
            # NumPy draws and compares several times as fast as torch.
            drawn = bits.random_raw(math.ceil(rows * _NUM_ORDERS / 4)).view(np.int16)[: rows * _NUM_ORDERS]
            kept = torch.from_numpy(drawn.reshape(rows, -1) + self._shifts[samples, None] >= lowest + num_dropped)
        else:
            generator = torch.Generator(device).manual_seed(int(bits.random_raw()))
            size = (rows * _NUM_ORDERS,)
            uniform = torch.randint(lowest, -lowest, size, generator=generator, dtype=torch.int16, device=device)
            if device not in self._shifts_on:
                self._shifts_on[device] = torch.from_numpy(self._shifts).to(device, non_blocking=True)
            kept = uniform.view(rows, -1) + self._shifts_on[device][samples, None] >= lowest + num_dropped
        return kept.view(torch.uint8).flatten(1)[:, :count]


def _variance_left(rate: float, num_samples: int) -> float:
    """Return the variance of the number of times that a unit is dropped, as a share of the binomial variance."""
    fraction = rate * num_samples % 1
    return fraction * (1 - fraction) / (num_samples * rate * (1 - rate))

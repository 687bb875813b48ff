"""Resampling axis by axis where MONAI would give every voxel three coordinates, which takes several times as long."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from monai_uq.io.axis_interpolation import interpolate_by_axis
from monai_uq.upstream.untyped import HandedOn, Made

# In halves of the image's size. So little between two axes is the rounding of an oblique scan's affine.
_NO_SHEAR = 1e-7


class AxisByAxis(TorchFunctionMode):
    """Within this block, a ``Spacing`` that only zooms and shifts a volume on the CPU makes no grid of coordinates.

    Its ``affine_grid`` gives a stand-in, which holds no numbers and which only the next ``grid_sample`` can take.
    """

    _stand_in: torch.Tensor | None = None

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence[HandedOn] = (), kwargs: dict[str, HandedOn] | None = None
    ) -> Made:
        kwargs = kwargs or {}
        if func is functional.affine_grid and _only_zooms_and_shifts(args[0]):
            self._theta, self._size = args
            self._stand_in = torch.tensor(False).expand(1, *self._size[2:], len(self._size) - 2)
            return self._stand_in
        if func is functional.grid_sample and args[1] is self._stand_in:
            assert (kwargs["mode"], kwargs["padding_mode"]) == ("bilinear", "border")
            return _resample(args[0], self._theta[0], self._size[2:], kwargs["align_corners"])
        return func(*args, **kwargs)


def _only_zooms_and_shifts(theta: torch.Tensor) -> bool:
    matrix = theta[0, :, :-1]
    return theta.is_cpu and bool((matrix - matrix.diag().diag()).abs().max() < _NO_SHEAR)


def _resample(values: torch.Tensor, theta: torch.Tensor, shape: Sequence[int], align_corners: bool) -> torch.Tensor:
    """Return what a linear ``grid_sample`` makes of values (1, C, *spatial), with the edge repeated beyond them."""
    positions = []
    # The matrix's first row is of the last axis.
    for row, (size, coefficients) in enumerate(zip(reversed(shape), theta.double(), strict=True)):
        last = values.shape[-1 - row] - 1
        centres = torch.linspace(-1, 1, size, dtype=torch.float64) * (size > 1)
        centres *= 1 if align_corners else (size - 1) / size
        sampled = centres * coefficients[row] + coefficients[-1]
        positions.append((sampled * (last if align_corners else last + 1) + last) / 2)
    # MONAI's result is never the very memory of its input.
    resampled = interpolate_by_axis(values, positions[::-1])
    return resampled.clone() if resampled.data_ptr() == values.data_ptr() else resampled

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
    """Within this block, MONAI's steps that only zoom and shift a volume on the CPU make no grid of coordinates.

    ``affine_grid`` gives a stand-in without numbers, which only the next ``grid_sample`` can take. So no code of the
    user's may run in the block.
    """

    _stand_in: torch.Tensor | None = None

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence[HandedOn] = (), kwargs: dict[str, HandedOn] | None = None
    ) -> Made:
        kwargs = kwargs or {}
        if func is functional.affine_grid and args[0].is_cpu and len(args[0]) == 1:
            self._theta, self._size = args
            self._stand_in = torch.tensor(False).expand(1, *self._size[2:], len(self._size) - 2)
            return self._stand_in
        if func is functional.grid_sample and args[1] is self._stand_in:
            return self._sample(args[0], kwargs)
        return func(*args, **kwargs)

    def _sample(self, values: torch.Tensor, options: dict[str, HandedOn]) -> torch.Tensor:
        matrix, align_corners = self._theta[0, :, :-1], options["align_corners"]
        shear, way = float((matrix - matrix.diag().diag()).abs().max()), (options["mode"], options["padding_mode"])
        if way == ("bilinear", "border") and shear < _NO_SHEAR:
            return _resample(values, self._theta[0], self._size[2:], align_corners)
        # The least shear would decide the voxels that lie halfway between two.
        if way == ("nearest", "border") and shear == 0:
            return _take_nearest(values, self._theta, self._size[2:], align_corners)
        grid = functional.affine_grid(self._theta, self._size, align_corners=align_corners)
        return functional.grid_sample(values, grid, **options)


def _take_nearest(values: torch.Tensor, theta: torch.Tensor, shape: Sequence[int], align_corners: bool) -> torch.Tensor:
    """Return the nearest values (1, C, *shape). Torch finds them along a thin grid, so that it rounds as it would."""
    for axis, size in reversed(list(enumerate(shape, start=2))):
        thin = [size if other == axis else 2 for other in range(2, values.dim())]
        grid = functional.affine_grid(theta, [1, 1, *thin], align_corners=align_corners)
        indices = torch.arange(values.shape[axis], dtype=values.dtype).view(1, 1, *[1] * (len(shape) - 1), -1)
        nearest = functional.grid_sample(indices.movedim(-1, axis), grid, "nearest", "border", align_corners)
        values = values.index_select(axis, nearest.movedim(axis, 0).flatten(1)[:, 0].long())
    return values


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

"""Linear interpolation one axis after another, for grids whose axes are parallel. It needs no coordinates by voxel."""

from collections.abc import Sequence

import torch

# In voxels. A matrix may have been rounded to single precision.
_ON_A_VOXEL = 1e-4


def interpolate_by_axis(values: torch.Tensor, positions: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the values (..., *spatial) at these positions along each spatial axis, with the edge repeated beyond.

    The result's axes lie in memory in the same order as those of ``values``.
    """
    order = sorted(range(values.dim()), key=lambda axis: -values.stride()[axis])
    by_axis = dict(enumerate(positions, start=values.dim() - len(positions)))
    values = values.permute(order)
    # The last axis is the slowest to gather along, so it is done before the others have grown.
    for place, axis in reversed(list(enumerate(order))):
        if axis in by_axis:
            values = _along(values, place, by_axis[axis].clamp(0, values.shape[place] - 1))
    return values.movedim(tuple(range(values.dim())), tuple(order))


def _along(values: torch.Tensor, axis: int, positions: torch.Tensor) -> torch.Tensor:
    nearest = positions.round().long()
    if (positions - nearest).abs().max() < _ON_A_VOXEL:
        is_unchanged = torch.equal(nearest, torch.arange(values.shape[axis]))
        return values if is_unchanged else values.index_select(axis, nearest)
    below, above = (values.index_select(axis, side.long()) for side in (positions.floor(), positions.ceil()))
    return below.lerp_(above, positions.frac().to(values.dtype).view(-1, *[1] * (values.dim() - 1 - axis)))

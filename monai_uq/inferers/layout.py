"""The memory layout in which a CPU is fastest on images: the channels of each voxel lie side by side."""

from functools import lru_cache

import torch

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last_format(values: torch.Tensor) -> torch.memory_format:
    """Return the layout that puts the channels of a batch of 2D or 3D images last, or else the plain one."""
    return _CHANNELS_LAST.get(values.dim(), torch.contiguous_format)


def channels_last(images: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return images (B, C, *spatial) with the channels last and no gaps. They are copied only if need be."""
    if images.stride() == _dense_strides(images.shape):
        return images.to(dtype or images.dtype)
    voxels = images.movedim(1, -1)
    if not voxels.is_contiguous():
        voxels = voxels.to(dtype or images.dtype, memory_format=torch.contiguous_format, copy=True)
    # The reshaping also restrides axes of length 1, from which torch would guess another layout.
    return voxels.to(dtype or images.dtype).view(-1).view(voxels.shape).movedim(-1, 1)


@lru_cache(maxsize=256)
def _dense_strides(shape: torch.Size) -> tuple[int, ...]:
    of_space = [shape[1] * shape[axis + 1 :].numel() for axis in range(2, len(shape))]
    return shape[1:].numel(), 1, *of_space


def rows_of(images: torch.Tensor) -> torch.Tensor:
    """Return channels-last images (B, C, *spatial) as a view (B, rows, W * C), where W is the last side.

    Torch's kernels run along the channels, of which a few do not fill the processor's vectors. A whole row does.
    """
    return images.movedim(1, -1).view(len(images), -1, images.shape[-1] * images.shape[1])

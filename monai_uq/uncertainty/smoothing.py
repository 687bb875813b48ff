"""An epistemic variance with less noise than equation 4 has from a few samples of dropout.

A variance from T samples has T - 1 degrees of freedom under any design. But most of what tells neighbouring voxels
apart is how near their probability lies to a half, which the total variance shows with little noise. What remains is
the variance of the logits, which changes slowly. So each voxel's estimate is mixed with its share of the epistemic
variance around it. Edges stay as sharp as the total's, and the sum over a region stays nearly the same.
"""

import torch

# The neighbourhood reaches so many voxels to each side.
_REACH = 2
# The neighbourhood counts as much as so many samples of the voxel itself, so many samples give equation 4 again.
_WORTH_IN_SAMPLES = 8
# Bounds the temporary copies of a large scan.
_VOXELS_AT_ONCE = 1 << 22


def smooth_epistemic(aleatoric: torch.Tensor, epistemic: torch.Tensor, num_samples: int) -> None:
    """Move variance between two maps (B, C, *spatial), in place. Their sum stays, and neither becomes negative.

    The sum over the classes is what is estimated, so that it is the same under every reduction.
    """
    if epistemic.dim() < 4:
        return
    weight = _WORTH_IN_SAMPLES / (_WORTH_IN_SAMPLES + num_samples - 1)
    step = max(_VOXELS_AT_ONCE // epistemic[:, :, 0].numel(), 2 * _REACH)
    changes = torch.empty_like(epistemic[:, :1])
    for start in range(0, epistemic.shape[2], step):
        margin = min(start, _REACH)
        around = slice(start - margin, start + step + _REACH)
        own = epistemic[:, :, around].sum(dim=1, keepdim=True)
        total = aleatoric[:, :, around].sum(dim=1, keepdim=True).add_(own)
        change = _share_of_neighbourhood(own, total).sub_(own).mul_(weight)
        changes[:, :, start : start + step] = change[:, :, margin : margin + step]
    for slabs in zip(*(map_.split(step, dim=2) for map_ in (aleatoric, epistemic, changes)), strict=True):
        _move(*slabs)


def _share_of_neighbourhood(epistemic: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    # The epistemic variance grows as the total's square if the logits vary little, and as the total if they vary much.
    expected = total * total.sqrt()
    share = expected / _sum_around(expected).clamp_(min=torch.finfo(total.dtype).tiny)
    return share.mul_(_sum_around(epistemic)).clamp_(max=total)


def _sum_around(values: torch.Tensor) -> torch.Tensor:
    for axis in range(2, values.dim()):
        sums, size = values.clone(), values.shape[axis]
        for shift in range(1, min(_REACH + 1, size)):
            sums.narrow(axis, shift, size - shift).add_(values.narrow(axis, 0, size - shift))
            sums.narrow(axis, 0, size - shift).add_(values.narrow(axis, shift, size - shift))
        values = sums
    return values


def _move(aleatoric: torch.Tensor, epistemic: torch.Tensor, change: torch.Tensor) -> None:
    """Add ``change`` (B, 1, *spatial) to the summed epistemic variance. Each class gives the same share of its own."""
    for source, target, amount in ((aleatoric, epistemic, change), (epistemic, aleatoric, -change)):
        available = source.sum(dim=1, keepdim=True).clamp_(min=torch.finfo(source.dtype).tiny)
        moved = source * amount.clamp(min=0).div_(available).clamp_(max=1)
        source.sub_(moved)
        target.add_(moved)

"""Intensity normalisation that no inverse can apply to a prediction."""

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from monai.utils import convert_to_tensor

from monai_uq.upstream.untyped import Item, NewItem


class StandardizeIntensity(Transform):
    """Scale each channel to zero mean and unit variance.

    It takes (C, *spatial) in any units.

    Unlike ``NormalizeIntensity`` in MONAI 1.6.2 it is not invertible, so ``Invertd`` leaves maps alone.

    Args:
        nonzero: take the statistics from non-zero voxels, and leave the others at 0, for skull-stripped scans.
        clip_percent: percentage of voxels clipped at each end first, so that outliers do not set the scale.
    """

    def __init__(self, nonzero: bool = False, clip_percent: float = 0.1) -> None:
        self.nonzero = nonzero
        self.clip_percent = clip_percent

    def __call__(self, image: torch.Tensor) -> MetaTensor:
        output = convert_to_tensor(image, dtype=torch.float32, track_meta=True).clone()
        for channel in output.as_subclass(torch.Tensor):
            used = torch.ones_like(channel, dtype=torch.bool)
            if self.nonzero:
                # Resampling leaves rounding errors of about 1e-16 in the background beside the tissue.
                used = channel.abs() > 1e-11 * channel.abs().max()
                channel *= used
            values = channel[used].double()
            if len(values):
                values = values.clamp(*np.percentile(values.cpu(), [self.clip_percent, 100 - self.clip_percent]))
                channel[used] = ((values - values.mean()) / (values.std(correction=0).item() or 1)).float()
        return output


class StandardizeIntensityd(MapTransform):
    """Dictionary form of :class:`StandardizeIntensity`."""

    def __init__(
        self, keys: KeysCollection, nonzero: bool = False, clip_percent: float = 0.1, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.standardize = StandardizeIntensity(nonzero, clip_percent)

    def __call__(self, data: Item) -> NewItem:
        return {**data, **{key: self.standardize(data[key]) for key in self.key_iterator(data)}}

"""A user's pipeline whose right answer is known: its network marks what is brighter than a half."""

import numpy as np
import torch
from monai import transforms as mt
from monai.data import DataLoader, Dataset, decollate_batch

import monai_uq

AFFINE = np.array([[-0.8, 0, 0, 10], [0, 0.8, 0, -20], [0, 0, 2.5, 5], [0, 0, 0, 1]])


class Threshold(torch.nn.Module):
    def __init__(self, noise=0.05):
        super().__init__()
        self.dropout, self.noise = torch.nn.Dropout(0.2), noise

    def forward(self, image):
        logit = 20 * (image[:, :1] - 0.5) + self.noise * (self.dropout(torch.ones_like(image[:, :1])) - 1)
        return torch.cat([torch.zeros_like(logit), logit], dim=1)


def block(shape=(32, 32, 20)):
    """480 bright voxels, which are 0.768 ml under ``AFFINE``."""
    volume = np.full(shape, 0.1, np.float32)
    volume[(slice(6, 14), slice(17, 27), slice(5, 11))[: len(shape)]] = 1
    return volume


def loading(keys="image", **options):
    return mt.LoadImaged(keys, ensure_channel_first=True, **options)


def predicted(path, preprocessing, network=None, item=None, **options):
    """The decollated item, with its "pred"."""
    (batch,) = DataLoader(Dataset([{"image": str(path), **(item or {})}], preprocessing))
    batch["pred"] = monai_uq.MCDropoutInferer(4, seed=0, **options)(batch["image"], network or Threshold())
    return decollate_batch(batch)[0]


def drop_in(path, output_dir, steps=(), postprocess=None, network=None, sampling=None, **options):
    """The case's row, after its maps, table and page are written. ``postprocess`` is given the preprocessing."""
    preprocessing = mt.Compose([loading(), *steps])
    postprocessing = postprocess and mt.Compose(postprocess(preprocessing))
    save = monai_uq.SaveUncertaintyd(preprocessing, output_dir, postprocessing, **options)
    row = save(predicted(path, preprocessing, network, **sampling or {}))["row"]
    save.write_report()
    return row

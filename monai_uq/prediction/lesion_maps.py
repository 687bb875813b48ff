"""The map that numbers a case's pieces, and its label without some of them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.base.regions import Mask, Region, joined
from monai_uq.prediction.maps import tagged
from monai_uq.prediction.options import Options
from monai_uq.prediction.prediction import Prediction

LESION_MAPS = ("lesions", "kept")


def lesion_maps_for(options: Options) -> list[str]:
    """Return the names of those maps that the options ask for."""
    return ["lesions"] * options.lesions + ["kept"] * (options.max_false_share is not None)


def numbered_pieces(pieces: Sequence[Region], prediction: Prediction) -> MetaTensor:
    """Return each piece's number in its voxels, (C, *spatial) on the grid of the maps.

    There is one channel, unless pieces of different structures overlap. Each then goes to the first with room for it.
    """
    seg = prediction.map("seg")
    assert seg is not None
    total, dtype = math.prod(seg.shape[1:]), np.uint8 if len(pieces) < 256 else np.int32
    layers = [np.zeros(total, dtype=dtype)]
    for piece in pieces:
        assert piece.place
        layer = next((layer for layer in layers if not layer[piece.voxels].any()), None)
        if layer is None:
            layers.append(layer := np.zeros(total, dtype=dtype))
        layer[piece.voxels] = piece.place.number
    return tagged(torch.from_numpy(np.stack(layers)).view(-1, *seg.shape[1:]), seg, "label")


def label_without(dropped: Sequence[Region], prediction: Prediction) -> MetaTensor:
    """Return the map "seg" without these pieces.

    Where a dropped piece lies within another structure of the same channel, its voxels go to that structure.
    """
    masks = []
    for structure in prediction.regions:
        removed = joined(piece.voxels for piece in dropped if piece.value == structure.value)
        voxels = np.setdiff1d(structure.voxels, removed, assume_unique=True)
        masks.append(Mask.of_voxels(structure.value, voxels, prediction.shape))
    return prediction.as_label(masks)

"""Bringing maps back to the input's grid."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from monai.config import KeysCollection
from monai.transforms import MapTransform
from monai.utils import ensure_tuple_rep

from monai_uq.prediction.input_maps import move_maps
from monai_uq.prediction.maps import MapKind
from monai_uq.prediction.sampled import SAMPLED_KEY
from monai_uq.prediction.way_back import WayBack
from monai_uq.upstream.untyped import Item, NewItem


class InvertGeometryd(MapTransform):
    """Undo the preprocessing's crops, pads, flips and resampling on maps and labels.

    Use it in place of ``Invertd``, which in MONAI 1.6.2 also undoes ``NormalizeIntensityd`` and so rescales
    any map. Labels are resampled by nearest neighbour and the rest linearly, whatever the forward mode, so
    values stay in range. The aleatoric and epistemic maps still add up to the total of the resampled probability.
    Space that was cropped away becomes certain background. A step that cannot be undone is refused by name.

    Args:
        keys: the maps, each (K, *spatial) on the grid of the preprocessed image.
        transform: the very object that preprocessed the image.
        orig_key: key of the preprocessed image.
        kinds: for each key "softmax" or "sigmoid" (probabilities), "variance" (entropies too) or "label".
            Maps from ``UnpackUncertaintyd`` and ``LabelFromProbabilityd`` know their own.
    """

    def __init__(
        self,
        keys: KeysCollection,
        transform: Callable,
        orig_key: Hashable = "image",
        kinds: MapKind | Sequence[MapKind | None] | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.transform = transform
        self.orig_key = orig_key
        self.kinds = ensure_tuple_rep(kinds, len(self.keys))

    def __call__(self, data: Item) -> NewItem:
        way_back = WayBack(self.transform, data, self.orig_key)
        output = move_maps(data, dict(self.key_iterator(data, self.kinds)), way_back)
        if SAMPLED_KEY in data:
            output[SAMPLED_KEY] = replace(data[SAMPLED_KEY], way_back=way_back)
        return output

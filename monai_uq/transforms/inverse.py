"""Bringing maps back to the input's grid."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import ensure_tuple_rep, look_up_option

from monai_uq.base.errors import InputError
from monai_uq.inferers.windows import plain
from monai_uq.prediction.maps import INVERTED_KEY, KIND_KEY, REDUCTION_KEY, SOURCE_KEY, VALUES_KEY, MapKind, tagged
from monai_uq.prediction.resampled_parts import moved_total_variance, split_total, total_entropy
from monai_uq.prediction.sampled import SAMPLED_KEY
from monai_uq.prediction.way_back import WayBack
from monai_uq.uncertainty.moments import total_variance

# The endings of the keys of a total's aleatoric and epistemic part, and of the total where it has a map.
_VARIANCES = ("aleatoric", "epistemic")
_ENTROPIES = ("expected_entropy", "mutual_information", "predictive_entropy")


class InvertGeometryd(MapTransform):
    """Undo the crops, pads, flips and resampling of the preprocessing, for probabilities, variances and labels.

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

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return self.along(WayBack(self.transform, data, self.orig_key), data)

    def along(self, way_back: WayBack, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        output, kinds = dict(data), {}
        for key, kind in self.key_iterator(data, self.kinds):
            map_ = torch.as_tensor(data[key])
            if (kind := kind or _meta(map_).get(KIND_KEY)) is None:
                raise InputError(f"Say what {key!r} holds with kinds, one of {get_args(MapKind)}.")
            if map_.shape[1:] != way_back.image.shape[1:] or _meta(map_).get(INVERTED_KEY):
                raise InputError(
                    f"{key!r} has shape {tuple(map_.shape)}, but must be channel-first on the grid of "
                    f"{self.orig_key!r}, {tuple(way_back.image.shape[1:])}. Has it been inverted already?"
                )
            kinds[key] = look_up_option(kind, get_args(MapKind))
            output[key] = way_back.move(map_, kinds[key])
            output[key].meta |= {name: _meta(map_)[name] for name in (REDUCTION_KEY, VALUES_KEY) if name in _meta(map_)}
            output[key].meta[SOURCE_KEY] = _meta(map_).get(SOURCE_KEY, "")
        moved = [key for key, kind in kinds.items() if kind == "variance"]
        for endings in (_VARIANCES, _ENTROPIES):
            prefixes = {str(key).removesuffix(end) for key in moved for end in endings if str(key).endswith(end)}
            for prefix in prefixes:
                _restore_sum(output, prefix, endings, way_back)
        if SAMPLED_KEY in data:
            output[SAMPLED_KEY] = replace(data[SAMPLED_KEY], way_back=way_back)
        return output


def _restore_sum(item: dict[Hashable, Any], prefix: str, endings: Sequence[str], way_back: WayBack) -> None:
    """Make the inverted ones among the parts of one total add up to it. They need the probability beside them."""
    keys = [prefix + ending for ending in endings]
    probabilities: Any = next((item[key] for key in (f"{prefix}prob", f"{prefix}mean") if key in item), None)
    activation = _meta(probabilities).get(KIND_KEY)
    if activation not in ("softmax", "sigmoid") or keys[1] not in item:
        return
    epistemic = _on_input_grid(item[keys[1]], "variance", way_back)
    reduction = _meta(item[keys[1]]).get(REDUCTION_KEY, "summary" if len(epistemic) == 1 else "diagonal")
    if endings == _ENTROPIES:
        total = total_entropy(_on_input_grid(probabilities, activation, way_back), activation)
    elif _meta(probabilities).get(INVERTED_KEY):
        total = total_variance(plain(probabilities)[None], activation, reduction)[0]
    else:
        total = moved_total_variance(probabilities, activation, reduction, way_back)
    for key, values in zip(keys, (*split_total(total, epistemic), total), strict=False):
        if _meta(item.get(key)).get(INVERTED_KEY):
            item[key] = tagged(values, item[key], "variance")


def _on_input_grid(map_: torch.Tensor, kind: MapKind, way_back: WayBack) -> MetaTensor:
    return map_ if isinstance(map_, MetaTensor) and map_.meta.get(INVERTED_KEY) else way_back.move(map_, kind)


def _meta(map_: Any) -> Mapping[str, Any]:
    return getattr(map_, "meta", {})

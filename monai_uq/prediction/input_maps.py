"""Putting maps back on the input's grid, so that the decompositions stay true there.

An interpolated probability is less certain than its neighbours, so its total variance exceeds their interpolated
one. As between windows, the total follows from the mean, and the aleatoric part is what the epistemic part leaves.
"""

import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import get_args

import torch
from monai.data import MetaTensor
from monai.utils import look_up_option

from monai_uq.base.errors import InputError
from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import KIND_KEY, SOURCE_KEY
from monai_uq.prediction.maps import (
    CPU,
    INVERTED_KEY,
    REDUCTION_KEY,
    VALUES_KEY,
    MapKind,
    is_out_of_memory,
    on_device,
    tagged,
)
from monai_uq.prediction.sampled import ONE_SAMPLE
from monai_uq.prediction.way_back import WayBack
from monai_uq.uncertainty.activation import Activation
from monai_uq.uncertainty.moments import entropy, total_variance
from monai_uq.uncertainty.result import Reduction
from monai_uq.upstream.untyped import Item, NewItem

logger = logging.getLogger(__name__)

# The endings of the keys of a total's aleatoric and epistemic part, and of the total where it has a map.
_VARIANCES = ("aleatoric", "epistemic")
_ENTROPIES = ("expected_entropy", "mutual_information", "predictive_entropy")
# The probabilities of a hundred classes would not fit in memory on the input's grid.
_CLASSES_AT_ONCE = 8


def move_maps(
    maps: Item, kinds: Mapping[Hashable, MapKind | None], way_back: WayBack, device: torch.device = CPU
) -> NewItem:
    """Return ``maps`` with those that ``kinds`` lists on the input's grid, each on the device that it was on.

    Args:
        kinds: what each map to be moved holds. A kind of None is read from the map.
        device: does the work, unless a map lies on a CUDA device. The CPU takes over if its memory runs out.
    """
    given = {key: torch.as_tensor(map_) for key, map_ in maps.items() if key in kinds or KIND_KEY in _meta(map_)}

    def move_on(worker: torch.device) -> dict[Hashable, object]:
        lent = {key: on_device(map_, worker) for key, map_ in given.items()}
        changed = {key: map_ for key, map_ in _move_maps(lent, kinds, way_back).items() if map_ is not lent[key]}
        return {**maps, **{key: on_device(map_, given[key].device) for key, map_ in changed.items()}}

    try:
        return move_on(next((map_.device for map_ in given.values() if map_.is_cuda), device))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        logger.warning("The GPU's memory ran out, so the maps are put back on the CPU.")
    return move_on(CPU)


def _move_maps(
    maps: Mapping[Hashable, torch.Tensor], kinds: Mapping[Hashable, MapKind | None], way_back: WayBack
) -> dict[Hashable, torch.Tensor]:
    output, variances = dict(maps), []
    for key, stated_kind in kinds.items():
        map_ = maps[key]
        kind = stated_kind or _meta(map_).get(KIND_KEY)
        if kind is None:
            raise InputError(f"Say what {key!r} holds with kinds, one of {get_args(MapKind)}.")
        if map_.shape[1:] != way_back.image.shape[1:] or _meta(map_).get(INVERTED_KEY):
            raise InputError(
                f"{key!r} has shape {tuple(map_.shape)}, but must be channel-first on the grid of "
                f"{way_back.key!r}, {tuple(way_back.image.shape[1:])}. Has it been inverted already?"
            )
        output[key] = moved = way_back.move(map_, look_up_option(kind, get_args(MapKind)))
        moved.meta |= {name: _meta(map_)[name] for name in (REDUCTION_KEY, VALUES_KEY) if name in _meta(map_)}
        moved.meta[SOURCE_KEY] = _meta(map_).get(SOURCE_KEY, "")
        if kind == "variance":
            variances.append(str(key))
    for endings in (_VARIANCES, _ENTROPIES):
        for prefix in {key.removesuffix(ending) for key in variances for ending in endings if key.endswith(ending)}:
            _restore_sum(output, prefix, endings, way_back)
    return output


def _restore_sum(maps: dict[Hashable, torch.Tensor], prefix: str, endings: Sequence[str], way_back: WayBack) -> None:
    """Make the inverted ones among the parts of one total add up to it. They need the probability beside them."""
    keys = [prefix + ending for ending in endings]
    probabilities = next((maps[key] for key in (f"{prefix}prob", f"{prefix}mean") if key in maps), None)
    activation = _meta(probabilities).get(KIND_KEY, "")
    # One sample has no epistemic part. Any other map without its partner cannot be mended.
    is_one_sample = _meta(probabilities).get(SOURCE_KEY) == ONE_SAMPLE
    if probabilities is None or activation not in get_args(Activation) or not (keys[1] in maps or is_one_sample):
        return
    part = maps[keys[0] if is_one_sample else keys[1]]
    reduction = _meta(part).get(REDUCTION_KEY, "summary" if len(part) == 1 else "diagonal")
    if endings == _ENTROPIES:
        total = entropy(without_metadata(_on_input_grid(probabilities, activation, way_back))[None], activation)[0]
    elif _meta(probabilities).get(INVERTED_KEY):
        total = total_variance(without_metadata(probabilities)[None], activation, reduction)[0]
    else:
        total = _moved_total_variance(probabilities, activation, reduction, way_back)
    epistemic = torch.zeros(()) if is_one_sample else without_metadata(_on_input_grid(part, "variance", way_back))
    epistemic = torch.minimum(epistemic, total)
    for key, values in zip(keys, (total - epistemic, epistemic, total), strict=False):
        if _meta(maps.get(key)).get(INVERTED_KEY):
            maps[key] = tagged(values, maps[key], "variance")


def _moved_total_variance(
    probabilities: torch.Tensor, activation: Activation, reduction: Reduction, way_back: WayBack
) -> torch.Tensor:
    """Return the total variance on the input's grid, of probabilities (K, *spatial) on the network's."""
    if reduction == "diagonal" or len(probabilities) <= _CLASSES_AT_ONCE:
        moved = without_metadata(way_back.move(probabilities, activation))
        return total_variance(moved[None], activation, reduction)[0]
    total = foreground = torch.zeros(())
    for part in without_metadata(probabilities)[int(activation == "softmax") :].split(_CLASSES_AT_ONCE):
        moved = without_metadata(way_back.move(part, "sigmoid"))
        total = total + (moved * (1 - moved)).sum(dim=0, keepdim=True)
        foreground = foreground + moved.sum(dim=0, keepdim=True)
    return total + foreground.clamp(max=1) * (1 - foreground).clamp(min=0) if activation == "softmax" else total


def _on_input_grid(map_: torch.Tensor, kind: MapKind, way_back: WayBack) -> MetaTensor:
    return map_ if isinstance(map_, MetaTensor) and map_.meta.get(INVERTED_KEY) else way_back.move(map_, kind)


def _meta(map_: object) -> Item:
    return getattr(map_, "meta", {})

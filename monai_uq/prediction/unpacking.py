"""From an inferer's output for one case to its maps, and on to its prediction."""

import json
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.base.settings import CalibrationKey
from monai_uq.inferers.carrier import CARRIED_KEY
from monai_uq.io.images import source_of
from monai_uq.io.input_grid import affine_of, loaded_affine
from monai_uq.io.runs import SOURCE_KEY
from monai_uq.prediction.final_label import FinalLabel
from monai_uq.prediction.loaded_grid import GRID_KEYS
from monai_uq.prediction.maps import REDUCTION_KEY, MapKind, kind_of_map, tagged
from monai_uq.prediction.own_postprocessing import OwnPostprocessing
from monai_uq.prediction.sampled import ONE_SAMPLE, SampledMaps
from monai_uq.prediction.way_back import HistoryError, WayBack, WayBackByAffine
from monai_uq.uncertainty.activation import looks_like_probabilities
from monai_uq.uncertainty.result import Reduction, UncertaintyResult, reduce_variance
from monai_uq.upstream.untyped import Item


def unpack(output: MetaTensor, reduction: Reduction, key: Hashable = "pred") -> tuple[MetaTensor, SampledMaps]:
    """Return an inferer's decollated ``output`` without the maps that it carries, and those maps."""
    if CARRIED_KEY not in getattr(output, "meta", {}):
        raise InputError(
            f"{key!r} carries no uncertainty maps. Predict with an inferer of monai_uq, and place "
            "UnpackUncertaintyd first in the postprocessing: Invertd discards the maps."
        )
    if output.is_batch:
        raise InputError(f"{key!r} is a whole batch. Split it with monai.data.decollate_batch first.")
    output = MetaTensor(output.as_tensor()).copy_meta_from(output)
    fields = dict(output.meta.pop(CARRIED_KEY))
    sampling = json.loads(fields.pop("sampling"))
    # Indexing an image that was batched by hand leaves its metadata whole.
    result = UncertaintyResult(**fields).apply(lambda map_: map_[0] if map_.dim() > output.dim() else map_)
    if result.reduction not in ("diagonal", reduction):
        raise InputError(
            f"The inferer kept only the {result.reduction!r} of the variances. Give both the same reduction."
        )
    return output, sampled_maps(result, output, reduction, sampling)


def sampled_maps(
    result: UncertaintyResult, like: MetaTensor, reduction: Reduction, sampling: CalibrationKey
) -> SampledMaps:
    """Return the maps of one case's ``result``, without a batch axis, on the grid of ``like``."""
    variance_kind: MapKind = "logit_variance" if result.variance_of == "logit" else "variance"
    tensors, maps = result.tensors(), {}
    votes = tensors.pop("votes")
    if result.source == ONE_SAMPLE:
        del tensors["epistemic"]
    for name, map_ in tensors.items():
        if name in ("aleatoric", "epistemic") and result.reduction == "diagonal":
            map_ = reduce_variance(map_, result.activation, reduction)
        tagged_map = tagged(map_, like, result.activation if name == "mean" else kind_of_map(name, variance_kind))
        tagged_map.meta |= {SOURCE_KEY: result.source, REDUCTION_KEY: reduction}
        maps["prob" if name == "mean" else name] = tagged_map
    return SampledMaps(maps, votes, sampling)


def follow_pipeline(
    item: Item,
    way_back: WayBack,
    postprocessing: OwnPostprocessing,
    reduction: Reduction,
) -> tuple[SampledMaps, FinalLabel | None, object]:
    """Return the maps of a decollated item's "pred", any label that the postprocessing makes, and its output."""
    if isinstance(item["pred"], MetaTensor):
        item["pred"].meta |= {name: way_back.image.meta[name] for name in GRID_KEYS if name in way_back.image.meta}
    logits, sampled = unpack(item["pred"], reduction)
    sampled = replace(sampled, way_back=way_back)
    is_softmax = sampled.activation == "softmax"
    # A threshold is right for a network that gives a softmax's probabilities.
    if is_softmax and postprocessing.judges_channels_apart and not looks_like_probabilities(logits[None], "softmax"):
        raise _needs_sigmoid(way_back.image)
    output, values = postprocessing({**item, "pred": logits})
    label = None if values is None else FinalLabel(values, sampled, postprocessing.inverts)
    if is_softmax and label and _lacks_a_background(label):
        raise _needs_sigmoid(way_back.image)
    return sampled, label, output


def _lacks_a_background(label: FinalLabel) -> bool:
    """Return whether the label has a mask for each class, yet leaves most voxels in none, as no softmax does.

    That shows a sigmoid which is hidden in the user's own code. Space that was cropped away does not count.
    """
    if len(label.values) != label.sampled.num_classes:
        return False
    is_marked = label.values.any(axis=0)
    return bool((label.network_voxels(np.flatnonzero(~is_marked)) >= 0).sum() > is_marked.sum())


def _needs_sigmoid(image: MetaTensor) -> InputError:
    return InputError(
        f"{source_of(image)}: the samples went through a softmax, but the postprocessing takes each channel by "
        'itself, with a sigmoid or a threshold, so the maps would be wrong. Give the inferer activation="sigmoid".'
    )


def find_way_back(item: Item, preprocessing: Callable | None, postprocessing: OwnPostprocessing) -> WayBack:
    """Return the way back of a preprocessed item. One that has none is refused, with the step named."""
    key = postprocessing.image_key
    try:
        way_back = WayBack(preprocessing, item, key)
        way_back.require_complete()
    except HistoryError:
        # Only a pipeline that places its own labels by the affine vouches for that affine.
        if not postprocessing.places_by_affine or np.allclose(affine_of(item[key]), loaded_affine(item[key])):
            raise
        return WayBackByAffine(None, item, key)
    return way_back

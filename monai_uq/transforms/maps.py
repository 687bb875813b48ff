"""From an inferer's prediction to maps under their own keys, and from probabilities to labels."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, get_args

from monai.data import MetaTensor
from monai.transforms import Transform
from monai.utils import look_up_option

from monai_uq.base.errors import InputError
from monai_uq.inferers.carrier import RESULT_KEY
from monai_uq.prediction.maps import REDUCTION_KEY, SOURCE_KEY, MapKind, label_of, tagged
from monai_uq.prediction.sampled import SAMPLED_KEY, SampledMaps
from monai_uq.uncertainty.result import Reduction, reduce_variance


class UnpackUncertaintyd(Transform):
    """Add the maps that a decollated prediction carries, as "prob", "aleatoric" and "epistemic".

    Its other maps, such as "disagreement", come under their own names, and "sampled" keeps them all on the network's
    grid, for :class:`MeasureCased`. Place it first in the postprocessing.

    Args:
        key: key of the inferer's output, which is otherwise left as it is.
        reduction: form of the variances. "summary" is (1, *spatial): the foreground's for two classes, else the
            trace. "trace" is always the sum over classes, and "diagonal" is (K, *spatial).
    """

    def __init__(self, key: Hashable = "pred", reduction: Reduction = "summary") -> None:
        self.key = key
        self.reduction = look_up_option(reduction, get_args(Reduction))

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        prediction = data[self.key]
        if RESULT_KEY not in getattr(prediction, "meta", {}):
            raise InputError(
                f"{self.key!r} carries no uncertainty maps. Predict with an inferer of monai_uq, and place "
                "UnpackUncertaintyd first in the postprocessing: Invertd discards the maps."
            )
        if prediction.is_batch:
            raise InputError(f"{self.key!r} is a whole batch. Split it with monai.data.decollate_batch first.")
        prediction = MetaTensor(prediction.as_tensor()).copy_meta_from(prediction)
        maps = dict(prediction.meta.pop(RESULT_KEY))
        activation, prediction.meta[SOURCE_KEY] = maps.pop("activation"), maps.pop("source")
        variance_kind: MapKind = "logit_variance" if maps.pop("variance_of") == "logit" else "variance"
        if (reduced := maps.pop("reduction")) not in ("diagonal", self.reduction):
            raise InputError(f"The inferer kept only the {reduced!r} of the variances. Give both the same reduction.")
        prediction.meta[REDUCTION_KEY] = self.reduction
        output = {**data, self.key: prediction}
        for name, map_ in maps.items():
            # Indexing an image that was batched by hand leaves its metadata whole.
            map_ = map_[0] if map_.dim() > prediction.dim() else map_
            if name in ("aleatoric", "epistemic") and reduced == "diagonal":
                map_ = reduce_variance(map_, activation, self.reduction)
            if name == "mean":
                output["prob"] = tagged(map_, prediction, activation)
            elif name == "votes":
                votes = map_
            else:
                output[name] = tagged(map_, prediction, name if name in get_args(MapKind) else variance_kind)
        sampled = SampledMaps(output["prob"], output["aleatoric"], output["epistemic"], output["disagreement"], votes)
        return output | {SAMPLED_KEY: sampled}


class LabelFromProbabilityd(Transform):
    """Add the label map of a probability map: the likeliest class for softmax, a threshold for sigmoid.

    Args:
        key: key of the probabilities (K, *spatial), from :class:`UnpackUncertaintyd`.
        new_key: key of the labels: (1, *spatial), or one 0/1 mask a channel for several sigmoid channels.
        label_values: the data set's label values, background included. By default the class indices.
        threshold: probability above which a sigmoid channel is foreground.
    """

    def __init__(
        self,
        key: Hashable = "prob",
        new_key: Hashable = "seg",
        label_values: Iterable[int] | None = None,
        threshold: float = 0.5,
    ) -> None:
        self.key = key
        self.new_key = new_key
        self.label_values = None if label_values is None else sorted(label_values)
        self.threshold = threshold

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, self.new_key: label_of(data[self.key], self.label_values, self.threshold)}

"""From an inferer's prediction to maps under their own keys, and from probabilities to labels."""

from collections.abc import Hashable, Iterable
from typing import get_args

from monai.transforms import Transform
from monai.utils import look_up_option

from monai_uq.prediction.maps import label_of, on_device
from monai_uq.prediction.sampled import SAMPLED_KEY
from monai_uq.prediction.unpacking import unpack
from monai_uq.uncertainty.result import Reduction
from monai_uq.upstream.untyped import Item, NewItem


class UnpackUncertaintyd(Transform):
    """Add the maps of a decollated prediction as "prob", "aleatoric" and "epistemic".

    Its other maps, such as "disagreement", come under their own names, and "sampled" keeps them all on the network's
    grid, for :class:`UncertaintyMetric`. Place it first in the postprocessing.

    Args:
        key: key of the inferer's output, which is otherwise left as it is.
        reduction: form of the variances. "summary" is (1, *spatial): the foreground's for two classes, else the
            trace. "trace" is always the sum over classes, and "diagonal" is (K, *spatial).
    """

    def __init__(self, key: Hashable = "pred", reduction: Reduction = "summary") -> None:
        self.key = key
        self.reduction = look_up_option(reduction, get_args(Reduction))

    def __call__(self, data: Item) -> NewItem:
        prediction, sampled = unpack(data[self.key], self.reduction, self.key)
        output = dict(data)
        output.update((name, on_device(map_, prediction.device)) for name, map_ in sampled.maps.items())
        return output | {self.key: prediction, SAMPLED_KEY: sampled}


class LabelFromProbabilityd(Transform):
    """Make a label map from probabilities.

    It takes the likeliest class for a softmax, and a threshold for a sigmoid.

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

    def __call__(self, data: Item) -> NewItem:
        return {**data, self.new_key: label_of(data[self.key], self.label_values, self.threshold)}

"""Equation 4 of Kwon et al. (2018) for samples from any source."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, get_args

import torch
from monai.config import KeysCollection, NdarrayOrTensor
from monai.data import MetaTensor
from monai.transforms import MapTransform, Transform
from monai.utils import look_up_option

from monai_uq.base.errors import InputError
from monai_uq.inferers.windows import without_metadata
from monai_uq.prediction.maps import REDUCTION_KEY, tagged
from monai_uq.uncertainty.activation import Activation, check_output, to_probabilities
from monai_uq.uncertainty.moments import ProbabilityMoments, decompose
from monai_uq.uncertainty.result import Reduction, UncertaintyResult, reduce_variance
from monai_uq.upstream.untyped import Item, NewItem


class SoftmaxVarianceDecomposition(Transform):
    """Transform that splits the predictive variance of your own samples into its aleatoric and epistemic parts.

    This is equation 4 of Kwon et al. (2018). It takes the logits of T samples, (T, K, *spatial) or a generator of
    (K, *spatial), and returns an :class:`UncertaintyResult`.

    Args:
        activation: "softmax" for classes that exclude each other, "sigmoid" for independent channels.
        reduction: "diagonal" gives each class's variance, "full" the covariances (K, K, *spatial), and
            "trace" the summed variance. "summary" is the foreground's for two classes, and else the trace.
        entropy: also give predictive entropy, expected entropy and mutual information.
        from_logits: False takes probabilities. None refuses logits that look like probabilities, and True does not.

    Example:
        >>> parts = SoftmaxVarianceDecomposition(reduction="full")(torch.randn(10, 3, 8, 8))
        >>> assert parts.aleatoric.shape == parts.epistemic.shape == (3, 3, 8, 8)
    """

    def __init__(
        self,
        activation: Activation = "softmax",
        reduction: Reduction | Literal["full"] = "diagonal",
        *,
        entropy: bool = False,
        from_logits: bool | None = None,
    ) -> None:
        self.activation: Activation = look_up_option(activation, get_args(Activation))
        self.reduction = look_up_option(reduction, (*get_args(Reduction), "full"))
        self.entropy = entropy
        self.from_logits = from_logits

    def __call__(self, samples: NdarrayOrTensor | Iterable[NdarrayOrTensor]) -> UncertaintyResult:
        """Decompose (T, K, *spatial), or any iterable of (K, *spatial): a generator is never held in memory."""
        moments = ProbabilityMoments(self.activation, self.entropy, covariance=self.reduction == "full")
        first: NdarrayOrTensor | None = None
        for sample in samples:
            output = torch.as_tensor(sample).detach().as_subclass(torch.Tensor)[None]
            if first is None or self.from_logits is False:
                check_output(output, self.activation, self.from_logits)
            first = sample if first is None else first
            if sample.shape != first.shape:
                raise InputError(f"The samples differ in shape: {tuple(first.shape)} and {tuple(sample.shape)}.")
            moments.update(to_probabilities(output, self.activation, self.from_logits is not False))
        count = moments.probabilities.count
        if count < 2:
            raise InputError(f"A variance needs at least 2 samples along the first axis, but there are {count}.")
        result = decompose(self.activation, **moments.statistics(), reduction="diagonal").apply(lambda map_: map_[0])
        if self.reduction != "full":
            result = replace(
                result,
                aleatoric=reduce_variance(result.aleatoric, self.activation, self.reduction),
                epistemic=reduce_variance(result.epistemic, self.activation, self.reduction),
            )
        if isinstance(first, MetaTensor):
            # Marked, so that InvertGeometryd keeps their sums.
            like = tagged(first.as_tensor(), first, "variance")
            like.meta[REDUCTION_KEY] = self.reduction
            result = result.apply(lambda map_: tagged(map_, like, "variance"))
            return replace(result, mean=tagged(without_metadata(result.mean), like, self.activation))
        return result


class SoftmaxVarianceDecompositiond(MapTransform):
    """Dictionary form of :class:`SoftmaxVarianceDecomposition`.

    For each key it adds ``KEY_mean``, ``KEY_aleatoric``, ``KEY_epistemic`` and, with ``entropy``,
    ``KEY_predictive_entropy``, ``KEY_expected_entropy`` and ``KEY_mutual_information``.
    """

    def __init__(
        self,
        keys: KeysCollection,
        activation: Activation = "softmax",
        reduction: Reduction | Literal["full"] = "diagonal",
        *,
        entropy: bool = False,
        from_logits: bool | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.decompose = SoftmaxVarianceDecomposition(activation, reduction, entropy=entropy, from_logits=from_logits)

    def __call__(self, data: Item) -> NewItem:
        output = dict(data)
        for key in self.key_iterator(data):
            output.update({f"{key}_{name}": map_ for name, map_ in self.decompose(data[key]).maps().items()})
        return output

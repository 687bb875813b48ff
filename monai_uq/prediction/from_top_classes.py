"""The prediction of a large scan with many classes. Its probabilities are never held for every class at once."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import SOURCE_KEY
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.maps import REDUCTION_KEY, VALUES_KEY, tagged
from monai_uq.prediction.prediction import VARIANCES
from monai_uq.prediction.probabilities import Probabilities, TopProbabilities
from monai_uq.prediction.top_class_maps import TopClassMaps


class TopClassPrediction(SampledPrediction):
    """A sampled prediction whose probabilities are those of the likeliest classes. It has no "prob" map."""

    sampled: TopClassMaps

    def _network_probabilities(self) -> Probabilities:
        return TopProbabilities(self.sampled.on_input_grid, self.shape)

    def _own_map(self, name: str) -> MetaTensor | None:
        if name in VARIANCES and name in self.sampled.maps and name not in self._maps:
            self._maps |= self._variances_on_input_grid()
        return super()._own_map(name)

    def _variances_on_input_grid(self) -> dict[str, MetaTensor]:
        way_back = self.sampled.way_back
        assert way_back

        def on_input_grid(values: torch.Tensor) -> MetaTensor:
            map_ = tagged(without_metadata(values), way_back.coverage, "variance")
            map_.meta |= {SOURCE_KEY: self.sampled.source, REDUCTION_KEY: "summary"}
            return map_

        def moved(name: str) -> MetaTensor:
            values = without_metadata(self.sampled.maps[name])
            return on_input_grid(values if way_back.changes_nothing else way_back.resample(values))

        if not way_back.interpolates:
            # This spares a second copy of the classes, which for a whole-body CT takes a gigabyte.
            return {name: moved(name) for name in VARIANCES if name in self.sampled.maps}
        total = self.sampled.on_input_grid.total_variance().view(way_back.coverage.shape)
        if not self.has_samples:
            return {"aleatoric": on_input_grid(total)}
        epistemic = without_metadata(moved("epistemic")).clamp_(min=0).clamp_(max=total)
        return {"epistemic": on_input_grid(epistemic), "aleatoric": on_input_grid(total.sub_(epistemic))}

    def _default_label(self, values: Sequence[int] | None) -> MetaTensor:
        values = values or range(self.sampled.num_classes)
        classes = self.sampled.on_input_grid.classes[:, 0].numpy().reshape(self.frame.shape)
        label = tagged(torch.from_numpy(np.array(values, dtype=np.int32)[classes]), self.frame, "label")
        label.meta[VALUES_KEY] = tuple(values)
        return label

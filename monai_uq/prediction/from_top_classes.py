"""The prediction of a large scan with many classes. Its probabilities are never held for every class at once."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.inferers.windows import without_metadata
from monai_uq.io.runs import SOURCE_KEY
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.input_maps import move_maps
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

        def moved(name: str) -> MetaTensor:
            return move_maps({name: self.sampled.maps[name]}, {name: None}, way_back)[name]

        if not way_back.interpolates:
            # This spares a second copy of the classes, which for a whole-body CT takes a gigabyte.
            return {name: moved(name) for name in VARIANCES if name in self.sampled.maps}
        total = self.sampled.on_input_grid.total_variance().view(way_back.coverage.shape)
        maps = {"epistemic": moved("epistemic")} if self.has_samples else {}
        if self.has_samples:
            total -= without_metadata(maps["epistemic"]).clamp_(max=total)
        maps["aleatoric"] = tagged(total, way_back.coverage, "variance")
        maps["aleatoric"].meta |= {SOURCE_KEY: self.sampled.source, REDUCTION_KEY: "summary"}
        return maps

    def _default_label(self, values: Sequence[int] | None) -> MetaTensor:
        values = values or range(self.sampled.num_classes)
        classes = self.sampled.on_input_grid.classes[:, 0].numpy().reshape(self.frame.shape)
        label = tagged(torch.from_numpy(np.array(values, dtype=np.int32)[classes]), self.frame, "label")
        label.meta[VALUES_KEY] = tuple(values)
        return label

"""The prediction of a large scan with many classes. Its probabilities are never held for every class at once."""

from collections.abc import Sequence

import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.inferers.windows import without_metadata
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.input_maps import move_maps
from monai_uq.prediction.maps import VALUES_KEY, tagged
from monai_uq.prediction.outlines import NEGLIGIBLE, Box, BoxedProbability
from monai_uq.prediction.top_class_maps import TopClassMaps, places_by_class
from monai_uq.prediction.voxel_sets import box_of, voxels_in_box
from monai_uq.prediction.voxels import VARIANCES, Probabilities
from monai_uq.uncertainty.top_classes import NUM_KEPT, TopClasses


class TopClassPrediction(SampledPrediction):
    """It has no "prob" map."""

    sampled: TopClassMaps

    @property
    def top_classes(self) -> TopClasses:  # type: ignore[override]
        return self.sampled.on_input_grid

    def map(self, name: str) -> MetaTensor | None:
        if name in VARIANCES and name not in self._maps:
            self._maps |= self._variances_on_input_grid()
        return super().map(name)

    def probability_in(self, value: int, box: Box) -> np.ndarray:
        return self._probability_in(self.top_classes, 1 + [found.value for found in self.structures].index(value), box)

    def boxed_probabilities(self, probabilities: Probabilities = None) -> dict[int, BoxedProbability]:
        top = probabilities if isinstance(probabilities, TopClasses) else self.top_classes
        places, boxed = places_by_class(top), {}
        for class_index, found in enumerate(self.structures, start=1):
            box = box_of(places.get(class_index, np.zeros(0, dtype=int)) // NUM_KEPT, self.frame.shape[1:])
            probability = self._probability_in(top, class_index, box)
            boxed[found.value] = BoxedProbability(box, probability * (probability > NEGLIGIBLE))
        return boxed

    def _variances_on_input_grid(self) -> dict[str, MetaTensor]:
        way_back = self.sampled.way_back
        assert way_back

        def moved(name: str) -> MetaTensor:
            return move_maps({name: self.sampled.maps[name]}, {name: None}, way_back)[name]

        if not way_back.interpolates:
            # This spares a second copy of the classes, which for a whole-body CT takes a gigabyte.
            return {name: moved(name) for name in VARIANCES}
        epistemic = moved("epistemic")
        total = self.top_classes.total_variance().view_as(epistemic)
        aleatoric = total.sub_(without_metadata(epistemic).clamp_(max=total))
        return {"epistemic": epistemic, "aleatoric": tagged(aleatoric, epistemic, "variance")}

    def _probability_in(self, top: TopClasses, class_index: int, box: Box) -> np.ndarray:
        voxels = voxels_in_box(box, self.frame.shape[1:])
        return top.probability_of(class_index, torch.from_numpy(voxels.ravel())).numpy().reshape(voxels.shape)

    def _default_label(self, values: Sequence[int] | None) -> MetaTensor:
        values = values or range(self.sampled.num_classes)
        classes = self.top_classes.classes[:, 0].numpy().reshape(self.frame.shape)
        label = tagged(torch.from_numpy(np.array(values, dtype=np.int32)[classes]), self.frame, "label")
        label.meta[VALUES_KEY] = tuple(values)
        return label

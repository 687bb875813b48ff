"""What the served model makes of one image."""

import math
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor

from monai_uq.base.errors import InputError
from monai_uq.io.images import onto_grid, read_image
from monai_uq.io.runs import map_path
from monai_uq.label.served import ServedBundle
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.maps import REDUCTION_KEY
from monai_uq.uncertainty.result import first_counted_class
from monai_uq.workflow.runner import CaseRunner

MAPS = ("prob", "aleatoric", "epistemic")
_CASE = "case"


class ServedCase:
    """One image's result. Its files last as long as this object.

    Args:
        weights: in place of the served ones.

    Attributes:
        version: of the served model when the prediction began.
        scores: the case's columns of ``cases.csv``, with None for a number that is not finite.
        maps: the file of each float map, by name. Surface bundles have none.
        surface: a surface bundle's ``PlacedSurface``, or None.
        sums_rival_classes: whether the variance maps count every class of a softmax.
    """

    def __init__(self, bundle: ServedBundle, image: str, weights: Path | None = None) -> None:
        self.bundle, self.image, self.version = bundle, image, bundle.version()
        self._folder = Path(tempfile.mkdtemp(prefix="monai_uq_"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        # Opened anew for each image, which costs little beside the samples and never leaves old weights in use.
        model, calibration = bundle.open(weights or bundle.weights)
        with bundle.importable():
            result = CaseRunner(model, calibration, None)({"case": _CASE, "image": image})
        result.write_maps(self._folder, _CASE, ["seg", *(name for name in MAPS if name in model.maps)])
        self.scores, self.surface = plain_scores(result.row), getattr(result, "surface", None)
        paths = {name: map_path(self._folder, _CASE, name) for name in MAPS}
        self.maps = {name: path for name, path in paths.items() if path.exists()}
        self.sums_rival_classes = False
        if isinstance(result.prediction, SampledPrediction) and result.prediction.activation == "softmax":
            sampled = result.prediction.sampled
            self.sums_rival_classes = not first_counted_class(
                sampled.num_classes, "softmax", sampled.frame.meta[REDUCTION_KEY]
            )

    def label(self) -> MetaTensor:
        """The label values (1, X, Y, Z), on the image's grid."""
        label, image = read_image(map_path(self._folder, _CASE, "seg")), read_image(self.image)
        values, known = onto_grid(label, image, "nearest"), torch.tensor(list(self.bundle.labels))
        if len(values) == len(known):
            values = known[values.argmax(dim=0, keepdim=True)]
        if len(values) != 1 or not torch.isin(values, known).all():
            raise InputError(
                f"{self.bundle.root}: its label has {len(values)} channel(s) with values such as "
                f"{values.unique()[:6].tolist()}, but a viewer needs one channel of {known.tolist()}. Merge the "
                "channels in the postprocessing, and name each value under labels in app.json."
            )
        return MetaTensor(values.long(), meta=dict(image.meta))


def plain_scores(row: dict[str, Any]) -> dict[str, Any]:
    """A row that JSON can hold. MONAI Label answers a NaN with an error."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }

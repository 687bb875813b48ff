"""What the served model makes of one image: its label, its scores, its maps and the bands that viewers show."""

import math
import shutil
import tempfile
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.data import MetaTensor

from monai_uq.assessment.assess import Assessor
from monai_uq.base.errors import InputError
from monai_uq.io.images import onto_grid, read_image
from monai_uq.io.pictures import is_picture
from monai_uq.io.runs import map_path
from monai_uq.io.tables import Row
from monai_uq.label.files import blank_study
from monai_uq.label.served import ServedModel
from monai_uq.models.model import Assignment
from monai_uq.prediction.from_masks import MaskPrediction
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.maps import REDUCTION_KEY
from monai_uq.prediction.prediction import VARIANCES, Prediction
from monai_uq.runs.volumes import is_of_logits
from monai_uq.shapes.placed import PlacedSurface
from monai_uq.uncertainty.result import first_counted_class
from monai_uq.workflow.case_writer import write_maps

MAPS = ("prob", "aleatoric", "epistemic")
_CASE = "case"
# A row of ``cases.csv``, with None for a number that is not finite.
Scores = dict[str, str | bool | int | float | None]
BANDS = ("uncertainty_low", "uncertainty_medium", "uncertainty_high")
# Variances where the bands begin. Fixed, so that a band means the same in every case.
EDGES = {
    "total": [chance * (1 - chance) for chance in (0.05, 0.15, 0.3)],
    "epistemic": [deviation**2 for deviation in (0.025, 0.05, 0.1)],
}
_NUM_SHAPES = 24


class ServedCase:
    """One image's result. Its files last as long as this object.

    Args:
        version: of the served model when the prediction began.
        assignment: the opened model and this image's case, if the caller has them already.

    Attributes:
        scores: the case's columns of ``cases.csv``, with None for a number that is not finite.
        maps: the file of each float map, by name, as far as the model gives them. Surface bundles give none.
        surface: a surface bundle's ``PlacedSurface``, or None.
        sums_rival_classes: whether the variance maps count every class of a softmax.
    """

    def __init__(
        self, served: ServedModel, image: str, version: str | None = None, assignment: Assignment | None = None
    ) -> None:
        self.served, self.image, self.version = served, image, version
        self._folder = Path(tempfile.mkdtemp(prefix="monai_uq_"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        assignment = assignment or served.to_predict(image)
        model = assignment.model
        with served.importable():
            assessor = Assessor(model, served.calibration_for(model))
            result = assessor.assess(assessor.load(replace(assignment.cases[0], name=_CASE)))
        self.scores, self.surface = plain_scores(result.row), result.prediction.surface
        # The bands need both variances, even of a model that was told to save only one.
        names = [name for name in MAPS if name in model.maps or (name in VARIANCES and self.surface is None)]
        write_maps(result.prediction, ["seg", *names], self._folder, _CASE)
        paths = {name: map_path(self._folder, _CASE, name) for name in MAPS}
        self.maps = {name: path for name, path in paths.items() if path.exists()}
        self.sums_rival_classes = _sums_rival_classes(result.prediction)
        if is_picture(image):
            _place_like(blank_study(image), [map_path(self._folder, _CASE, "seg"), *self.maps.values()])

    def label(self) -> MetaTensor:
        """Return the label values (1, X, Y, Z), on the image's grid."""
        label, image = read_image(map_path(self._folder, _CASE, "seg")), blank_study(self.image)
        values, known = onto_grid(label, image, "nearest"), torch.tensor(list(self.served.labels))
        if len(values) == len(known):
            values = known[values.argmax(dim=0, keepdim=True)]
        if len(values) != 1 or not torch.isin(values, known).all():
            raise InputError(
                f"{self.served.name}: its label has {len(values)} channel(s) with values such as "
                f"{values.unique()[:6].tolist()}, but a viewer needs one channel of {known.tolist()}. Merge the "
                "channels in the postprocessing, and name each value under labels in app.json."
            )
        return MetaTensor(values.long(), meta=dict(image.meta))


def plain_scores(row: Row) -> Scores:
    """Return a row that JSON can hold. MONAI Label answers a NaN with an error."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in row.items()
    }


def _sums_rival_classes(prediction: Prediction) -> bool:
    if isinstance(prediction, MaskPrediction):
        return prediction.activation == "softmax" and len(prediction.regions) > 1
    if isinstance(prediction, SampledPrediction) and prediction.activation == "softmax":
        sampled = prediction.sampled
        return not first_counted_class(sampled.num_classes, "softmax", sampled.frame.meta[REDUCTION_KEY])
    return False


def _place_like(picture: MetaTensor, paths: list[Path]) -> None:
    """A picture's maps match it pixel for pixel. A viewer goes by their headers, and would show them turned."""
    for path in paths:
        stored = nib.Nifti1Image.from_filename(path)
        placed = nib.Nifti1Image(np.asarray(stored.dataobj), picture.affine.numpy())
        placed.header["descrip"] = stored.header["descrip"]
        nib.save(placed, path)


def find_bands(prediction: ServedCase, kind: str) -> np.ndarray:
    """Return the bands (X, Y, Z) on the image's grid: 0 where the prediction is sure, and else 1 to 3."""
    if kind not in EDGES:
        raise InputError(f"uncertainty is {kind!r}, but must be one of: {', '.join(EDGES)}.")
    if prediction.surface is not None:
        variance = _variance_of_fill(prediction.surface, kind)
    else:
        # One member has only the aleatoric variance and masks only the epistemic, which is then the total.
        names = [name for name in (VARIANCES if kind == "total" else ["epistemic"]) if name in prediction.maps]
        if not names:
            raise InputError(
                f"{prediction.served.name}: gives no {kind} variance, so there are no bands. It takes several "
                "members or samples or, for the total, probabilities."
            )
        variance = np.sum([_read_variance(prediction.maps[name]) for name in names], axis=0)
        # A sum over a softmax's classes counts the doubt between two of them twice.
        variance = variance.sum(axis=0) / 2 if prediction.sums_rival_classes else variance.max(axis=0)
    return np.digitize(variance, EDGES[kind])


def _read_variance(path: Path) -> np.ndarray:
    if is_of_logits(path):
        raise InputError("These weights give variances of the logit, which have no bands. Load the float maps.")
    return read_image(path).numpy()


def _variance_of_fill(surface: PlacedSurface, kind: str) -> np.ndarray:
    """Return the variance of lying inside a sampled shape, of the structure for which it is largest."""
    result, presence = surface.result, surface.presence
    shapes = (result.total if kind == "total" else result.epistemic).sample(_NUM_SHAPES, seed=0)
    inside = np.zeros((len(surface.structures), *surface.shape), dtype=np.float32)
    for index, shape in enumerate(shapes):
        # Each slice holds the structures in as many samples as its probability says.
        present = presence > (index + 0.5) / _NUM_SHAPES if kind == "total" else surface.present
        moved = result.apply(partial(replace, mean=shape))
        inside += replace(surface, result=moved, present=present).fill() / _NUM_SHAPES
    return (inside * (1 - inside)).max(axis=0)

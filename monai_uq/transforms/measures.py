"""From a case's maps to its confidence and volumes, and to calibrated probabilities."""

import logging
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, get_args

import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import Transform
from monai.utils import look_up_option

from monai_uq.base.errors import InputError
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.calibration.temperature import scale_temperature
from monai_uq.inferers.windows import plain
from monai_uq.prediction.confidence import Score, score_case
from monai_uq.prediction.lesions import list_lesions, voxel_ml
from monai_uq.prediction.structures import doubt_per_voxel, find_structures
from monai_uq.report.views import map_views
from monai_uq.transforms.maps import KIND_KEY, SOURCE_KEY, LabelFromProbabilityd, tagged
from monai_uq.uncertainty.moments import entropy, total_variance

logger = logging.getLogger(__name__)

_NEEDED = ("prob", "aleatoric", "epistemic", "disagreement")


class MeasureCased(Transform):
    """Add "row", the case's confidence and its volumes with intervals, as in ``cases.csv``.

    It reads "prob", "aleatoric", "epistemic" and "disagreement", from :class:`UnpackUncertaintyd` and usually
    :class:`InvertGeometryd`. Place it before :class:`ScaleTemperatured`.

    Args:
        label_values: the data set's label values, background included. By default the class indices, and for
            sigmoid channels 1, 2 and so on.
        calibration: a ``ModelSpec``'s ``calibration["segmentation"]``. None marks the intervals as uncalibrated.
        score: what the confidence is made of: "pairwise_dice", or "variance" or "entropy" followed by
            "_per_boundary" or "_per_foreground".
        ignore_empty: leave the structures that were not found out of the case's confidence, as if out of view.
            Otherwise each counts as 0.
        lesions: also add "lesions", a row for each separate piece of each structure.
    """

    def __init__(
        self,
        label_values: Iterable[int] | None = None,
        calibration: Mapping[str, Any] | None = None,
        score: Score = "pairwise_dice",
        ignore_empty: bool = False,
        lesions: bool = False,
    ) -> None:
        self.label_values = None if label_values is None else sorted(label_values)
        self.calibration = SegmentationCalibration(**calibration or {})
        self.score = look_up_option(score, get_args(Score))
        self.ignore_empty = ignore_empty
        self.lesions = lesions

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        if any(key not in data or data[key].shape[1:] != data["prob"].shape[1:] for key in _NEEDED):
            raise InputError(f"MeasureCased needs {', '.join(_NEEDED)} on one grid. Unpack and invert all of them.")
        prob, (mean, aleatoric, epistemic, disagreement) = data["prob"], (plain(data[key]).cpu() for key in _NEEDED)
        found = find_structures(mean, disagreement, prob.meta[KIND_KEY])
        values = range(1, len(found) + 1) if self.label_values is None else self.label_values[1:]
        if len(values) != len(found):
            raise InputError(f"label_values names {len(values)} structure(s), but the maps hold {len(found)}.")
        structures, affine = dict(zip(values, found, strict=True)), to_affine_nd(3, prob.affine.cpu().numpy())
        calibration = self.calibration.for_source(source := prob.meta.get(SOURCE_KEY, ""))
        if calibration.num_cases != self.calibration.num_cases:
            logger.warning("The calibration is for %s, not %s, and is left out.", self.calibration.source, source)
        scores = score_case(structures, self.score, self.ignore_empty)
        row: dict[str, Any] = {"confidence": scores["confidence"]}
        spreads = {value: structure.spread * voxel_ml(affine) for value, structure in structures.items()}
        for value, structure in structures.items():
            volume = structure.size * voxel_ml(affine)
            low, high = calibration.interval(f"volume_{value}", volume, spreads[value])
            row |= {f"volume_ml_{value}": volume, f"volume_ml_{value}_low": low, f"volume_ml_{value}_high": high}
        row |= {"calibrated": bool(calibration.num_cases), "interval_level": calibration.interval_level} | scores
        for name, variance in (("aleatoric", aleatoric), ("epistemic", epistemic)):
            row[name] = doubt_per_voxel(variance.sum(dim=0).numpy(), found)
        output = {**data, "row": row, "spreads_ml": spreads}
        if self.lesions:
            output["lesions"] = [
                {"label": value, **lesion} for value, it in structures.items() for lesion in list_lesions(it, affine)
            ]
        return output


class ScaleTemperatured(Transform):
    """Apply a calibration's temperature to "prob". Variances and entropies follow, and keep their two shares.

    Args:
        calibration: a ``ModelSpec``'s ``calibration["segmentation"]``. None changes nothing.
    """

    def __init__(self, calibration: Mapping[str, Any] | None = None) -> None:
        self.calibration = SegmentationCalibration(**calibration or {})

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        prob, output = data["prob"], dict(data)
        if (temperature := self.calibration.for_source(prob.meta.get(SOURCE_KEY, "")).temperature) == 1:
            return output
        activation = prob.meta[KIND_KEY]
        scaled = scale_temperature(plain(prob), activation, temperature)
        output["prob"] = tagged(scaled, prob, activation)
        if data["aleatoric"].meta[KIND_KEY] == "variance":
            reduction: Any = "diagonal" if len(data["aleatoric"]) == len(prob) else "summary"
            before, after = (total_variance(it[None], activation, reduction)[0] for it in (plain(prob), scaled))
            output |= _stretched(data, ("aleatoric", "epistemic"), before, after)
        if "predictive_entropy" in data:
            before, after = (entropy(it[None], activation)[0] for it in (plain(prob), scaled))
            output |= _stretched(data, ("predictive_entropy", "expected_entropy", "mutual_information"), before, after)
        return output


def review_entry(item: Mapping[Any, Any], image: MetaTensor, truth: torch.Tensor | None = None) -> dict[str, Any]:
    """What ``write_review`` takes of an item after :class:`MeasureCased`."""
    if "row" not in item:
        raise InputError("The report needs each case's measures. Add MeasureCased to the postprocessing.")
    labels, scale = LabelFromProbabilityd()(item)["seg"], item["aleatoric"].meta[KIND_KEY]
    views = map_views(image, labels, item["aleatoric"], item["epistemic"], scale, truth)
    return {"views": views, "scale": scale} | {key: item[key] for key in ("row", "lesions") if key in item}


def _stretched(data: Mapping[Hashable, Any], keys: Iterable[str], before: torch.Tensor, after: torch.Tensor) -> dict:
    factor = (after / before).where(before > 0, 1)
    return {key: tagged(plain(data[key]) * factor, data[key], "variance") for key in keys}

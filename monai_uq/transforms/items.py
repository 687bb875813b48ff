"""The result of an evaluator's decollated item, for the metrics."""

from monai_uq.assessment.judging import judge
from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import InputError
from monai_uq.cases.case import Case
from monai_uq.models.model import Scan
from monai_uq.prediction.comparison import Truth
from monai_uq.prediction.final_label import FinalLabel, is_label
from monai_uq.prediction.from_samples import SampledPrediction
from monai_uq.prediction.maps import INVERTED_KEY, label_of
from monai_uq.prediction.options import Options
from monai_uq.prediction.prediction import MAPS
from monai_uq.prediction.sampled import SAMPLED_KEY
from monai_uq.prediction.truth import truth_from_classes
from monai_uq.upstream.untyped import Item

RESULT_KEY = "case_result"


def result_of(item: Item) -> CaseResult:
    """Return the result that our evaluator has left in an item, or else measure the item, uncalibrated.

    Its label is that under "seg", or else under "pred", or else the likeliest class of "prob". Its truth is any
    "label" of class indices.
    """
    if RESULT_KEY in item:
        return item[RESULT_KEY]
    if SAMPLED_KEY not in item:
        raise InputError("The measures need the maps as they were sampled. Place UnpackUncertaintyd first.")
    sampled = item[SAMPLED_KEY]
    is_inverted = sampled.way_back is not None
    maps = {
        name: item[name] for name in MAPS if name in item and bool(item[name].meta.get(INVERTED_KEY)) == is_inverted
    }
    given = next((item[key] for key in ("seg", "pred") if is_label(item.get(key))), None)
    label = FinalLabel(label_of(item["prob"]) if given is None else given, sampled)
    prediction = SampledPrediction(item.get("image", item["prob"]), sampled, label, maps=maps)
    has_truth = hasattr(item.get("label"), "shape")
    case = Case(str(item.get("case", "The case")))
    truths = [Truth(truth_from_classes(item["label"], prediction, case.name))] if has_truth else []
    return judge(Scan(case, prediction.image), prediction, None, Options(), truths)

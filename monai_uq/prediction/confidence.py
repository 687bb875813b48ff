"""How far to trust a case, and each of its structures."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
from monai.utils import look_up_option

from monai_uq.base.choices import Score
from monai_uq.base.errors import InputError
from monai_uq.prediction.structures import Structure, ratio
from monai_uq.prediction.unions import Unions

# A model with more structures than this sees only some of them in any one scan.
MAX_EXPECTED = 16
_OUR_COLUMNS = re.compile(
    r"case|label|structure|confidence|calibrated|interval_level|pixels|volume|(volume|area|diameter|hd95)_(ml|mm2?|pixels)"
    r"|(\w+_)?dice|margin_share|\w+_margin_\w+|\w+_(low|high)|true_\w+|signed_error|decision|reason"
)


@dataclass(frozen=True)
class Measuring:
    """How the structures of a prediction are measured and judged. The first four do not apply to a surface.

    Attributes:
        score: what the confidence is made of.
        lesions: whether each separate piece is listed.
        always_present: the label values that every scan holds, so that finding none has confidence 0. If that is not
            stated or calibrated, a softmax of 2 to 16 structures is expected to find them all.
        ignore_empty: leave any other structure that no sample has marked out of the case's confidence.
        min_dice: the Dice below which a case must be reviewed. With None, all must.
        num_outlines: the plausible outlines that are written of each case.
        margins: whether an inner and an outer mask of each structure are written.
        diameter: whether each structure's longest diameter is measured.
        measures: by name, functions of a mask, the image and the spacing. They bring the diameter with them.
        unions: by name, the label values or names of structures that are also measured as one.
    """

    score: Score = "pairwise_dice"
    lesions: bool = False
    always_present: Collection[int] | None = None
    ignore_empty: bool = True
    min_dice: float | None = None
    num_outlines: int = 0
    margins: bool = False
    diameter: bool = False
    measures: Mapping[str, Callable[..., float]] = field(default_factory=dict)
    unions: Unions = field(default_factory=dict)

    @property
    def has_measures(self) -> bool:
        return self.diameter or bool(self.measures)

    def __post_init__(self) -> None:
        look_up_option(self.score, get_args(Score))
        if not (self.min_dice is None or (isinstance(self.min_dice, float) and 0 < self.min_dice < 1)):
            raise InputError(f"min_dice is {self.min_dice!r}, but must lie between 0 and 1, such as 0.75.")
        if not (isinstance(self.num_outlines, int) and self.num_outlines >= 0):
            raise InputError(f"num_outlines is {self.num_outlines!r}, but must be a whole number, such as 16.")
        if not (isinstance(self.measures, Mapping) and all(map(callable, self.measures.values()))):
            raise InputError('measures must give each function a name, as in {"mean_dose": mean_dose}.')
        for name in self.measures:
            if not re.fullmatch(r"[A-Za-z]\w*", str(name)) or _OUR_COLUMNS.fullmatch(name):
                raise InputError(f"The measure {name!r} cannot be a column. Name it in one word that no other has.")


def expected_by_default(values: Collection[int], are_exclusive: bool) -> Collection[int]:
    """A lone structure or an overlapping one is often a lesion, which may rightly be absent."""
    return values if are_exclusive and 1 < len(values) <= MAX_EXPECTED else ()


def score_case(
    structures: Mapping[int, Structure],
    sizes: Mapping[int, float],
    score: Score,
    ignore_empty: bool,
    always_present: Collection[int],
) -> dict[str, float]:
    """The "confidence" of the case and of each label by ``score``, then the case's mean of every score.

    Args:
        sizes: of the structures in the final label, in the network's voxels.
        ignore_empty: leave out the structures that no sample has marked, unless that is all of them.
        always_present: the structures that every scan holds, so that finding none is a failure.
    """
    scores = {value: _scores(structure, sizes[value]) for value, structure in structures.items()}
    confidences = {}
    for value, of_structure in scores.items():
        if sizes[value]:
            confidences[value] = _as_confidence(score, of_structure[score])
        else:
            confidences[value] = 0.0 if value in always_present else of_structure["pairwise_dice"]
    counted = [value for value in structures if not ignore_empty or sizes[value] or confidences[value] < 1]
    counted = counted or list(structures)
    return {
        "confidence": float(np.mean([confidences[value] for value in counted])),
        **{f"confidence_{value}": confidence for value, confidence in confidences.items()},
        **{name: _mean_of_defined([scores[value][name] for value in counted]) for name in get_args(Score)},
    }


def _scores(structure: Structure, size: float) -> dict[str, float]:
    amounts = {"variance": structure.variance, "entropy": structure.entropy}
    sizes = {"boundary": max(structure.boundary, 1) if size else 0, "foreground": size}
    ratios = {f"{kind}_per_{part}": ratio(amounts[kind], sizes[part]) for kind in amounts for part in sizes}
    return {"pairwise_dice": structure.pairwise_dice if size else _agreement_on_nothing(structure), **ratios}


def _agreement_on_nothing(structure: Structure) -> float:
    """The mean Dice of two samples of a structure that the label lacks. Two empty ones score 1.

    Those that mark something overlap as the ratio of sums says. They count only as far as they are the minority: their
    agreement is no reason to trust an empty label.
    """
    empty = structure.chance_of_nothing
    both_empty = max(0.0, empty * (1 - (1 - empty) * structure.pairs_per_independent_pair))
    return both_empty + min(empty, 1 - empty) * structure.pairwise_dice


def _as_confidence(score: Score, value: float) -> float:
    return value if score == "pairwise_dice" else 1 / (1 + value)


def _mean_of_defined(values: list[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return ratio(sum(defined), len(defined))

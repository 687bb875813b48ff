"""What a user asks to be measured and judged of each prediction."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TypedDict, get_args

import numpy as np
from typing_extensions import Unpack

from monai_uq.base.choices import Score
from monai_uq.base.errors import InputError
from monai_uq.base.settings import is_on
from monai_uq.prediction.thresholds import MinDice, MinDices, parse_thresholds, resolve_thresholds
from monai_uq.prediction.unions import Unions, parse_unions, resolve_unions

# A function of a structure's mask (X, Y, Z), the image (C, X, Y, Z) and the voxel size.
Measure = Callable[[np.ndarray, np.ndarray, np.ndarray], float]

_OUR_COLUMNS = re.compile(
    r"case|label|structure|confidence|calibrated|interval_level|pixels|volume|(volume|area|diameter|hd95)_(ml|mm2?|pixels)"
    r"|(\w+_)?dice|margin_share|\w+_margin_\w+|\w+_(low|high|spread)|true_\w+|signed_error|decision|reason|void"
    r"|lesion_count|p_missed|missed_lesions|lesions_kept|expected_true_dropped"
)


@dataclass(frozen=True)
class Options:
    """Options that say what is measured and judged of each prediction.

    :func:`assess`, :func:`predict`, :func:`calibrate` and :func:`evaluate` take each as a keyword. Those that are given
    to :func:`open_model` become that model's defaults.

    Attributes:
        min_dice: the Dice below which a case, and each of its structures, must be reviewed. Without it, or without a
            calibration, all must. A list such as ``[0.8, "liver=0.9"]`` gives ``min_dices`` too.
        min_dices: other thresholds for some structures or unions, such as ``{"liver": 0.9}``.
        unions: structures that also get a volume, an interval and a verdict as one, such as ``{"lungs": [1, 2]}`` or
            ``["hippocampus=Anterior+Posterior"]``. Give them to :func:`calibrate` too.
        lesions: whether each separate piece of a structure is listed and judged too, and each candidate below the
            threshold. A surface has none.
        max_false_share: also keep only the likeliest pieces, so that the expected share of false ones is at most this.
            That needs a calibration, and turns ``lesions`` on.
        diameter: whether each structure's longest diameter is measured, with an interval if it is calibrated.
        measures: functions of your own that get an interval too, by name. Each takes a structure's mask (X, Y, Z),
            the image (C, X, Y, Z) and the voxel size, and returns a number. Give them to :func:`calibrate` too.
        margins: whether each structure gets an inner and an outer mask. That needs a calibration.
        num_outlines: how many plausible outlines of each case are written.
        score: what the confidence is made of. By default that is the pairwise Dice, or for one sample the variance.
        always_present: the label values that every scan holds, so that finding none is a failure. If they are neither
            stated nor calibrated, a softmax of 2 to 16 structures is expected to find them all.
        surface_tolerance: how near two outlines must lie to count as equal in the surface Dice, in mm or in pixels.

    Example:
        >>> result = assess(model, "data/imagesTr/phantom_000.nii.gz", unions={"whole": ["head", "tail"]})
        >>> assert result.options.unions and not model.options.unions
    """

    min_dice: float | None = None
    min_dices: MinDices = field(default_factory=dict)
    unions: Unions = field(default_factory=dict)
    lesions: bool = False
    diameter: bool = False
    measures: Mapping[str, Measure] = field(default_factory=dict)
    margins: bool = False
    num_outlines: int = 0
    score: Score | None = None
    always_present: Collection[int] | None = None
    surface_tolerance: float = 1.0
    max_false_share: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "unions", parse_unions(self.unions))
        for name, parsed in zip(
            ("min_dice", "min_dices"), parse_thresholds(self.min_dice, self.min_dices), strict=True
        ):
            object.__setattr__(self, name, parsed)
        for switch in ("lesions", "diameter", "margins"):
            object.__setattr__(self, switch, is_on(getattr(self, switch)))
        if self.max_false_share is not None:
            if not (isinstance(self.max_false_share, float) and 0 < self.max_false_share < 1):
                raise InputError(
                    f"max_false_share is {self.max_false_share!r}, but must lie between 0 and 1, such as 0.2."
                )
            object.__setattr__(self, "lesions", True)
        if self.score not in (None, *get_args(Score)):
            raise InputError(f"score is {self.score!r}, but must be among: {', '.join(get_args(Score))}.")
        if not (isinstance(self.num_outlines, int) and self.num_outlines >= 0):
            raise InputError(f"num_outlines is {self.num_outlines!r}, but must be a whole number, such as 16.")
        if not self.surface_tolerance >= 0:
            raise InputError(
                f"surface_tolerance is {self.surface_tolerance!r}, but must be a distance in mm, such as 2."
            )
        if not (isinstance(self.measures, Mapping) and all(map(callable, self.measures.values()))):
            raise InputError('measures must give each function a name, as in {"mean_dose": mean_dose}.')
        for name in self.measures:
            if not re.fullmatch(r"[A-Za-z]\w*", str(name)) or _OUR_COLUMNS.fullmatch(name):
                raise InputError(f"The measure {name!r} cannot be a column. Name it in one word that no other has.")

    def updated(self, **given: Unpack["GivenOptions"]) -> "Options":
        """Return these options with those that are given and are not None."""
        return replace(self, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]

    def check_against(self, labels: Mapping[int, str]) -> None:
        """Refuse label values and names that a model with these labels lacks. Without any labels, all pass."""
        names = {value: labels[value] for value in sorted(labels) if value}
        if names and not set(self.always_present or ()) <= set(names):
            raise InputError(
                f"always_present is {self.always_present}, but the model's label values are {list(names)}."
            )
        if names:
            resolve_unions(self.unions, names)
            resolve_thresholds(self.min_dices, names, self.unions)


class GivenOptions(TypedDict, total=False):
    """The :class:`Options` as keywords."""

    min_dice: MinDice | None
    min_dices: MinDices | None
    unions: Unions | Sequence[str] | None
    lesions: bool | None
    diameter: bool | None
    measures: Mapping[str, Measure] | None
    margins: bool | None
    num_outlines: int | None
    score: Score | None
    always_present: Collection[int] | None
    surface_tolerance: float | None
    max_false_share: float | None


OPTION_NAMES = tuple(option.name for option in fields(Options))

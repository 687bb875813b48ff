"""What every part of a calibration is fitted to, and what it gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Generic, TypeVar

import msgspec
import numpy as np
from typing_extensions import Self

from monai_uq.base.errors import InputError
from monai_uq.base.regions import Region
from monai_uq.cases.case import Case
from monai_uq.metrics.overlap import mean_of_defined
from monai_uq.prediction.comparison import Comparison
from monai_uq.prediction.confidence import MAX_EXPECTED
from monai_uq.prediction.evidence import UNION, Evidence
from monai_uq.prediction.measures import CaseMeasures
from monai_uq.prediction.options import Options
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.traits import Traits, traits_of
from monai_uq.uncertainty.conformal import Guarantee

# Of a structure's voxels, the share that its margins hold by default.
MARGIN_SHARE = 0.95
# The name of a figure of the whole case, beside those of the structures, which go by their label values.
CASE = "case"
_NUM_FOLDS = 10

Note = TypeVar("Note")
# By name, the conformal bounds on some errors. A stored one that is negative is refused.
Bounds = dict[str, Annotated[float, msgspec.Meta(ge=0)]]
# By name, one case's errors, one for each rater.
Errors = dict[str, list[float]]


@dataclass(frozen=True)
class Estimate:
    """Measured value with its prediction interval.

    The true value lies in the interval at the calibration's level.

    Attributes:
        low, high: NaN where no calibration backs an interval. The value of a biased model may lie outside them.
        unit: such as "ml". It is empty for a measure of the user's own.
        spread: the model's own doubt about the value. It compares cases, and is no error bar.
    """

    value: float
    low: float = math.nan
    high: float = math.nan
    unit: str = ""
    spread: float = math.nan

    def __str__(self) -> str:
        value = f"{self.value:.4g} {self.unit}".strip()
        note = "" if self.low <= self.value <= self.high else ", the model's bias removed"
        return f"{value} ({self.low:.4g} to {self.high:.4g}{note})" if self.has_interval else value

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    def holds(self, truth: float) -> float:
        """Return 1 if the interval holds a true value, 0 if it does not, and NaN if either is missing."""
        return float(self.low <= truth <= self.high) if self.has_interval and math.isfinite(truth) else math.nan


@dataclass(frozen=True)
class Example:
    """What a verdict sees of a labelled case or of a degraded copy of one, beside its true Dice.

    Attributes:
        dices: the true Dice of each structure that the prediction or the truth holds, by label value.
        unions: by their ids, such as "1+2", each as a case of its own.
        rightly_absent: the structures that are labelled, and that neither holds.
    """

    evidence: Evidence
    traits: Traits
    dices: dict[int, float]
    unions: "dict[str, Example]" = field(default_factory=dict)
    rightly_absent: tuple[int, ...] = ()

    @property
    def dice(self) -> float:
        return verdict_dice(self.dices.values())

    @cached_property
    def true_dices(self) -> dict[str, float]:
        """The Dice of the ``CASE`` and of each labelled structure by name. To be rightly absent is 1."""
        of_structures = dict.fromkeys(self.rightly_absent, 1.0) | self.dices
        return {CASE: self.dice} | {str(value): dice for value, dice in of_structures.items()}

    def expecting(self, always_present: Collection[int]) -> "Example":
        """Return it as a new case will be judged. The unions of a failed case fail with it."""
        evidence, unions = self.evidence.expecting(always_present), self.unions
        if evidence.has_failed:
            failed = Evidence(absent=(UNION,), missed=(UNION,))
            unions = {union: replace(example, evidence=failed) for union, example in unions.items()}
        return replace(self, evidence=evidence, unions=unions)


def folds_of(patients: Sequence[int], keys: Sequence[float] | np.ndarray) -> np.ndarray:
    """Deal the patients into ten folds by their least key, so that the order of the cases changes nothing.

    Returns the fold (N,) of each row. The keys must not depend on the truth.
    """
    in_order = dict.fromkeys(patients[row] for row in np.argsort(keys, kind="stable"))
    fold_of = {patient: rank % _NUM_FOLDS for rank, patient in enumerate(in_order)}
    return np.array([fold_of[patient] for patient in patients])


def verdict_dice(of_structures: Collection[float]) -> float:
    """Return a case's Dice from those of the structures that are there. To be rightly empty is 1."""
    return mean_of_defined(of_structures) if of_structures else 1.0


@dataclass(frozen=True)
class LabelledCase:
    """An uncalibrated prediction beside its truth, of which each fit notes what it needs.

    Attributes:
        measured: its measures, if any were asked for.
        copies: what the model made of degraded copies of the scan.
    """

    case: Case
    comparison: Comparison
    options: Options
    measured: CaseMeasures | None = None
    copies: Sequence[Example] = ()
    margin_share: float = MARGIN_SHARE

    def __post_init__(self) -> None:
        if self.comparison.truths and not self.comparison.whole_truths:
            raise InputError(
                f"{self.case.labels[0]}: has voxels with the ignore label, so the true sizes and the Dice of the whole "
                "scan are not known. Calibrate on a list of the cases that are wholly outlined."
            )

    @property
    def prediction(self) -> Prediction:
        return self.comparison.prediction

    @cached_property
    def unions(self) -> list[Region]:
        """The unions that were asked for, and that of all its structures if they are few, which is the commonest."""
        prediction, asked = self.prediction, self.prediction.unions(self.options.unions)
        is_asked = tuple(prediction.values) in [union.values for union in asked]
        if is_asked or not (prediction.has_fixed_structures and 1 < len(prediction.values) <= MAX_EXPECTED):
            return asked
        return [prediction.union("all", tuple(prediction.values)), *asked]

    def as_example(self) -> Example:
        comparison, unions = self.comparison, {}
        for union in filter(comparison.true_sizes, self.unions):
            dices = {UNION: comparison.dice(union)} if comparison.is_there(union) else {}
            unions[union.id] = Example(Evidence.of_union(union), {}, dices, rightly_absent=() if dices else (UNION,))
        dices = {region.value: comparison.dice(region) for region in filter(comparison.is_there, comparison.structures)}
        rightly_absent = tuple(region.value for region in comparison.structures if region.value not in dices)
        return Example(Evidence.of(self.prediction), traits_of(self.prediction), dices, unions, rightly_absent)


@dataclass(frozen=True)
class Cohort:
    """The cases of a calibration, judged by the rule that will judge new ones.

    Attributes:
        patients: the number of each case's patient.
        always_present: the label values whose absence is a failure.
        have_failed: whether each case's prediction has plainly failed.
    """

    cases: Sequence[Case]
    patients: Sequence[int]
    guarantee: Guarantee
    always_present: list[int]
    have_failed: Sequence[bool]

    def bounds(self, errors: Sequence[Mapping[str, Sequence[float]]]) -> dict[str, float]:
        """Bound each named error that enough patients have. A failed case gets no promise, so it does not count."""
        counted = [{} if has_failed else own for own, has_failed in zip(errors, self.have_failed, strict=True)]
        return self.guarantee.bounds(counted, self.patients)


class Fit(ABC, Generic[Note]):
    """One part of a calibration: a frozen dataclass of plain values, whose defaults promise nothing.

    It notes what it needs of each case, is fitted to those notes, and has methods that apply it to a new case. Notes
    are stored between runs, so they hold only numbers, texts, lists, dictionaries and dataclasses.
    """

    @staticmethod
    @abstractmethod
    def note(labelled: LabelledCase) -> Note: ...

    @classmethod
    @abstractmethod
    def fit(cls, notes: Sequence[Note], cohort: Cohort) -> Self: ...

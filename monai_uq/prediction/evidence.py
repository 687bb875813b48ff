"""What can be seen of a prediction's quality without its truth."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from monai_uq.base.regions import Region
from monai_uq.prediction.confidence import confidence_of
from monai_uq.prediction.prediction import Prediction

# The label value of a union of structures, in evidence of its own.
UNION = 0
# The Dice between two draws of a surface.
_COLLAPSED_BELOW = 0.5
SOFT_DICE = "soft_dice"
NOTHING_FOUND = "Nothing was found."


@dataclass(frozen=True)
class Evidence:
    """What a verdict on one case is made from. Structures are given by their label values.

    Attributes:
        soft_dices: the Dice that the model itself expects of each structure that it found. One hard mask has none.
        found: the structures that the prediction holds.
        absent: the model's other structures.
        missed: those of the absent ones that every scan holds.
        has_collapsed: whether a surface is so unsure that it has probably failed.
        confidences: of each structure that it found, from 0 to 1, by the name of each raw score that the model has.
        soft_sizes: the summed probability of each absent structure. One hard mask has none.
        tolerated_misses: how many structures may be missed while promises are still made for the others.
    """

    soft_dices: dict[int, float] = field(default_factory=dict)
    found: tuple[int, ...] = ()
    absent: tuple[int, ...] = ()
    missed: tuple[int, ...] = ()
    has_collapsed: bool = False
    confidences: dict[str, dict[int, float]] = field(default_factory=dict)
    soft_sizes: dict[int, float] = field(default_factory=dict)
    tolerated_misses: int = 0

    @classmethod
    def of(cls, prediction: Prediction) -> "Evidence":
        """Return the evidence of a case, before anything is expected of it."""
        evidence = cls._of_regions({region.value: region for region in prediction.regions})
        return replace(evidence, has_collapsed=bool(prediction.surface) and evidence.soft_dice < _COLLAPSED_BELOW)

    @classmethod
    def of_union(cls, union: Region) -> "Evidence":
        """Return that of a union, as a case that has it for its only structure."""
        return cls._of_regions({UNION: union})

    @classmethod
    def _of_regions(cls, regions: Mapping[int, Region]) -> "Evidence":
        found = tuple(value for value, region in regions.items() if region.is_found)
        evidence = cls({}, found, tuple(value for value in regions if value not in found))
        for value, region in regions.items():
            if region.doubt and region.is_found:
                evidence.soft_dices[value] = region.doubt.soft_dice
                for score in (score for score, raw in region.doubt.scores.items() if math.isfinite(raw)):
                    evidence.confidences.setdefault(score, {})[value] = confidence_of(region, score, ())
            elif region.doubt:
                evidence.soft_sizes[value] = region.soft_size
        return evidence

    def expecting(self, always_present: Collection[int], tolerates_misses: bool = True) -> "Evidence":
        """Return the same evidence under the rule that every scan holds these structures.

        If it ``tolerates_misses``, the whole prediction has failed only once it lacks half of them.
        """
        missed = tuple(value for value in self.absent if value in always_present)
        tolerated = max(len(always_present) - 1, 0) // 2 if tolerates_misses else 0
        return replace(self, missed=missed, tolerated_misses=tolerated)

    @property
    def shows_doubt(self) -> bool:
        """Whether there is more than one hard mask to judge by."""
        return bool(self.soft_dices or self.soft_sizes)

    @property
    def has_failed(self) -> bool:
        """Whether the prediction has plainly failed, so that no promise is made for any part of it."""
        return len(self.missed) > self.tolerated_misses or self.has_collapsed

    def failure(self, names: Mapping[int, str]) -> str:
        """Say in a sentence why the prediction has failed. The text is empty if it has not."""
        if len(self.missed) > self.tolerated_misses:
            return describe_miss(self.missed[0], names) if self.found else NOTHING_FOUND
        return "The surface is so unsure that the prediction has probably failed." if self.has_collapsed else ""

    def scores(self, name: str) -> Mapping[int, float]:
        """Return the soft Dice, or another confidence by its score's name, of the structures that have it."""
        return self.soft_dices if name == SOFT_DICE else self.confidences.get(name, {})

    def case_mean(self, of_structures: Mapping[int, float]) -> float:
        """Average a figure over the structures that were found and those that were missed, which count 0."""
        count = len(of_structures) + len(self.missed)
        return sum(of_structures.values()) / count if count else math.nan

    @property
    def soft_dice(self) -> float:
        """The Dice that the model itself expects of the case."""
        return self.case_mean(self.soft_dices)


def name_of(value: int, names: Mapping[int, str]) -> str:
    return names.get(value, f"label {value}")


def describe_miss(value: int, names: Mapping[int, str]) -> str:
    return f"Every scan should hold {name_of(value, names)}, but none was found."

"""What can be seen of a prediction's quality without its truth."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from monai_uq.base.regions import Region
from monai_uq.prediction.prediction import Prediction

# The label value of a union of structures, in evidence of its own.
UNION = 0
# The Dice between two draws of a surface.
_COLLAPSED_BELOW = 0.5


@dataclass(frozen=True)
class Evidence:
    """What a verdict on one case is made from. Structures are given by their label values.

    Attributes:
        soft_dices: the Dice that the model itself expects of each structure that it found. One hard mask has none.
        found: the structures that the prediction holds.
        absent: the model's other structures.
        missed: those of the absent ones that every scan holds.
        has_collapsed: whether a surface is so unsure that it has probably failed.
    """

    soft_dices: dict[int, float] = field(default_factory=dict)
    found: tuple[int, ...] = ()
    absent: tuple[int, ...] = ()
    missed: tuple[int, ...] = ()
    has_collapsed: bool = False

    @classmethod
    def of(cls, prediction: Prediction) -> "Evidence":
        """Return the evidence of a case, before anything is expected of it."""
        found = [region for region in prediction.regions if region.is_found]
        soft_dices = {region.value: region.doubt.soft_dice for region in found if region.doubt}
        absent = tuple(region.value for region in prediction.regions if not region.is_found)
        evidence = cls(soft_dices, tuple(region.value for region in found), absent)
        return replace(evidence, has_collapsed=bool(prediction.surface) and evidence.soft_dice < _COLLAPSED_BELOW)

    @classmethod
    def of_union(cls, union: Region) -> "Evidence":
        """Return that of a union, as a case that has it for its only structure."""
        found = (UNION,) if union.is_found else ()
        return cls(dict.fromkeys(found, union.doubt.soft_dice) if union.doubt else {}, found)

    def expecting(self, always_present: Collection[int]) -> "Evidence":
        """Return the same evidence under the rule that every scan holds these structures."""
        return replace(self, missed=tuple(value for value in self.absent if value in always_present))

    @property
    def has_failed(self) -> bool:
        """Whether the prediction has plainly failed, so that no promise is made for it."""
        return not self.found or bool(self.missed) or self.has_collapsed

    def failure(self, names: Mapping[int, str]) -> str:
        """Say in a sentence why the prediction has failed. The text is empty if it has not."""
        if not self.found:
            return "Nothing was found."
        if self.missed:
            return f"Every scan should hold {names.get(self.missed[0], f'label {self.missed[0]}')}, but none was found."
        return "The surface is so unsure that the prediction has probably failed." if self.has_collapsed else ""

    def case_mean(self, of_structures: Mapping[int, float]) -> float:
        """Average a figure over the structures that were found and those that were missed, which count 0."""
        count = len(of_structures) + len(self.missed)
        return sum(of_structures.values()) / count if count else math.nan

    @property
    def soft_dice(self) -> float:
        """The Dice that the model itself expects of the case."""
        return self.case_mean(self.soft_dices)

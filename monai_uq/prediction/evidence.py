"""What can be seen of a prediction's quality without its truth."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

# The label value of a union of structures, in evidence of its own.
UNION = 0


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

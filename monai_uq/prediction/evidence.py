"""What can be seen of a prediction's quality without its truth."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

# The label value of a union of structures, in evidence of its own.
UNION = 0


@dataclass(frozen=True)
class Evidence:
    """Of one case.

    Attributes:
        soft_dices: the Dice that the model itself expects of each structure that it found, by label value. One hard
            mask has none.
        missed: the label values that every scan holds, and that were not found.
        failure: in a sentence, why the prediction has plainly failed. Empty if it has not.
    """

    soft_dices: dict[int, float] = field(default_factory=dict)
    missed: tuple[int, ...] = ()
    failure: str = ""

    @classmethod
    def of(
        cls,
        soft_dices: dict[int, float],
        found: Collection[int],
        expected: Iterable[int],
        name_of: Callable[[int], str],
    ) -> "Evidence":
        """It has failed if nothing is ``found``, or not all that is ``expected``."""
        missed = tuple(value for value in expected if value not in found)
        if not found:
            return cls(soft_dices, missed, "Nothing was found.")
        if missed:
            return cls(soft_dices, missed, f"Every scan should hold {name_of(missed[0])}, but none was found.")
        return cls(soft_dices)

    def case_mean(self, of_structures: dict[int, float]) -> float:
        """Over the structures that were found, and those that were missed, which count 0."""
        count = len(of_structures) + len(self.missed)
        return sum(of_structures.values()) / count if count else float("nan")

    @property
    def soft_dice(self) -> float:
        return self.case_mean(self.soft_dices)

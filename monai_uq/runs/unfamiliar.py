"""What a run's tables say of void and unfamiliar cases, in this release and in earlier ones."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from monai_uq.io.tables import Cells
from monai_uq.runs.columns import number_in

# Fewer cases say little of their site.
_MIN_CASES = 5
_UNLIKE = "The scan is unlike those of the calibration in "
# Up to version 0.2.0, only the reason and the familiarity told. A structure that was not found counted as a true 0.
_EARLIER_VOID, _EARLIER_FAMILIARITY = re.compile("far less doubt than|has probably failed"), 0.05


def unfamiliar_in(case: Cells) -> str:
    """Return what in a row of ``cases.csv`` is unlike the calibration, in words, or "" for a familiar scan."""
    if "unfamiliar_in" in case:
        return case["unfamiliar_in"]
    if told := re.search(rf"{_UNLIKE}(.*?)\.(?: |$)", case.get("reason", "")):
        return told[1]
    familiarity = number_in(case, "familiarity")
    return "how it looks" if familiarity is not None and familiarity <= _EARLIER_FAMILIARITY else ""


def is_void(case: Cells, structure: Cells | None = None) -> bool:
    """Return whether no promise holds for a row of ``cases.csv``, or for one of its rows of ``structures.csv``."""
    if "unfamiliar_in" not in case:
        return bool(unfamiliar_in(case) or _EARLIER_VOID.search(case.get("reason", "")))
    return any(row.get("void", "").casefold() == "true" for row in (case, structure or {}))


@dataclass(frozen=True)
class UnfamiliarBatch:
    """A run in which most scans are unlike the calibration's, as those of a new site are.

    Attributes:
        cause: the commonest words for what is unlike, which ``num_with_cause`` of the scans share.
    """

    num_cases: int
    num_unfamiliar: int
    cause: str
    num_with_cause: int

    @classmethod
    def of(cls, cases: Iterable[Iterable[str]]) -> "UnfamiliarBatch | None":
        """Return None unless most of the cases are unfamiliar. Each is its "unfamiliar_in", then its structures'."""
        counts = Counter(sorted(next(filter(None, causes), "") for causes in cases))
        num_cases, num_familiar = counts.total(), counts.pop("", 0)
        if num_cases < _MIN_CASES or 2 * num_familiar >= num_cases:
            return None
        return cls(num_cases, num_cases - num_familiar, *counts.most_common(1)[0])

    @property
    def notice(self) -> str:
        """What to say once, in place of saying it of each case."""
        usual = "Each" if self.num_with_cause == self.num_unfamiliar else "Most often a scan"
        others = " The promises may fail for the others too." if self.num_unfamiliar < self.num_cases else ""
        return (
            f"{self.num_unfamiliar} of the {self.num_cases} scans are unlike those of the calibration, as at a new "
            f"site. {usual} differs in {self.cause}. Nothing is promised for what is unfamiliar, but the "
            f"cases that are probably worst still come first for review.{others}"
        )

    def without_cause(self, reason: str) -> str:
        """Return a case's or a structure's reason without what the notice has said."""
        return " ".join(reason.replace(f"{_UNLIKE}{self.cause}.", "").split())

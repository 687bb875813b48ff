"""What is plainly amiss with a structure, and how the tables say it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["cut_off", "fragments", "missing_slice", "wrong_side", "misplaced", "absent", "size", "brightness"]

# A finding's sentence begins with these words, by which a table's cell is read again. Findings are listed in this
# order, with the one that is no fault of the outline last.
OPENINGS: dict[Kind, str] = {
    "fragments": "In fragments",
    "missing_slice": "Slice missing",
    "wrong_side": "On the wrong side",
    "misplaced": "Out of place",
    "absent": "Absent",
    "size": "Outlying size",
    "brightness": "Outlying brightness",
    "cut_off": "Cut off",
}
_MAX_NAMED = 5


@dataclass(frozen=True)
class Finding:
    """One thing that is amiss with a structure. It prints as a sentence.

    Attributes:
        kind: such as "cut_off" or "fragments".
        detail: the rest of its sentence.
        index: the voxel (i, j, k) of the label that shows it, if there is one.
        axis: of the label, whose slices are missing or end. A picture shows that only if it cuts through them.
    """

    kind: Kind
    detail: str
    index: Sequence[int] | None = None
    axis: int | None = None

    def __str__(self) -> str:
        return f"{OPENINGS[self.kind]}: {self.detail}."


def finding_columns(findings: Sequence[Finding]) -> dict[str, str | bool | float]:
    """Return a structure's columns ``findings`` and ``cut_off``, and those of the voxel to look at."""
    shown = finding_to_show(findings)
    index = shown.index if shown and shown.index else [math.nan] * 3
    return {
        "findings": " ".join(map(str, findings)),
        "cut_off": any(own.kind == "cut_off" for own in findings),
        **dict(zip(("finding_i", "finding_j", "finding_k"), index, strict=True)),
    }


def finding_to_show(findings: Sequence[Finding]) -> Finding | None:
    """Return the most telling of a structure's findings that have a voxel. A missing slice explains its fragments."""
    placed = {own.kind: own for own in findings if own.index}
    return placed.get("missing_slice") or placed.get("fragments") or placed.get("cut_off")


def kinds_in(cell: object) -> list[Kind]:
    """Return the kinds of finding that a cell of the column ``findings`` of ``structures.csv`` states."""
    return [kind for kind, opening in OPENINGS.items() if re.search(rf"(^|\. ){opening}: ", str(cell))]


def is_cut_off(row: Mapping[str, object]) -> bool:
    """Return whether the size in a row of ``structures.csv`` is only a lower bound. Its cells may be text."""
    return str(row.get("cut_off")).strip().casefold() == "true" or "cut_off" in kinds_in(row.get("findings"))


def has_fault(row: Mapping[str, object]) -> bool:
    """Return whether a row of ``structures.csv`` or ``cases.csv`` has a finding that speaks against its outline.

    A structure that is only cut off may be outlined rightly.
    """
    faults = "|".join(opening for kind, opening in OPENINGS.items() if kind != "cut_off")
    return bool(re.search(rf"(^|\. )({faults}): ", str(row.get("findings"))))


def summary_of(structures: Iterable[Mapping[str, object]]) -> str:
    """Return a case's cell ``findings`` from its rows of ``structures.csv``, as in "Cut off: liver, spleen."."""
    names: dict[Kind, list[str]] = {kind: [] for kind in OPENINGS}
    for row in structures:
        for kind in kinds_in(row.get("findings")):
            names[kind].append(str(row["structure"]))
    sentences = []
    for kind, own in names.items():
        more = f" and {len(own) - _MAX_NAMED} more" if own[_MAX_NAMED:] else ""
        sentences += [str(Finding(kind, ", ".join(own[:_MAX_NAMED]) + more))] if own else []
    return " ".join(sentences)

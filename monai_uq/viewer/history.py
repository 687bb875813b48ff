"""The steps by which a reader has corrected a case, for undo and redo, and the clicks that its outline obeys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from monai_uq.base.files import read_versioned, store_json
from monai_uq.base.plain import to_plain
from monai_uq.io.receipts import RECEIPTS_FOLDER
from monai_uq.viewer.boxes import Voxel
from monai_uq.viewer.label import Flips

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Click:
    """The reader's word that a voxel is inside a structure, or outside it."""

    structure: int
    voxel: Voxel
    is_inside: bool


@dataclass(frozen=True)
class Step:
    """One edit.

    Attributes:
        name: such as "brush stroke".
        clicks: all that hold for the case, before the step and after it.
        clicked: the structure, if the step is a click.
        lesion_marks: by a lesion's number, its mark before the step and after it.
        num_new_pieces: that came with an outline which was taken. They may lie far from what the reader looks at.
    """

    name: str
    flips: Flips
    clicks: tuple[list[Click], list[Click]]
    clicked: int | None = None
    lesion_marks: Mapping[int, tuple[str, str]] = field(default_factory=dict)
    num_new_pieces: int = 0


@dataclass
class History:
    """The steps that have led to the label with this ``checksum``, and those that were undone since, the last first."""

    checksum: str
    clicks: list[Click]
    done: list[Step] = field(default_factory=list)
    undone: list[Step] = field(default_factory=list)


class _StoredClicks(TypedDict):
    outline: str
    clicks: list[Click]


def store_clicks(output_dir: Path, case: str, checksum: str, clicks: Sequence[Click]) -> None:
    """Record the clicks that the label with this ``checksum`` obeys, so that they hold after a restart too."""
    path = _clicks_path(output_dir, case)
    if clicks:
        store_json({"format_version": FORMAT_VERSION, "outline": checksum, "clicks": to_plain(clicks)}, path, None)
    else:
        path.unlink(missing_ok=True)


def stored_clicks(output_dir: Path, case: str, checksum: str) -> list[Click]:
    """Return the recorded clicks, or none if the label has since been changed elsewhere."""
    stored = read_versioned(_clicks_path(output_dir, case), FORMAT_VERSION, _StoredClicks)
    return stored["clicks"] if stored and stored["outline"] == checksum else []


def _clicks_path(output_dir: Path, case: str) -> Path:
    return output_dir / RECEIPTS_FOLDER / ".clicks" / f"{case}.json"

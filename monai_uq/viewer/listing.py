"""A run's cases in the order of review, with the sizes that their outlines have now."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from monai_uq.io.formats import is_nifti
from monai_uq.io.tables import Cells
from monai_uq.runs.columns import number_in
from monai_uq.runs.draw import Draw
from monai_uq.runs.edits import Edits, edited_case_row
from monai_uq.runs.reader import Run
from monai_uq.runs.unfamiliar import UnfamiliarBatch, unfamiliar_in
from monai_uq.viewer.descriptions import describe_case, describe_lesion, rank_of_case, rank_of_lesion


def stamp_of(*paths: Path) -> list[tuple[int, int, int]]:
    """Return a value that changes when one of these files is written, made or removed."""
    statuses = [path.stat() for path in paths if path.exists()]
    return [(status.st_mtime_ns, status.st_ctime_ns, status.st_size) for status in statuses]


class Listing:
    """What the viewer keeps of a run between requests, until :meth:`is_outdated` says that it has been repeated.

    Attributes:
        cases: their names, those to review first.
        batch: None unless most of its scans are unfamiliar.
    """

    def __init__(self, folder: Path) -> None:
        self.run = run = Run(folder)
        self._tables = [run.table_path(name) for name in ("cases", "structures", "lesions", "scores")]
        self._stamp = stamp_of(*self._tables)
        self.batch = UnfamiliarBatch.of(
            [unfamiliar_in(row), *(own.get("unfamiliar_in", "") for own in run.structure_rows[case])]
            for case, row in run.case_rows.items()
            if not row.get("error")
        )
        self.cases = sorted(run.case_rows, key=lambda case: rank_of_case(run.case_rows[case], bool(self.batch)))
        # A prediction into the folder of an evaluation leaves its scores behind.
        scored = run.cells("scores") if run.has_table("scores") else []
        labelled = {case for case, inputs in run.inputs.items() if inputs.labels}
        self.dices = {row["case"]: number_in(row, "mean_dice") for row in scored if row["case"] in labelled}
        self.edits = Edits(run)

    @property
    def needs_all_readers(self) -> bool:
        """Whether any input is not NIfTI. The readers of the others are slow to import."""
        return not all(
            is_nifti(file.path) for case in self.run.inputs.values() for file in (*case.images, *case.labels)
        )

    @cached_property
    def lesions(self) -> list[Cells]:
        """The rows of ``lesions.csv``, the most doubtful first. Those of version 0.2.0 have no number to mark."""
        rows = (row for case in self.cases for row in self.run.lesion_rows[case] if row.get("lesion"))
        return sorted(rows, key=rank_of_lesion)

    @property
    def draw(self) -> Draw:
        """The random cases whose labels count. A study may draw others at any time."""
        return Draw.of(self.run)

    def is_outdated(self) -> bool:
        return stamp_of(*self._tables) != self._stamp

    def describe_case(self, case: str, sizes: Mapping[str, float]) -> dict[str, object]:
        """Return a case's verdict and figures, without those of its old outline if that has new ``sizes``."""
        described = describe_case(edited_case_row(self.run, self.run.case_rows[case], sizes))
        if any(map(math.isnan, sizes.values())):
            unread = "Its corrected label cannot be read, so it has no size. The case's page says why."
            return described | {"dice": None, "is_corrected": False, "reason": unread}
        return described | {"dice": None if sizes else self.dices.get(case), "is_corrected": bool(sizes)}

    def describe_lesion(self, row: Cells) -> dict[str, object]:
        return describe_lesion(row, self.structure_of(row))

    def structure_of(self, lesion: Cells) -> str:
        return self.run.names.get(int(lesion["label"]), f"label {lesion['label']}")

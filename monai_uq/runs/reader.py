"""The one reader of a finished run. It imports neither torch nor pandas until they are needed."""

import logging
import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum, read_versioned
from monai_uq.io.tables import Cells, Row, read_csv
from monai_uq.runs.columns import RESTORE, SIZE_COLUMN, decision_in
from monai_uq.runs.edits import reviewed_rows
from monai_uq.runs.inputs import CaseInputs, read_caveats, read_inputs
from monai_uq.runs.marks import MarkBook, Marks
from monai_uq.runs.masks import Mask
from monai_uq.runs.outline import OutlineFile, present_outline
from monai_uq.runs.record import RUN_RECORD, Record, read_record

if TYPE_CHECKING:
    import pandas as pd

    from monai_uq.cases.case import Case
    from monai_uq.runs.maps import CaseMaps

logger = logging.getLogger(__name__)

TableName = Literal["cases", "structures", "lesions", "scores", "reliability"]
# The columns that each table must have.
_COLUMNS: dict[str, tuple[str, ...]] = {
    "cases": ("case",),
    "structures": ("case", "label", "structure"),
    "lesions": ("case", "label", "voxels"),
    "scores": ("case",),
    "reliability": ("case", "kind", "bin", "stated", "observed", "count"),
}
_WRITTEN_BY = {"lesions": "Predict with --lesions.", "scores": "Run monai-uq evaluate."}


class Run:
    """Finished run, with the tables, maps and review marks in its ``output_dir``.

    :func:`predict`, :func:`calibrate` and :func:`evaluate` return one, and ``Run(output_dir)`` opens any. Each part is
    read when it is first asked for, and then kept. Only the marks are read anew every time.

    Attributes:
        cases: the cases that the call has found. A run that is opened later has their files in ``inputs``.
        problems: after a dry run, why each case would fail. A problem of the whole run has the key "".

    Example:
        >>> run = Run("scored")
        >>> print(run.table("structures")[["case", "structure", "volume_ml"]])
    """

    def __init__(
        self, output_dir: str | Path, cases: "Sequence[Case]" = (), problems: dict[str, str] | None = None
    ) -> None:
        self.output_dir = Path(output_dir).expanduser()
        self.cases, self.problems, self.is_dry = list(cases), problems or {}, problems is not None
        self._cells: dict[str, list[Cells]] = {}
        self.masks_in_memory: dict[tuple[Path, str], list[Mask]] = {}
        self.readable_labels: set[tuple[Path, str]] = set()

    def __repr__(self) -> str:
        if self.is_dry:
            lines = [f"  {case or 'The run'}: {problem}" for case, problem in self.problems.items()]
            return "\n".join([f"<Dry run of {len(self.cases)} case(s), with {len(lines)} problem(s)>", *lines])
        try:
            if self.calibration:
                return f"<Run that has written the calibration {self.calibration}>"
            decisions = list(map(decision_in, self.case_rows.values()))
            parts = [f"{len(decisions)} case(s)"]
            words = {"accept": "accepted", "review": "to review", "failed": "failed"}
            parts += [f"{decisions.count(key)} {word}" for key, word in words.items() if key in decisions]
            tables = ", ".join(name for name in get_args(TableName) if self.has_table(name))
            return f"<Run in {self.output_dir}: {', '.join(parts)}; tables: {tables}>"
        except InputError:
            return f"<Run in {self.output_dir}: no table of cases>"

    @cached_property
    def record(self) -> Record:
        """The content of ``run.json``. It is empty for a loop of the user's own, which writes none."""
        path = self.output_dir / RUN_RECORD
        record = read_record(path)
        if not record and path.exists():
            raise InputError(f"{path}: is damaged, or of a newer monai_uq. Restore it, or run again.")
        return record

    @cached_property
    def rows(self) -> list[Row]:
        """The rows of ``cases.csv`` of the cases that succeeded, with numbers as numbers."""
        rows = self.table("cases").to_dict("records")
        return [row for row in rows if not self.case_rows[row["case"]].get("error")]

    @cached_property
    def summary(self) -> dict[str, float]:
        """The figures of an evaluation's ``summary.json``, with NaN for one that is missing."""
        stored = read_versioned(self.output_dir / "summary.json", 1, dict[str, object])
        figures = stored.items() if stored and self.has_table("scores") else ()
        return {name: math.nan if own is None else own for name, own in figures if isinstance(own, int | float | None)}

    @cached_property
    def calibration(self) -> Path | None:
        """The path of the ``calibration.json`` that ``calibrate`` has written."""
        return self.output_dir / "calibration.json" if "calibration.json" in self.record.get("outputs", ()) else None

    @cached_property
    def caveats(self) -> list[str]:
        """What to know of its figures if its labels, or those of its calibration, began as a model's outline."""
        return read_caveats(self.output_dir)

    def table(self, name: TableName, reviewed: bool = False) -> "pd.DataFrame":
        """Return the table "cases", "structures", "lesions" or "scores" as a DataFrame, with NaN for empty figures.

        Names, labels and the list's own columns are text, so that a patient 007 keeps the zeros.

        Args:
            reviewed: add the reader's mark as ``review_mark``. The cases and the structures then have the sizes of
                corrected outlines, which ``review_edited`` marks, and no figure of the outlines they replace.
        """
        from monai_uq.runs.frames import typed_frame

        rows = reviewed_rows(self, name) if reviewed else self.cells(name)
        return typed_frame(rows, _COLUMNS[name], self.list_columns)

    def has_table(self, name: TableName) -> bool:
        """Whether this run wrote the table. One that an earlier run has left in the folder does not count."""
        return self.table_path(name).is_file() and f"{name}.csv" not in self.record.get("left_over", ())

    def table_path(self, name: TableName) -> Path:
        if name not in get_args(TableName):
            raise InputError(f"A run has no table {name!r}. Choose among {', '.join(get_args(TableName))}.")
        return self.output_dir / f"{name}.csv"

    def cells(self, name: TableName) -> list[Cells]:
        """Return the rows of a table as text."""
        if name not in self._cells:
            self._cells[name] = self._read(name)
        return self._cells[name]

    @cached_property
    def case_rows(self) -> dict[str, Cells]:
        """The row of ``cases.csv`` of each case, failed ones included, by its name."""
        return {row["case"]: row for row in self.cells("cases")}

    @cached_property
    def structure_rows(self) -> dict[str, list[Cells]]:
        """The rows of ``structures.csv`` of each case, by its name."""
        return self._by_case(self.cells("structures"))

    @cached_property
    def lesion_rows(self) -> dict[str, list[Cells]]:
        """The rows of ``lesions.csv`` of each case, by its name. There are none without that table."""
        return self._by_case(self.cells("lesions") if self.has_table("lesions") else [])

    @cached_property
    def names(self) -> dict[int, str]:
        """The names of all cases' structures by label value, without unions."""
        return dict(sorted(named for case in self.case_rows for named in self.names_of(case).items()))

    @cached_property
    def list_columns(self) -> list[str]:
        """The headings of ``cases.csv`` that come from the user's list, such as the patient or the site."""
        headings = list(next(iter(self.case_rows.values()), ()))
        ours = [place for place, heading in enumerate(headings) if heading in ("report_id", "error")]
        return headings[ours[-1] + 1 :] if ours else [heading for heading in headings if heading == "patient"]

    @cached_property
    def inputs(self) -> dict[str, CaseInputs]:
        """The files that each case was made from, by its name."""
        recorded = read_inputs(self.output_dir)
        return {case: recorded.get(case) or CaseInputs() for case in self.case_rows}

    @cached_property
    def maps(self) -> "list[CaseMaps]":
        """The label and the two variance maps of each case that has them."""
        from monai_uq.runs.maps import read_folder

        return [maps for maps in read_folder(self.output_dir) if maps.name in self.case_rows]

    @cached_property
    def mark_book(self) -> MarkBook:
        """``review.csv``, through which marks are read and changed."""
        return MarkBook(self)

    @property
    def marks(self) -> Marks:
        """What the reader has accepted, rejected or flagged in the viewer."""
        return self.mark_book.read()

    def row_of(self, case: str) -> Cells:
        if case not in self.case_rows:
            raise InputError(f"{case}: is no case of this run.")
        return self.case_rows[case]

    def path_of(self, case: str, ending: str) -> Path:
        """Return the path of a case's file such as "seg.nii.gz". Neither a name nor a link leads out of the run."""
        return self.file_of(case, f"{Path(case).name}_{ending}")

    def file_of(self, case: str, name: str) -> Path:
        """Return the path of the file with this name in a case's folder, unless it leads out of the run."""
        self.row_of(case)
        path = self.output_dir / case / name
        if not path.resolve().is_relative_to(self._resolved_folder):
            raise InputError(f"{path}: lies outside the run, and is not read. Copy it into {self.output_dir}.")
        return path

    def outline_of(self, case: str) -> OutlineFile:
        """Return the case's label file as it is now: the reader's corrected one, or else the model's."""
        return present_outline(self, case)

    def model_outline_of(self, case: str) -> OutlineFile:
        """Return the model's label file of a case, whether or not the reader has corrected it."""
        return OutlineFile(self, case)

    def names_of(self, case: str) -> dict[int, str]:
        """Return the names of a case's structures by label value, in the order of its channels and without unions."""
        return {int(row["label"]): row["structure"] for row in self.structure_rows[case] if row["label"].isdigit()}

    def values_in(self, case: str, label: str) -> list[int]:
        """Return the values in the case's label file that make up a label such as "1" or "1+2"."""
        return self.inputs[case].regions.get(label) or [int(part) for part in re.findall(r"\d+", label)]

    def label_of(self, case: str, structure: str) -> str:
        """Return the label of a case's structure or union, or "" if it has none of that name."""
        return next((row["label"] for row in self.structure_rows[case] if row["structure"] == structure), "")

    @cached_property
    def _resolved_folder(self) -> Path:
        return self.output_dir.resolve()

    def _by_case(self, rows: list[Cells]) -> dict[str, list[Cells]]:
        of_cases: dict[str, list[Cells]] = {case: [] for case in self.case_rows}
        for row in rows:
            of_cases.get(row["case"], []).append(row)
        return of_cases

    def _read(self, name: TableName) -> list[Cells]:
        path = self.table_path(name)
        if not self.has_table(name):
            if name == "structures":
                return _structures_in(self.cells("cases"))
            fix = _WRITTEN_BY.get(name, "Give the output_dir of monai-uq predict or evaluate, at its present place.")
            cause = f"holds no {path.name}" if self.output_dir.is_dir() else "is no folder"
            raise InputError(f"{self.output_dir}: {cause}. {fix}")
        written = self.record.get("outputs", {}).get(path.name)
        if written and written != checksum(path):
            logger.warning("%s: has been changed since its run.", path)
        rows = read_csv(path, RESTORE, _COLUMNS[name])
        seen = set()
        for row in rows if name in ("cases", "structures", "scores") else ():
            key = row["case"], row["label"] if name == "structures" else ""
            if key in seen:
                raise InputError(f"{path}: has two rows for {row['case']}. {RESTORE}")
            seen.add(key)
        return rows


def _structures_in(cases: Sequence[Cells]) -> list[Cells]:
    """Return the rows of ``structures.csv`` from those of ``cases.csv``, since version 0.1.0 wrote only the latter."""
    rows = []
    for case in cases:
        for found in filter(None, map(SIZE_COLUMN.fullmatch, case)):
            column, size_name, label = found[0], found[1], found[2]
            if case[column]:
                row = {"case": case["case"], "label": label, "structure": f"label {label}"}
                row |= {f"{size_name}{end}": case.get(f"{column}{end}", "") for end in ("", "_low", "_high")}
                row |= {"confidence": case.get(f"confidence_{label}", ""), "calibrated": case.get("calibrated", "")}
                rows.append(row)
    return rows

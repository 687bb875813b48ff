"""What is written once all cases are done, from a note of each."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.config import PathLike

from monai_uq.base.settings import is_on
from monai_uq.calibration import ejection
from monai_uq.calibration.acceptance import PATIENTS_NEEDED
from monai_uq.cases.case import Case
from monai_uq.cases.patients import study_columns
from monai_uq.io.tables import with_own_columns, write_csv
from monai_uq.report.analysis import analysis_paths, write_analysis
from monai_uq.report.review import review_paths, write_review
from monai_uq.runs.maps import MANIFEST, read_folder, read_run, write_manifest
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.workflow.result import CaseResult, Row

logger = logging.getLogger(__name__)

# For each case: each table's note, or under ERROR why the case failed. All of it is JSON.
Ledger = dict[str, dict[str, Any]]
ERROR = "error"
_NO_EJECTION_FRACTION = "There is no ejection fraction, since another stack of this patient is unfamiliar or failed."


@dataclass(frozen=True)
class Notes:
    """What a table is written from. Either of the first two may be empty.

    Attributes:
        of_cases: its own note of each case that succeeded, in the order of their names.
        errors: the message of each that failed.
        cases: each by its name, with its files where they are known.
        num_pending: the cases that other shards have yet to finish.
    """

    of_cases: dict[str, Any]
    errors: dict[str, str]
    cases: Mapping[str, Case]
    num_pending: int = 0

    @cached_property
    def study_columns(self) -> dict[str, dict[str, str]]:
        return study_columns(list(self.cases.values()))

    def write_csv(self, rows: Sequence[Row], path: Path, columns: Sequence[str] = ()) -> None:
        """A table whose rows each have a "case", with that case's patient and its list's own columns."""
        write_csv(with_own_columns(rows, self.study_columns), path, columns)

    @property
    def failed_rows(self) -> list[Row]:
        return [{"case": case, "error": error} for case, error in self.errors.items()]


class Table(ABC):
    """Notes each case as it is finished, in plain values that can be stored, and passed between processes.

    Attributes:
        name: of its notes in the ledger.
        lists_failures: whether it has a row for a case that failed.
    """

    name: str
    lists_failures = False

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        """The files that it writes at the end of a run of these cases."""
        return []

    def check(self, cases: Sequence[Case]) -> None:  # noqa: B027
        """Refuse now what would otherwise be refused after every prediction."""

    @abstractmethod
    def note(self, result: CaseResult) -> Any: ...

    @abstractmethod
    def write(self, notes: Notes) -> dict[str, Any]:
        """Returns its figures over all cases, if it has any."""


def write_tables(
    tables: Sequence[Table], ledger: Ledger, cases: Sequence[Case] = (), num_pending: int = 0
) -> dict[str, Any]:
    """Returns the figures of all of them."""
    names, given = sorted(ledger), {case.name: case for case in cases}
    errors = {name: ledger[name][ERROR] for name in names if ERROR in ledger[name]}
    known = {name: given.get(name, Case(name)) for name in names}
    figures: dict[str, Any] = {}
    for table in tables:
        of_cases = {name: ledger[name][table.name] for name in names if name not in errors}
        figures |= table.write(Notes(of_cases, errors, known, num_pending))
    return figures


class ReviewTable(Table):
    """``cases.csv``, ``structures.csv``, ``report.html`` and any ``lesions.csv``.

    Args:
        report_names: show the cases' names and errors on the page, which is then no longer fit to pass on.

    Attributes:
        rows: of ``cases.csv``, once it is written, for the cases that succeeded.
    """

    name, lists_failures = "review", True

    def __init__(self, output_dir: PathLike, report_names: bool = False, with_lesions: bool = True) -> None:
        self.output_dir, self.report_names = Path(str(output_dir)), is_on(report_names)
        self.with_lesions = with_lesions
        self.rows: list[Row] = []

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        return review_paths(self.output_dir) + ([self.output_dir / "lesions.csv"] if self.with_lesions else [])

    def note(self, result: CaseResult) -> Row:
        return result.review_entry() | {"unions": result.union_rows, "union_columns": result.union_columns()}

    def write(self, notes: Notes) -> dict[str, Any]:
        entries = _with_ejection_fractions(notes)
        shown = _labelled_alike(entries)
        write_review(shown, notes.errors, self.output_dir, self.report_names, notes.num_pending, cases=notes.cases)
        self._write_csvs(entries, notes)
        if not all(entry["has_calibration"] for entry in entries.values()):
            logger.warning(
                "There are no intervals or verdicts without a calibration. Run monai-uq calibrate on labelled cases of "
                "%d or more patients, and pass what it writes as the calibration.",
                PATIENTS_NEEDED,
            )
        num_void = sum(entry["is_void"] for entry in entries.values())
        if num_void:
            logger.warning("%d case(s) are unfamiliar, empty or failed. Their reason in cases.csv says why.", num_void)
        return {}

    def _write_csvs(self, entries: Mapping[str, Row], notes: Notes) -> None:
        rows = [
            {"case": case, **entry["row"], **entry["union_columns"], "report_id": entry["report_id"]}
            for case, entry in entries.items()
        ]
        self.rows = [notes.study_columns[row["case"]] | row for row in rows]
        notes.write_csv([*rows, *notes.failed_rows], self.output_dir / "cases.csv", ("case", "confidence"))
        structures = [
            {"case": case, **row}
            for case, entry in entries.items()
            for row in (*entry["structures"], *entry.get("missed", ()), *entry["unions"])
        ]
        notes.write_csv(structures, self.output_dir / "structures.csv", ("case", "label", "structure"))
        if any("lesions" in entry for entry in entries.values()):
            lesions = [{"case": case, **lesion} for case, entry in entries.items() for lesion in entry["lesions"]]
            columns = ("case", "label", "voxels", *([] if lesions else ["volume_ml"]))
            notes.write_csv(lesions, self.output_dir / "lesions.csv", columns)


def _labelled_alike(entries: dict[str, Row]) -> dict[str, Row]:
    """The page scores all cases or none."""
    if all("dice" in entry for entry in entries.values()):
        return entries
    of_truth = ("dice", "true_sizes", "reliability")
    return {case: {key: part for key, part in entry.items() if key not in of_truth} for case, entry in entries.items()}


class AnalysisTable(Table):
    """``evaluation.json``, which lists each case's image and label, and with ``analyses`` the folder ``analysis/``.

    Args:
        compare_with: the ``output_dir`` of an earlier run, to show beside this one.
    """

    name = "analysis"

    def __init__(self, output_dir: PathLike, compare_with: PathLike | None = None, analyses: bool = True) -> None:
        self.output_dir, self.analyses = Path(str(output_dir)).resolve(), analyses
        # Read at once, so that a mistyped folder does not cost a whole evaluation.
        self.other_runs = {Path(str(compare_with)).resolve().name: read_run(compare_with)} if compare_with else {}

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        analyses = analysis_paths(self.output_dir / "analysis", cases) if self.analyses else []
        return [self.output_dir / MANIFEST, *analyses]

    def note(self, result: CaseResult) -> Row:
        has_both = all(result.map(name) is not None for name in ("aleatoric", "epistemic"))
        return {"has_variances": has_both, "label_names": {0: "background", **result.prediction.names}}

    def write(self, notes: Notes) -> dict[str, Any]:
        listed = [
            {"case": name, "label_names": note["label_names"]} | _image_and_label(notes.cases[name])
            for name, note in notes.of_cases.items()
            if note["has_variances"]
        ]
        if listed or (self.output_dir / MANIFEST).exists():
            write_manifest(self.output_dir, listed)
        if listed and self.analyses and not notes.num_pending:
            runs = {"this run": read_folder(self.output_dir), **self.other_runs}
            logger.info("The analysis is in %s.", write_analysis(runs, self.output_dir / "analysis"))
        return {}


def _image_and_label(case: Case) -> dict[str, str]:
    """Several raters have no one truth for the analysis to divide its regions by."""
    files = {"image": case.images[0]} | ({} if case.labels[1:] else {"label": case.labels[0]})
    return {key: str(Path(path).absolute()) for key, path in files.items()}


def patients_with_a_failed_stack(notes: Notes) -> set[str]:
    """The stack that is void or lost may be the very one with the largest or the smallest cavity."""
    void = {note["phase"][0] for note in notes.of_cases.values() if note["is_void"] and note.get("phase", [None])[0]}
    return void | {patient for name in notes.errors if (patient := notes.cases[name].patient)}


def _with_ejection_fractions(notes: Notes) -> dict[str, Row]:
    """Stacks of contours that share a patient get that patient's, unless one of them has failed."""
    entries, failed = notes.of_cases, patients_with_a_failed_stack(notes)
    fractions = ejection.ejection_fractions((entry["phase"] for entry in entries.values() if "phase" in entry), failed)
    completed = dict(entries)
    for case, entry in entries.items():
        if "phase" in entry and entry["phase"][0] in fractions:
            calibration, (percent, deviation) = SurfaceCalibration(**entry["calibration"]), fractions[entry["phase"][0]]
            low, high = calibration.interval(ejection.NAME, percent, deviation)
            name = f"{ejection.NAME}_percent"
            columns = {name: percent, f"{name}_low": low, f"{name}_high": min(high, 100.0), f"{name}_spread": deviation}
            columns[f"{ejection.NAME}_calibrated"] = ejection.NAME in calibration.interval_factors
            completed[case] = entry | {"row": entry["row"] | columns}
        elif entry.get("phase", [None])[0] in failed and not entry["is_void"]:
            reason = f"{entry['row']['reason']} {_NO_EJECTION_FRACTION}".strip()
            completed[case] = entry | {"row": entry["row"] | {"reason": reason}}
    return completed

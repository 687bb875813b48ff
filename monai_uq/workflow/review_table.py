"""The tables of verdicts and sizes, and the page to review them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from monai_uq.assessment.columns import estimate_columns, lesion_rows, missed_rows, region_rows
from monai_uq.assessment.result import CaseResult
from monai_uq.base.findings import finding_columns, summary_of
from monai_uq.base.settings import is_on
from monai_uq.calibration import ejection
from monai_uq.calibration.acceptance import PATIENTS_NEEDED
from monai_uq.calibration.usual import findings_in_cohort
from monai_uq.io.images import source_of
from monai_uq.io.tables import Row
from monai_uq.metrics.surface_errors import region_bins
from monai_uq.prediction.comparison import Comparison
from monai_uq.prediction.findings import findings_of
from monai_uq.prediction.survey import ScanSurvey, survey_of
from monai_uq.report.entry import Pictures, Rater, ReviewEntry
from monai_uq.report.pictures import NUM_LISTED, pictures_of
from monai_uq.report.review import write_review
from monai_uq.runs.inputs import write_inputs
from monai_uq.runs.unfamiliar import UnfamiliarBatch
from monai_uq.uncertainty.conformal import Guarantee
from monai_uq.workflow.stacks import PatientFractions, Stack
from monai_uq.workflow.tables import Notes, Table
from monai_uq.workflow.to_label import write_to_label

logger = logging.getLogger(__name__)

_NO_EJECTION_FRACTION = "There is no ejection fraction, since another stack of this patient is unfamiliar or failed."


@dataclass(frozen=True)
class ReviewNote:
    """A case's entry on the page, and what only the tables and the viewer need.

    Attributes:
        missed: the rows of the structures that only its truth holds.
        source: its image's file, for a pipeline of the user's own, which lists no cases.
        nested_values: as the prediction has them.
        survey: by which it is compared with the other cases, if the table learns from its cohort.
    """

    entry: ReviewEntry
    missed: list[Row]
    source: str
    nested_values: dict[int, tuple[int, ...]]
    stack: Stack | None
    survey: ScanSurvey | None = None


class ReviewTable(Table[ReviewNote]):
    """Writes ``cases.csv``, ``structures.csv``, ``report.html`` and, ``with_lesions``, ``lesions.csv``.

    If most scans are unfamiliar, it also draws the patients of ``to_label.csv``.

    Args:
        report_names: show the cases' names and errors on the page, which is then no longer fit to pass on.
        channels: the names of the model's input channels, which head that list's columns.
        learns_from_cohort: whether the structures also get the findings that need the other cases.

    Attributes:
        rows: of ``cases.csv``, once it is written, for the cases that succeeded.
        caveats: on the labels that the figures rest on. The task sets them, once it knows its cases.
    """

    name, lists_failures = "review", True

    def __init__(
        self,
        output_dir: Path,
        report_names: bool = False,
        with_lesions: bool = False,
        channels: Sequence[str] = (),
        learns_from_cohort: bool = False,
    ) -> None:
        self.output_dir, self.report_names, self.with_lesions = output_dir, is_on(report_names), with_lesions
        self.channels, self.learns_from_cohort = channels, learns_from_cohort
        self.rows: list[Row] = []
        self.caveats: list[str] = []

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        names = ["cases.csv", "structures.csv", "report.html", *["lesions.csv"] * self.with_lesions]
        return [self.output_dir / name for name in names]

    def note(self, result: CaseResult) -> ReviewNote:
        prediction, comparison = result.prediction, result.comparison
        structures, lesions = self.structure_rows(result), lesion_rows(result) if self.with_lesions else None
        findings = {own.region.value: own.findings for own in result.of_kind("structure")}
        pieces = [own.region for own in result.pieces] if lesions else []
        # The cohort may yet change which structures are the worst.
        num_pictured = NUM_LISTED * (2 if self.learns_from_cohort else 1)
        entry = ReviewEntry(
            report_id=prediction.report_id,
            row=result.row,
            structures=structures,
            unions=region_rows(result, "union"),
            lesions=lesions,
            pictures=pictures_of(
                comparison, structures, findings, list(zip(lesions or (), pieces, strict=True)), num_pictured
            ),
            is_surface=prediction.surface is not None,
            has_calibration=result.calibration is not None,
            min_dice=None if result.options.min_dices else result.options.min_dice,
            dice=comparison.mean_dice if comparison.truths else None,
            raters=_raters(comparison),
            reliability=_reliability(result),
        )
        source = str(Path(source_of(prediction.image)).absolute())
        survey = survey_of(prediction) if self.learns_from_cohort else None
        return ReviewNote(entry, missed_rows(result), source, dict(prediction.nested_values), Stack.of(result), survey)

    def brief(self, note: ReviewNote) -> ReviewNote:
        """Return the note without its pictures, which only the cases on the page need."""
        return replace(note, entry=replace(note.entry, pictures=Pictures()))

    def structure_rows(self, result: CaseResult) -> list[Row]:
        """Return a case's rows of ``structures.csv``, by which the structures to picture are chosen too."""
        return region_rows(result, "structure")

    def completed(self, entries: dict[str, ReviewEntry], notes: Notes[ReviewNote]) -> dict[str, ReviewEntry]:
        """Return the entries as they are to be written. A subclass adds the columns that depend on all cases."""
        return entries

    def write(self, notes: Notes[ReviewNote]) -> dict[str, float]:
        entries, cases = self.completed(_with_cohort_findings(_with_ejection_fractions(notes), notes), notes), {}
        for name, note in notes.of_cases.items():
            cases[name] = replace(notes.cases[name], images=notes.cases[name].images or (Path(note.source),))
        regions = {name: note.nested_values for name, note in notes.of_cases.items()}
        write_inputs(cases, regions, self.output_dir, self.channels, self.caveats)
        causes = ([str(row["unfamiliar_in"]) for row in (entry.row, *entry.structures)] for entry in entries.values())
        batch, advice = UnfamiliarBatch.of(causes), ""
        if batch and not notes.num_pending:
            advice = write_to_label(
                list(cases.values()), notes.study_columns, self.channels, self.output_dir / "to_label.csv"
            )
        page = self.output_dir / "report.html"

        def pictures(case: str) -> Pictures:
            return notes.in_full(case).entry.pictures

        write_review(
            entries, pictures, notes.errors, page, self.report_names, notes.num_pending, batch, advice, self.caveats
        )
        self._write_csvs(entries, notes)
        if not all(entry.has_calibration or entry.is_audited for entry in entries.values()):
            logger.warning(
                "There are no intervals or verdicts without a calibration. Run monai-uq calibrate, or "
                "monai_uq.calibrate in Python, on labelled cases, and pass what it writes as the calibration. "
                "Intervals need %d patients, and decisions need %d.",
                Guarantee().patients_needed,
                PATIENTS_NEEDED,
            )
        if batch:
            logger.warning("%s %s", batch.notice, advice)
        elif void := [case for case, entry in entries.items() if entry.has_void_part]:
            logger.warning(
                "No promise holds for %d case(s), wholly or in part, such as %s. Their reason in cases.csv says why: "
                "a scan may be unfamiliar, or a structure missing.",
                len(void),
                void[0],
            )
        return {}

    def _write_csvs(self, entries: dict[str, ReviewEntry], notes: Notes[ReviewNote]) -> None:
        rows: dict[str, Row] = {
            case: {"case": case, **entry.row, "report_id": entry.report_id} for case, entry in entries.items()
        }
        self.rows = [{**notes.study_columns[case], **row} for case, row in rows.items()]
        notes.write_csv([*rows.values(), *notes.failed_rows], self.output_dir / "cases.csv", ("case", "confidence"))
        structures = [
            {"case": case, **row}
            for case, entry in entries.items()
            for row in (*entry.structures, *notes.of_cases[case].missed, *entry.unions)
        ]
        notes.write_csv(structures, self.output_dir / "structures.csv", ("case", "label", "structure"))
        if self.with_lesions and entries:
            lesions = [{"case": case, **lesion} for case, entry in entries.items() for lesion in entry.lesions or ()]
            columns = ("case", "label", "voxels", *([] if lesions else ["volume_ml"]))
            notes.write_csv(lesions, self.output_dir / "lesions.csv", columns)


def _raters(comparison: Comparison) -> list[Rater]:
    truths = comparison.truths if len(comparison.truths) > 1 else ()
    return [
        Rater(Comparison(comparison.prediction, [truth]).mean_dice, any(map(len, truth.voxels.values())))
        for truth in truths
    ]


def _reliability(result: CaseResult) -> list[list[list[float]]]:
    comparison, surface = result.comparison, result.prediction.surface
    if surface and comparison.surface_errors:
        return [region_bins(comparison.surface_errors, surface.calibration)]
    of_raters = [rater.reliability for rater in comparison.of_maps if rater.probabilities]
    return np.mean(of_raters, axis=0).tolist() if of_raters else []


def _with_cohort_findings(entries: dict[str, ReviewEntry], notes: Notes[ReviewNote]) -> dict[str, ReviewEntry]:
    """Give the cases that were surveyed the findings that their cohort shows, in place of their own."""
    surveys = {case: note.survey for case, note in notes.of_cases.items() if note.survey}
    entries = dict(entries)
    for case, findings in findings_in_cohort(surveys).items():
        entry = entries[case]
        structures = [row | finding_columns(findings[int(row["label"])]) for row in entry.structures]
        unions = [
            row | finding_columns(findings_of(list(map(int, str(row["label"]).split("+"))), findings))
            for row in entry.unions
        ]
        row = entry.row | {"findings": summary_of(structures)}
        entries[case] = replace(entry, row=row, structures=structures, unions=unions)
    return entries


def _with_ejection_fractions(notes: Notes[ReviewNote]) -> dict[str, ReviewEntry]:
    """Give each stack of contours its patient's fraction, or else say that another of their stacks has failed."""
    fractions = PatientFractions({case: note.stack for case, note in notes.of_cases.items()}, notes.failed_patients)
    entries = {}
    for case, note in notes.of_cases.items():
        row, stack = dict(note.entry.row), note.stack
        if stack and (estimate := fractions.estimates.get(stack.cavity.patient)):
            row |= estimate_columns(f"{ejection.NAME}_percent", estimate)
            row[f"{ejection.NAME}_calibrated"] = estimate.has_interval
        elif stack and not stack.is_void and stack.cavity.patient in fractions.failed:
            row["reason"] = f"{row['reason']} {_NO_EJECTION_FRACTION}".strip()
        entries[case] = replace(note.entry, row=row)
    return entries

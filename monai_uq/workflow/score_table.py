"""Each case's scores, and their means with intervals by patient."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from monai_uq.assessment.columns import true_lesion_rows
from monai_uq.assessment.lesion_scores import RaterScores, rater_scores
from monai_uq.assessment.result import CaseResult
from monai_uq.assessment.scores import Scores, interval_scores, score
from monai_uq.calibration import ejection
from monai_uq.calibration.acceptance import price_of_accepting
from monai_uq.cases.patients import group_by_patient, log_patients, patient_numbers
from monai_uq.io.tables import Row, write_json
from monai_uq.metrics.bootstrap import mean_interval
from monai_uq.metrics.ranking import summarize_ranking
from monai_uq.report.prices import write_prices
from monai_uq.runs.label_origin import began_as_outline
from monai_uq.workflow.lesion_tables import LESION_PRICES, LESION_SCORES, TRUE_LESIONS, write_lesion_scores
from monai_uq.workflow.stacks import PatientFractions, Stack
from monai_uq.workflow.tables import Notes, Table

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RELIABILITY = ("case", "kind", "bin", "stated", "observed", "count")
_LOGGED = ("mean_dice", "error_auroc", "coverage_95", "spearman")


@dataclass(frozen=True)
class ScoreNote:
    """A case's scores, whether a calibration has judged it, and the highest ``min_dice`` at which it is accepted.

    Attributes:
        lesions, true_lesions: its part of the tables of lesions, if those were asked for.
    """

    scores: Scores
    is_calibrated: bool
    accepted_up_to: float
    stack: Stack | None
    lesions: list[RaterScores] = field(default_factory=list)
    true_lesions: list[Row] = field(default_factory=list)


class ScoreTable(Table[ScoreNote]):
    """Writes ``scores.csv``, ``summary.json``, ``decisions.csv``, ``reliability.csv`` and any ``slices.csv``.

    ``with_lesions``, it also writes ``true_lesions.csv``, ``lesion_scores.csv`` and ``lesion_decisions.csv``.

    Attributes:
        seen: the cases whose patients made the calibration or the weights. They get no score for a promise.
    """

    name, lists_failures = "scores", True

    def __init__(self, output_dir: Path, with_slices: bool = False, with_lesions: bool = False) -> None:
        self.output_dir, self.with_slices, self.with_lesions = output_dir, with_slices, with_lesions
        self.seen: set[str] = set()

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        names = ["scores.csv", "summary.json", "decisions.csv", "reliability.csv", *["slices.csv"] * self.with_slices]
        names += [TRUE_LESIONS, LESION_SCORES, LESION_PRICES] * self.with_lesions
        return [self.output_dir / name for name in names]

    def note(self, result: CaseResult) -> ScoreNote:
        verdict = result.verdict
        is_calibrated = bool(result.row["calibrated"] or (result.calibration and verdict.is_void))
        of_lesions = rater_scores(result), true_lesion_rows(result)
        return ScoreNote(score(result), is_calibrated, verdict.accepted_up_to, Stack.of(result), *of_lesions)

    def write(self, notes: Notes[ScoreNote]) -> dict[str, float]:
        scores = {case: note.scores for case, note in notes.of_cases.items()}
        held_out = {case: note for case, note in notes.of_cases.items() if case not in self.seen}
        for case in scores.keys() - held_out.keys():
            scores[case] = replace(scores[case], promises=dict.fromkeys(scores[case].promises, math.nan), pooled=[])
        scored = [notes.cases[name] for name in scores]
        log_patients(group_by_patient(scored))
        patient_of = patient_numbers(scored)
        fractions = PatientFractions({case: note.stack for case, note in held_out.items()}, notes.failed_patients)
        case_of = {note.stack.cavity.patient: case for case, note in held_out.items() if note.stack}
        summary = _summarize(scores, patient_of, fractions, case_of)
        self._write_csvs(scores, notes)
        summary |= self._write_lesions(notes, patient_of) if self.with_lesions else {}
        limits = [note.accepted_up_to for note in held_out.values()]
        dices = [note.scores.figures["verdict_dice"] for note in held_out.values()]
        prices = price_of_accepting(limits, dices, [patient_of[case] for case in held_out])
        write_prices(prices, self.output_dir / "decisions.csv")
        header = {"format_version": FORMAT_VERSION, "cases": len(scores), "patients": len(set(patient_of.values()))}
        header |= {"failed_cases": len(notes.errors)} | (
            {"pending_cases": notes.num_pending} if notes.num_pending else {}
        )
        header["calibrated"] = bool(scores) and all(note.is_calibrated for note in notes.of_cases.values())
        header |= {"calibration_cases": len(self.seen)} if self.seen else {}
        if count := sum(began_as_outline(notes.cases[case].labels) for case in scores):
            header["num_began_as_outline"] = count
        write_json(header | summary, self.output_dir / "summary.json")
        shown = [f"  {name} {summary[name]:.4f}" for name in _LOGGED if math.isfinite(summary.get(name, math.nan))]
        logger.info("%d case(s)%s. The tables are in %s.", len(scores), "".join(shown), self.output_dir)
        return summary

    def _write_lesions(self, notes: Notes[ScoreNote], patient_of: Mapping[str, int]) -> dict[str, float]:
        rows = [{"case": case, **row} for case, note in notes.of_cases.items() for row in note.true_lesions]
        notes.write_csv(rows, self.output_dir / TRUE_LESIONS, ("case", "label"))
        of_cases = {case: note.lesions for case, note in notes.of_cases.items()}
        return write_lesion_scores(of_cases, patient_of, self.seen, self.output_dir)

    def _write_csvs(self, scores: Mapping[str, Scores], notes: Notes[ScoreNote]) -> None:
        rows = [{"case": case, **own.row} for case, own in scores.items()]
        notes.write_csv([*rows, *notes.failed_rows], self.output_dir / "scores.csv")
        bins: list[Row] = [
            dict(zip(_RELIABILITY, (case, kind, number, *sums), strict=True))
            for case, own in scores.items()
            for kind, of_kind in own.reliability.items()
            for number, sums in enumerate(zip(*of_kind, strict=True), start=1)
            if sums[-1]
        ]
        notes.write_csv(bins, self.output_dir / "reliability.csv", _RELIABILITY)
        slices = [
            {"case": case} | {name: value for name, value in asdict(contour).items() if value is not None}
            for case, own in scores.items()
            for contour in own.slices
        ]
        if slices:
            notes.write_csv(slices, self.output_dir / "slices.csv")


def _summarize(
    scores: Mapping[str, Scores], patient_of: Mapping[str, int], fractions: PatientFractions, case_of: Mapping[str, str]
) -> dict[str, float]:
    """Return the means over cases, vertices, contours and patients. ``case_of`` has one case of each patient."""
    means, of_contours = Means(patient_of), dict[str, float]()
    for case, own in scores.items():
        means.add(own.figures | own.promises, case)
        for figures, weight in own.pooled:
            means.add(figures, case, weight)
        for contour in own.slices:
            figures = {
                f"{contour.structure}_filled_dice": contour.filled_dice,
                f"{contour.structure}_rmse_mm": contour.rmse_mm,
            }
            means.add(figures, case)
            of_contours |= figures
    for patient, estimate in fractions.estimates.items():
        errors, held = interval_scores(ejection.NAME, estimate, [fractions.truths[patient]])
        means.add(errors | held, case_of[patient])
    deviations = {f"{name}_std": means.deviation(name) for name in of_contours}
    return means.summary() | deviations | rank_cases([own.figures for own in scores.values()])


class Means:
    """Collects figures by name, each with its case and its weight. NaN counts as missing.

    Args:
        patient_of: the number of each case's patient.
    """

    def __init__(self, patient_of: Mapping[str, int]) -> None:
        self._patient_of = patient_of
        self._rows: dict[str, list[tuple[float, int, float]]] = {}
        self._cases: dict[str, set[str]] = {}

    def add(self, figures: Mapping[str, float], case: str, weight: float = 1) -> None:
        for name, value in figures.items():
            rows, cases = self._rows.setdefault(name, []), self._cases.setdefault(name, set())
            if not math.isnan(value):
                rows.append((value, self._patient_of[case], weight))
                cases.add(case)

    def summary(self) -> dict[str, float]:
        """Return each mean, its 95% bootstrap interval as NAME_low and NAME_high, and its count as NAME_cases."""
        summary = {}
        for name, rows in self._rows.items():
            values, patients, weights = np.reshape(rows, (-1, 3)).T
            summary[name] = float(np.average(values, weights=weights)) if rows else math.nan
            summary[f"{name}_low"], summary[f"{name}_high"] = mean_interval(values, patients, weights)
            summary[f"{name}_cases"] = len(self._cases[name])
        return summary

    def deviation(self, name: str) -> float:
        values = [value for value, _, _ in self._rows[name]]
        return float(np.std(values)) if values else math.nan


def rank_cases(scores: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return how well their "confidence" orders the cases by their "mean_dice", if they have one."""
    confidences = [case["confidence"] for case in scores]
    if all(map(math.isnan, confidences)):
        return {}
    risks = [1 - case["mean_dice"] for case in scores]
    return summarize_ranking(confidences, risks) | {"ranked_cases": sum(not math.isnan(risk) for risk in risks)}

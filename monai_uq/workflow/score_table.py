"""Each case's scores, and their means with intervals by patient."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import PathLike

from monai_uq.calibration import ejection
from monai_uq.calibration.acceptance import price_of_accepting
from monai_uq.cases.patients import patient_numbers
from monai_uq.io.tables import write_json
from monai_uq.metrics.bootstrap import mean_interval
from monai_uq.metrics.ranking import summarize_ranking
from monai_uq.metrics.surface_errors import SurfaceErrors, summarize_sizes, summarize_spread
from monai_uq.report.prices import write_prices
from monai_uq.shapes.calibration import SurfaceCalibration
from monai_uq.workflow.result import CaseResult, Row
from monai_uq.workflow.tables import Notes, Table, patients_with_a_failed_stack

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_OF_A_GUARANTEE = re.compile(r"(interval|margin_\d+|dice_bound)_coverage$|^(expected_dice_error|wrongly_accepted)$")
_RELIABILITY = ("case", "kind", "bin", "stated", "observed", "count")


class ScoreTable(Table):
    """``scores.csv``, ``summary.json``, ``decisions.csv``, ``reliability.csv`` and, for contours, ``slices.csv``.

    Attributes:
        rows: of ``scores.csv``, once it is written, for the cases that succeeded.
        header: further facts for the summary.
        seen: the cases whose patients made the calibration or the weights. They get no score for a guarantee.
    """

    name, lists_failures = "scores", True

    def __init__(self, output_dir: PathLike, with_slices: bool = False) -> None:
        self.output_dir, self.with_slices = Path(str(output_dir)), with_slices
        self.rows: list[Row] = []
        self.header: dict[str, Any] = {}
        self.seen: set[str] = set()

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        names = ["scores.csv", "summary.json", "decisions.csv", "reliability.csv"]
        return [self.output_dir / name for name in (*names, *(["slices.csv"] if self.with_slices else []))]

    def note(self, result: CaseResult) -> Row:
        note, verdict = result.score_note(), result.verdict
        note["scores"] |= (
            result.size_scores() | result.verdict_scores() | result.scores_on_request() | result.rater_scores()
        )
        note["calibrated"] = result.row["calibrated"] or (result.is_calibrated and verdict.is_void)
        return note | {"is_void": verdict.is_void, "accepted_up_to": verdict.accepted_up_to}

    def write(self, notes: Notes) -> dict[str, Any]:
        for case in self.seen & notes.of_cases.keys():
            note = notes.of_cases[case]
            blank = dict.fromkeys(filter(_OF_A_GUARANTEE.search, note["scores"]), math.nan)
            notes.of_cases[case] = note | {"scores": note["scores"] | blank, "gives_intervals": False}
        self.rows = [{"case": case, **note["scores"]} for case, note in notes.of_cases.items()]
        patient_of = patient_numbers([notes.cases[name] for name in notes.of_cases])
        means, deviations = Means(patient_of), {}
        for case, note in notes.of_cases.items():
            means.add(note["scores"], case)
        if any("errors" in note for note in notes.of_cases.values()):
            deviations = self._add_surfaces(notes, means)
        summary = means.summary() | deviations | rank_cases([note["scores"] for note in notes.of_cases.values()])
        notes.write_csv([*self.rows, *notes.failed_rows], self.output_dir / "scores.csv")
        notes.write_csv(_reliability_rows(notes.of_cases), self.output_dir / "reliability.csv", _RELIABILITY)
        held_out = {case: note for case, note in notes.of_cases.items() if case not in self.seen}
        limits = [note["accepted_up_to"] for note in held_out.values()]
        dices, patients = (
            [note["scores"]["verdict_dice"] for note in held_out.values()],
            list(map(patient_of.get, held_out)),
        )
        write_prices(price_of_accepting(limits, dices, patients), self.output_dir / "decisions.csv")
        header = {
            "format_version": FORMAT_VERSION,
            "cases": len(self.rows),
            "patients": len(set(patient_of.values())),
            "failed_cases": len(notes.errors),
        }
        if notes.num_pending:
            header["pending_cases"] = notes.num_pending
        header["calibrated"] = bool(self.rows) and all(note["calibrated"] for note in notes.of_cases.values())
        write_json(header | self.header | summary, self.output_dir / "summary.json")
        shown = [
            name
            for name in ("mean_dice", "error_auroc", "coverage_95", "spearman")
            if math.isfinite(summary.get(name, math.nan))
        ]
        figures = "".join(f"  {name} {summary[name]:.4f}" for name in shown)
        logger.info("%d case(s)%s. The tables are in %s.", len(self.rows), figures, self.output_dir)
        return summary

    def _add_surfaces(self, all_notes: Notes, means: "Means") -> dict[str, float]:
        """Add the means over vertices, contours and patients. Returns the contours' standard deviations."""
        notes, failed = all_notes.of_cases, patients_with_a_failed_stack(all_notes)
        calibrations = {case: SurfaceCalibration(**note["calibration"]) for case, note in notes.items()}
        slices = []
        for case, note in notes.items():
            errors = SurfaceErrors.from_plain(note["errors"])
            if note["gives_intervals"]:
                means.add(summarize_spread([errors], calibrations[case]), case, len(errors.squared_radii))
                for name, rows in errors.sizes.items():
                    means.add(summarize_sizes({name: rows}, calibrations[case]), case, len(rows))
            for row in errors.slices:
                means.add({f"{row['structure']}_{name}": row[name] for name in ("filled_dice", "rmse_mm")}, case)
                slices.append({"case": case, **row})
        fractions = ejection.ejection_fractions(
            (note["phase"] for case, note in notes.items() if case not in self.seen), failed
        )
        case_of = {note["phase"][0]: case for case, note in notes.items()}
        for name, fraction in fractions.items():
            sizes = {ejection.NAME: np.array([fraction])}
            means.add(summarize_sizes(sizes, calibrations[case_of[name]]), case_of[name])
        if slices:
            all_notes.write_csv(slices, self.output_dir / "slices.csv")
        names = dict.fromkeys(f"{row['structure']}_{name}" for row in slices for name in ("filled_dice", "rmse_mm"))
        return {f"{name}_std": means.deviation(name) for name in names}


def _reliability_rows(notes: Mapping[str, Row]) -> list[Row]:
    return [
        dict(zip(_RELIABILITY, (case, kind, number, *sums), strict=True))
        for case, note in notes.items()
        for kind, bins in note["reliability"].items()
        for number, sums in enumerate(zip(*bins, strict=True), start=1)
        if sums[-1]
    ]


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
        """Each mean, with its 95% bootstrap interval as NAME_low and NAME_high, and its count as NAME_cases."""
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
    """How well their "confidence" orders the cases by their "mean_dice", if they have one."""
    confidences = [case["confidence"] for case in scores]
    if all(map(math.isnan, confidences)):
        return {}
    risks = [1 - case["mean_dice"] for case in scores]
    return summarize_ranking(confidences, risks) | {"ranked_cases": sum(not math.isnan(risk) for risk in risks)}

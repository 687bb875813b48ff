"""Scoring predictions against labels, on the input's grid."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import PathLike

from monai_uq.handlers.labelled import MARGIN, LabelledItem, onto_maps, true_classes
from monai_uq.handlers.ledger import CaseHandler
from monai_uq.io.tables import write_csv, write_json
from monai_uq.metrics import probabilities
from monai_uq.metrics.cumulative import FilteredDiceMetric
from monai_uq.metrics.error_detection import compute_error_auroc
from monai_uq.metrics.overlap import dice, mean_of_defined
from monai_uq.metrics.ranking import summarize_ranking

logger = logging.getLogger(__name__)


class SegmentationScores(CaseHandler):
    """Write each case's scores to ``scores.csv``, and their means to ``summary.json``.

    The evaluator's items need "case", "seg", "aleatoric" and "epistemic", and "label" as class indices.
    They are compared in world space, on the grid of the maps. With "prob" the probabilities are scored too, and
    with "row" the ranking and the intervals.

    Args:
        output_dir: folder of the two files.
        label_values: the values of "seg", background included.
    """

    def __init__(self, output_dir: PathLike, label_values: Iterable[int]) -> None:
        self.output_dir = Path(str(output_dir))
        self.label_values = np.array(sorted(label_values))
        self.rows: list[dict[str, Any]] = []

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        return [self.output_dir / "scores.csv", self.output_dir / "summary.json"]

    def _note(self, item: dict[str, Any]) -> dict[str, float]:
        variance = item["aleatoric"] + item["epistemic"]
        predicted = np.asarray(onto_maps(item["seg"], variance, item)[0])
        true = self.label_values[true_classes(item, variance, len(self.label_values))[0].numpy()]
        dices = {f"dice_{value}": dice(predicted == value, true == value) for value in self.label_values[1:]}
        auroc = compute_error_auroc(np.asarray(variance.sum(dim=0).cpu()), predicted, true, MARGIN)
        scores = {"mean_dice": mean_of_defined(dices.values()), **dices, "error_auroc": auroc}
        return scores | _score_uncertainty(LabelledItem(item)) if "prob" in item else scores

    def _write(self, entries: dict[str, Any], errors: dict[str, str], evaluator: Any) -> None:
        self.rows = [{"case": case, **scores} for case, scores in entries.items()]
        summary = summarize_scores(list(entries.values()))
        evaluator.state.metrics.update(summary)
        write_scores(self.rows, errors, summary, self.output_dir)


def summarize_scores(cases: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each score and, if the cases have a "confidence", how well it ranks them."""
    summary = {name: mean_of_defined(case[name] for case in cases) for name in (cases[0] if cases else ())}
    if "confidence" in summary:
        summary |= summarize_ranking([it["confidence"] for it in cases], [1 - it["mean_dice"] for it in cases])
    return summary


def write_scores(rows: list[dict[str, Any]], errors: dict[str, str], summary: dict[str, Any], folder: Path) -> None:
    write_csv([*rows, *({"case": case, "error": error} for case, error in errors.items())], folder / "scores.csv")
    header = {"format_version": 1, "cases": len(rows), "failed_cases": len(errors)}
    write_json(header | summary, folder / "summary.json")
    shown = ("mean_dice", "dice_", "error_auroc", "coverage_", "spearman")
    figures = "  ".join(f"{name} {value:.4f}" for name, value in summary.items() if name.startswith(shown))
    logger.info("%d case(s)  %s. The tables are in %s.", len(rows), figures, folder)


def _score_uncertainty(case: LabelledItem) -> dict[str, float]:
    near = (*case.near, case.activation)
    scores = {"brier": probabilities.brier_score(*near), "nll": probabilities.negative_log_likelihood(*near)}
    scores["ece"] = probabilities.expected_calibration_error(probabilities.reliability_bins(*near))
    filtered: Any = FilteredDiceMetric()([case.labels_and_doubt], [case.truth_near_foreground])
    scores["filtered_dice_score"] = filtered[0, 0].item()
    if "row" in case.item:
        scores["confidence"] = case.item["row"]["confidence"]
        for value, (volume, low, high, truth) in case.volumes.items():
            scores[f"volume_{value}_mean_error"] = abs(volume - truth)
            scores[f"volume_{value}_interval_coverage"] = float(low <= truth <= high)
            scores[f"volume_{value}_interval_width"] = high - low
    return scores

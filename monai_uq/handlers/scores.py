"""Scoring predictions against labels, on the input's grid."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Engine, Events
from monai.config import PathLike

from monai_uq.metrics.error_detection import compute_error_auroc
from monai_uq.metrics.overlap import dice, mean_of_defined
from monai_uq.tables import write_csv, write_json

logger = logging.getLogger(__name__)


class SegmentationScores:
    """Write ``scores.csv``, with each case's Dice and error-detection AUROC, and their means to ``summary.json``.

    The evaluator's items need "case", "seg", "aleatoric" and "epistemic", and "label" as class indices.

    Args:
        output_dir: folder of the two files.
        label_values: the values of "seg", background included.
    """

    def __init__(self, output_dir: PathLike, label_values: Iterable[int]) -> None:
        self.output_dir = Path(str(output_dir))
        self.label_values = np.array(sorted(label_values))
        self.rows: list[dict[str, Any]] = []

    def attach(self, evaluator: Engine) -> None:
        evaluator.add_event_handler(Events.STARTED, lambda: self.rows.clear())
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._score_batch)
        evaluator.add_event_handler(Events.COMPLETED, self._write)

    def _score_batch(self, evaluator: Any) -> None:
        for batch, output in zip(evaluator.state.batch, evaluator.state.output, strict=True):
            self.rows.append(self._score({**batch, **output}))

    def _score(self, item: Mapping[str, Any]) -> dict[str, Any]:
        predicted = np.asarray(item["seg"][0].cpu())
        true = self.label_values[np.asarray(item["label"][0].cpu())]
        total = np.asarray((item["aleatoric"] + item["epistemic"]).sum(dim=0).cpu())
        dices = {f"dice_{value}": dice(predicted == value, true == value) for value in self.label_values[1:]}
        return {
            "case": item["case"],
            "mean_dice": mean_of_defined(dices.values()),
            **dices,
            "error_auroc": compute_error_auroc(total, predicted, true),
        }

    def _write(self, evaluator: Engine) -> None:
        means = {name: mean_of_defined(row[name] for row in self.rows) for name in self.rows[0] if name != "case"}
        evaluator.state.metrics.update(means)
        write_csv(self.rows, self.output_dir / "scores.csv")
        write_json({"format_version": 1, "cases": len(self.rows), **means}, self.output_dir / "summary.json")
        figures = "  ".join(f"{name} {value:.4f}" for name, value in means.items())
        logger.info("%d case(s)  %s. The tables are in %s.", len(self.rows), figures, self.output_dir)

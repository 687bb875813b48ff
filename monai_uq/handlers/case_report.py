"""The ranked table and the review page of a run with voxel maps."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.config import PathLike
from monai.utils import str2bool

from monai_uq.base.errors import InputError
from monai_uq.handlers.labelled import LabelledItem
from monai_uq.handlers.ledger import CaseHandler
from monai_uq.metrics.probabilities import reliability_bins
from monai_uq.report.review import review_entry, review_paths, write_review
from monai_uq.transforms.measures import LABEL_KEY

logger = logging.getLogger(__name__)


class CaseReport(CaseHandler):
    """Write ``cases.csv``, ``report.html`` and any ``lesions.csv``.

    The evaluator's items need "case", "image", the maps and :class:`MeasureCased`. With "label", as class
    indices, the page also has the truth and the reliability and risk-coverage plots.

    Args:
        output_dir: folder of the files.
        labels: name of each label value.
        report_names: show the cases' names and errors on the page, which is then no longer fit to pass on.
    """

    def __init__(
        self, output_dir: PathLike, labels: Mapping[int, str] | None = None, report_names: bool = False
    ) -> None:
        self.output_dir = Path(str(output_dir))
        self.labels = {int(value): name for value, name in (labels or {}).items()}
        self.report_names = str2bool(str(report_names))

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        return [*review_paths(self.output_dir), self.output_dir / "lesions.csv"]

    def _note(self, item: dict[str, Any]) -> dict[str, Any]:
        if LABEL_KEY not in item:
            raise InputError("The report needs each case's measures. Add MeasureCased to the postprocessing.")
        outlines = item[LABEL_KEY].outlines()
        if item.get("label") is None:
            return review_entry(item, item["image"], outlines)
        case = LabelledItem(item)
        return review_entry(item, item["image"], outlines, case.truth) | {
            "dice": case.mean_dice,
            "true_volumes": [volume.truth for volume in case.volumes.values()],
            "reliability": reliability_bins(*case.near, case.activation).tolist(),
        }

    def _names(self, entries: dict[str, Any]) -> dict[int, str]:
        return self.labels

    def _write(self, entries: dict[str, Any], errors: dict[str, str], evaluator: Any) -> None:
        write_review(entries, errors, self._names(entries), self.output_dir, self.report_names)
        if not all(entry["row"]["calibrated"] for entry in entries.values()):
            logger.warning(
                "The intervals are uncalibrated, and may be far too narrow. To calibrate the weights, run "
                "inference.json followed by calibrate.json on 9 or more labelled cases."
            )

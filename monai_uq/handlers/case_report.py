"""The ranked table and the review page of a run with voxel maps."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.config import PathLike

from monai_uq.handlers.labelled import LabelledItem
from monai_uq.handlers.ledger import CaseHandler
from monai_uq.metrics.probabilities import has_binning, reliability_bins
from monai_uq.report.review import write_review
from monai_uq.transforms.measures import review_entry

logger = logging.getLogger(__name__)


class CaseReport(CaseHandler):
    """Write ``cases.csv``, ``report.html`` and any ``lesions.csv``.

    The evaluator's items need "case", "image", the maps and :class:`MeasureCased`. With "label", as class
    indices on the grid of the maps, the page also has the truth and the reliability and risk-coverage plots.

    Args:
        output_dir: folder of the files.
        labels: name of each label value.
    """

    def __init__(self, output_dir: PathLike, labels: Mapping[int, str] | None = None) -> None:
        self.output_dir = Path(str(output_dir))
        self.labels = {int(value): name for value, name in (labels or {}).items()}

    def _note(self, item: dict[str, Any]) -> dict[str, Any]:
        if item.get("label") is None:
            return review_entry(item, item["image"])
        case = LabelledItem(item)
        entry = review_entry(item, item["image"], case.truth)
        entry |= {"dice": case.mean_dice, "true_volumes": [it[3] for it in case.volumes.values()]}
        return entry | ({"reliability": reliability_bins(*case.near, case.activation).tolist()} if has_binning else {})

    def _names(self, entries: dict[str, Any]) -> dict[int, str]:
        return self.labels

    def _write(self, entries: dict[str, Any], errors: dict[str, str], evaluator: Any) -> None:
        write_review(entries, errors, self._names(entries), self.output_dir)
        if not all(entry["row"]["calibrated"] for entry in entries.values()):
            logger.warning(
                "The intervals are uncalibrated, and may be far too narrow. To calibrate the weights, run "
                "inference.json followed by calibrate.json on 9 or more labelled cases."
            )

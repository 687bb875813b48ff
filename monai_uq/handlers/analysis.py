"""The analyses of Kwon et al. (2018) at the end of an evaluation."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai.config import PathLike

from monai_uq.handlers.ledger import CaseHandler
from monai_uq.io.runs import MANIFEST, read_folder, read_run, write_manifest
from monai_uq.report.analysis import analysis_paths, write_analysis
from monai_uq.transforms.loading import LABEL_NAMES_KEY

logger = logging.getLogger(__name__)


class UncertaintyAnalysis(CaseHandler):
    """Record each case's image and label in ``evaluation.json``, and run :func:`write_analysis` into ``analysis/``.

    The evaluator's items need "case", and "image" and "label" as loaded from files.

    Args:
        output_dir: where ``SaveMapsd`` writes "seg", "aleatoric" and "epistemic".
        compare_with: the ``output_dir`` of an earlier run, to show beside this one.
    """

    def __init__(self, output_dir: PathLike, compare_with: PathLike | None = None) -> None:
        self.output_dir = Path(str(output_dir)).resolve()
        # Read at once, so that a mistyped folder does not cost a whole evaluation.
        self.other_runs = (
            {} if compare_with is None else {Path(str(compare_with)).resolve().name: read_run(compare_with)}
        )

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        return [self.output_dir / MANIFEST, *analysis_paths(self.output_dir / "analysis", cases)]

    def _note(self, item: dict[str, Any]) -> dict[str, Any]:
        files = {key: str(Path(item[key].meta["filename_or_obj"]).absolute()) for key in ("image", "label")}
        return files | {"label_names": json.loads(item["label"].meta.get(LABEL_NAMES_KEY, "null"))}

    def _write(self, entries: dict[str, Any], errors: dict[str, str], evaluator: Any) -> None:
        write_manifest(self.output_dir, [{"case": case, **files} for case, files in entries.items()])
        if entries:
            runs = {"this run": read_folder(self.output_dir), **self.other_runs}
            logger.info("The analysis is in %s.", write_analysis(runs, self.output_dir / "analysis"))

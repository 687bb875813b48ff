"""The list of an evaluation's maps, and the stroke paper's analyses of them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from monai.config import PathLike

from monai_uq.assessment.result import CaseResult
from monai_uq.cases.case import Case
from monai_uq.prediction.prediction import VARIANCES
from monai_uq.report.analysis import analysis_paths, write_analysis
from monai_uq.runs.maps import MANIFEST, read_folder, read_run, write_manifest
from monai_uq.workflow.tables import Notes, Table

logger = logging.getLogger(__name__)

# The names of a case's label values, or None if it lacks one of the two variance maps.
LabelNames = dict[int, str] | None


class AnalysisTable(Table[LabelNames]):
    """Writes ``evaluation.json``, which lists each case's image and label, and with ``analyses`` ``analysis/``.

    Args:
        compare_with: the ``output_dir`` of an earlier run, to show beside this one.
    """

    name = "analysis"

    def __init__(self, output_dir: Path, compare_with: PathLike | None = None, analyses: bool = True) -> None:
        self.output_dir, self.analyses = output_dir.resolve(), analyses
        # Read at once, so that a mistyped folder does not cost a whole evaluation.
        self.other_runs = {Path(str(compare_with)).resolve().name: read_run(compare_with)} if compare_with else {}

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        analyses = analysis_paths(self.output_dir / "analysis", cases) if self.analyses else []
        return [self.output_dir / MANIFEST, *analyses]

    def note(self, result: CaseResult) -> LabelNames:
        has_both = all(result.map(name) is not None for name in VARIANCES)
        return {0: "background", **result.prediction.names} if has_both else None

    def write(self, notes: Notes[LabelNames]) -> dict[str, float]:
        listed = [
            {"case": case, "label_names": names, **_image_and_label(notes.cases[case])}
            for case, names in notes.of_cases.items()
            # The analysis reads the scans again, which it cannot do with one in memory.
            if names and notes.cases[case].images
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
    return {key: str(path.absolute()) for key, path in files.items()}

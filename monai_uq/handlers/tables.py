"""The workflow's tables as handlers of any MONAI evaluator. Its decollated items need a name under "case"."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monai.config import PathLike
from torch import nn

from monai_uq.base.processes import gather, rank
from monai_uq.base.settings import is_on
from monai_uq.inferers.network_state import as_members
from monai_uq.io.writer import require_free
from monai_uq.prediction.surface import shell_names
from monai_uq.training.weights import ModelSpec
from monai_uq.transforms.items import result_of
from monai_uq.uncertainty.conformal import CONFIDENCE, INTERVAL_LEVEL
from monai_uq.workflow.calibration_table import CalibrationTable
from monai_uq.workflow.result import CaseResult, Row
from monai_uq.workflow.score_table import ScoreTable
from monai_uq.workflow.surface_result import SurfaceCaseResult, figure_paths
from monai_uq.workflow.tables import AnalysisTable, Ledger, ReviewTable, Table, write_tables


class TableHandler:
    """Feeds a table from an evaluator. A :class:`BatchEvaluator` takes the table into its own loop instead."""

    def __init__(self, table: Table, labels: Mapping[int, str] | Iterable[int] | None = None) -> None:
        self.table = table
        self.labels = {int(value): name for value, name in labels.items()} if isinstance(labels, Mapping) else labels
        self._ledger: Ledger = {}

    @property
    def rows(self) -> list[Row]:
        """Those of its table, once that is written."""
        return getattr(self.table, "rows", [])

    def attach(self, evaluator: Any) -> None:
        if hasattr(evaluator, "table_handlers"):
            evaluator.table_handlers.append(self)
            return
        evaluator.add_event_handler(Events.STARTED, self._start)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, self._note_batch)
        evaluator.add_event_handler(Events.COMPLETED, self._finish)

    def prepare(self, evaluator: Engine) -> None:
        """Before the run."""

    def see(self, result: CaseResult) -> None:
        """Each case, before any table notes it."""

    def _start(self, evaluator: Any) -> None:
        self.prepare(evaluator)
        require_free(self.table.planned_tables([]))
        self.table.check(_cases_of(evaluator))
        self._ledger.clear()

    def _note_batch(self, evaluator: Any) -> None:
        for batch, output in zip(evaluator.state.batch, evaluator.state.output, strict=True):
            item = {**batch, **output}
            result = result_of(item, self.labels)
            self.see(result)
            self._ledger[item["case"]] = {self.table.name: self.table.note(result)}

    def _finish(self, evaluator: Any) -> None:
        ledger = {case: notes for part in gather(self._ledger) for case, notes in part.items()}
        if rank() == 0:
            evaluator.state.metrics.update(write_tables([self.table], ledger, _cases_of(evaluator)))


class CaseReport(TableHandler):
    """Write ``cases.csv``, ``structures.csv``, ``report.html`` and any ``lesions.csv``.

    The items need "image" and the maps. With "label", as class indices, the page also has the truth and the
    reliability and risk-coverage plots.

    Args:
        output_dir: folder of the files.
        labels: name of each label value.
        report_names: show the cases' names and errors on the page, which is then no longer fit to pass on.
    """

    def __init__(
        self, output_dir: PathLike, labels: Mapping[int, str] | None = None, report_names: bool = False
    ) -> None:
        super().__init__(ReviewTable(output_dir, report_names))
        self.names = {int(value): name for value, name in (labels or {}).items() if int(value)}

    def see(self, result: CaseResult) -> None:
        result.prediction.names |= self.names


class SurfaceReport(CaseReport):
    """As :class:`CaseReport`, of items from :class:`PlaceSurfaced`. It draws each, unless ``figures`` is False."""

    def __init__(
        self,
        output_dir: PathLike,
        figures: bool = True,
        labels: Mapping[int, str] | None = None,
        report_names: bool = False,
    ) -> None:
        super().__init__(output_dir, labels, report_names)
        self.output_dir, self.figures = Path(str(output_dir)), is_on(figures)

    def planned_files(self, case: str) -> list[Path]:
        return figure_paths(self.output_dir, case) if self.figures else []

    def see(self, result: CaseResult) -> None:
        assert isinstance(result, SurfaceCaseResult)
        result.prediction.names = shell_names(result.surface.structures, self.names)
        if self.figures:
            result.write_figure(self.output_dir, result.case["case"])


class SegmentationScores(TableHandler):
    """Write each case's scores to ``scores.csv``, and their means to ``summary.json``.

    The items need the maps, and "label" as class indices. They are compared in world space, on the grid of the maps.

    Args:
        output_dir: folder of the two files.
        label_values: the values of "seg", background included.
    """

    def __init__(self, output_dir: PathLike, label_values: Iterable[int]) -> None:
        super().__init__(
            ScoreTable(output_dir), label_values if isinstance(label_values, Mapping) else list(label_values)
        )


class SurfaceScores(TableHandler):
    """Write ``scores.csv``, ``slices.csv`` and ``summary.json`` of labelled items from :class:`PlaceSurfaced`."""

    def __init__(self, output_dir: PathLike) -> None:
        super().__init__(ScoreTable(output_dir, with_slices=True))


class UncertaintyAnalysis(TableHandler):
    """Record each case's image and label in ``evaluation.json``, and run :func:`write_analysis` into ``analysis/``.

    Args:
        output_dir: where ``SaveMapsd`` writes "seg", "aleatoric" and "epistemic".
        compare_with: the ``output_dir`` of an earlier run, to show beside this one.
    """

    def __init__(self, output_dir: PathLike, compare_with: PathLike | None = None) -> None:
        super().__init__(AnalysisTable(output_dir, compare_with))


class SegmentationCalibrator(TableHandler):
    """Calibrate on uncalibrated items with a "label", and write ``calibration.json`` and a ``model.pt`` that has it.

    Args:
        output_dir: must not hold a ``model.pt`` yet. An ensemble gets none.
        spec: of the evaluator's network. Its training and validation cases are refused.
        level: the share of true volumes that the intervals are to hold. Too few patients for it are refused.
        confidence: with which this one calibration reaches the level.
    """

    table: CalibrationTable

    def __init__(
        self,
        output_dir: PathLike,
        spec: ModelSpec,
        level: float | None = INTERVAL_LEVEL,
        confidence: float = CONFIDENCE,
    ) -> None:
        super().__init__(CalibrationTable(output_dir, level, spec.split, confidence=confidence))
        self.spec = spec

    def prepare(self, evaluator: Any) -> None:
        self.table.network = evaluator.network
        if not isinstance(evaluator.network, nn.ModuleList):
            self.table.weights = as_members(evaluator.network)[0], self.spec


class SurfaceCalibrator(SegmentationCalibrator):
    """The same for items from :class:`PlaceSurfaced`. With no ``level``, few cases calibrate the vertices alone."""

    def __init__(
        self, output_dir: PathLike, spec: ModelSpec, level: float | None = None, confidence: float = CONFIDENCE
    ) -> None:
        super().__init__(output_dir, spec, level, confidence)


def _cases_of(evaluator: Any) -> list[Any]:
    cases = getattr(getattr(evaluator.data_loader, "dataset", None), "data", ())
    return [case for case in cases if isinstance(case, Mapping) and "case" in case]

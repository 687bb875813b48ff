"""The three things that are done with a model, each as its runner and its tables."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from monai.config import PathLike

from monai_uq.base.errors import InputError
from monai_uq.base.settings import digest
from monai_uq.calibration.acceptance import PATIENTS_NEEDED
from monai_uq.calibration.document import Calibration
from monai_uq.calibration.faults import NUM_COPIES
from monai_uq.calibration.margins import MARGIN_SHARE
from monai_uq.cases.case import Case
from monai_uq.cases.patients import group_by_patient
from monai_uq.inferers.network_state import as_members
from monai_uq.models.bundled import BundledModel
from monai_uq.models.model import Model
from monai_uq.training.splits import sections_by_patient
from monai_uq.uncertainty.conformal import CONFIDENCE, INTERVAL_LEVEL
from monai_uq.workflow.batch import Batch
from monai_uq.workflow.calibration_table import CalibrationTable
from monai_uq.workflow.exports import exports_of
from monai_uq.workflow.result import SURFACE_TOLERANCE
from monai_uq.workflow.runner import CalibrationRunner, CaseRunner, read_calibration_for
from monai_uq.workflow.score_table import ScoreTable
from monai_uq.workflow.shares import Shard
from monai_uq.workflow.tables import AnalysisTable, ReviewTable, Table

logger = logging.getLogger(__name__)


class Task:
    """A runner, and the tables that are written of its results.

    Attributes:
        inputs: files that it reads, beside those of the cases.
    """

    def __init__(self, runner: CaseRunner, tables: list[Table], output_dir: Path, inputs: Sequence[Path] = ()) -> None:
        self.runner, self.tables, self.output_dir, self.inputs = runner, tables, output_dir, list(inputs)
        self.model = runner.model
        self.model.check_output_dir(output_dir)

    def select(self, cases: Sequence[Case]) -> list[Case]:
        """Those of the cases that it takes."""
        return list(cases)

    def batch(
        self,
        cases: Sequence[Case],
        load: Callable[[int], Any],
        resume: bool,
        num_workers: int,
        shard: Shard | None = None,
    ) -> Batch:
        logger.info("Model: %s.", self.model.description)
        keeps_apart = self.runner.output_dir is None
        return Batch(
            cases,
            load,
            self.output_dir,
            self.tables,
            [self.runner],
            # We cannot tell whether a function of the user's own has changed.
            resume and not self.model.measuring.measures,
            num_workers,
            shard,
            self.inputs,
            keeps_apart,
        )

    def settings(self) -> dict[str, Any]:
        """All that decides what is written and noted of a case, as JSON values."""
        calibration = None
        if self.runner.calibration:
            fit = self.runner.calibration.fit
            calibration = asdict(fit) | {"verdicts": digest(fit.verdicts)}
        own = {"tables": [table.name for table in self.tables], "surface_tolerance": self.runner.surface_tolerance}
        return self.model.calibration_key() | self.model.settings() | own | {"calibration": calibration}


class PredictTask(Task):
    """Write each case's label and maps, then ``cases.csv``, ``structures.csv`` and ``report.html``.

    Args:
        calibration: a ``calibration.json``. By default the one that the weights carry, if any.
        report_names: show the cases' names on the page, which is then no longer fit to pass on.
        formats: "dicom" and "slicer" are written beside the NIfTI maps.
    """

    def __init__(
        self,
        model: Model,
        output_dir: PathLike,
        calibration: PathLike | None = None,
        report_names: bool = False,
        formats: str | Sequence[str] = (),
    ) -> None:
        folder = Path(str(output_dir)).expanduser()
        chosen: Calibration | None = model.calibration
        if calibration is not None:
            chosen = read_calibration_for(calibration, model.calibration_key())
        _require_abilities(model, chosen, calibration or "The calibration in the weights")
        self.review = ReviewTable(folder, report_names, model.measuring.lesions)
        inputs = [] if calibration is None else [Path(calibration)]
        self.exports = exports_of(formats)
        super().__init__(
            CaseRunner(model, chosen, folder, exports=self.exports.values()), [self.review], folder, inputs
        )

    def select(self, cases: Sequence[Case]) -> list[Case]:
        for export in self.exports.values():
            export.check(cases)
        return list(cases)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"formats": ["nifti", *self.exports]}


class EvaluateTask(PredictTask):
    """As :class:`PredictTask`, with each case's scores against its label in ``scores.csv`` and ``summary.json``.

    Args:
        surface_tolerance: of the surface Dice, in mm.
        analyses: also write the stroke paper's tables and figures to ``analysis/``.
        compare_with: the ``output_dir`` of an earlier run, to show beside this one in them.
    """

    def __init__(
        self,
        model: Model,
        output_dir: PathLike,
        calibration: PathLike | None = None,
        report_names: bool = False,
        surface_tolerance: float = SURFACE_TOLERANCE,
        analyses: bool = False,
        compare_with: PathLike | None = None,
        formats: str | Sequence[str] = (),
    ) -> None:
        super().__init__(model, output_dir, calibration, report_names, formats)
        if not surface_tolerance >= 0:
            raise InputError(f"surface_tolerance is {surface_tolerance!r}, but must be a distance in mm, such as 2.")
        self.runner.surface_tolerance = surface_tolerance
        self.scores = ScoreTable(self.output_dir, with_slices=model.predicts_surfaces)
        self.tables.append(self.scores)
        if not model.predicts_surfaces:
            self.tables.append(AnalysisTable(self.output_dir, compare_with, analyses))

    def select(self, cases: Sequence[Case]) -> list[Case]:
        """Leave out the patients who made the calibration, unless there are no others.

        Its promises hold on them by construction, and on training cases nearly so. Neither get a figure for those.
        """
        calibration, used = self.runner.calibration, set[str]()
        if calibration:
            known = {*sections_by_patient(cases, {"calibration": calibration.cases})} if calibration.cases else set()
            known |= calibration.patients.recognised(cases)
            for patient in group_by_patient(cases) if known else ():
                names = {case.name for case in patient}
                used |= names if names & known else set()
        others = [case for case in cases if case.name not in used]
        if used and others:
            logger.info("%d case(s) are left out, since their patients made the calibration.", len(used))
        cases = others or cases
        if calibration:
            sections = sections_by_patient(cases, self.model.split) if self.model.split else {}
            seen = {name for name, section in sections.items() if section in ("training", "validation", "calibration")}
            self.scores.seen = {case.name for case in cases} & (used | seen)
        if self.scores.seen:
            logger.warning(
                "%d case(s) are of patients who made the calibration or the weights, so no figure for a guarantee "
                "counts them. If they are other people with the same IDs, give them others in a list's patient column.",
                len(self.scores.seen),
            )
            self.scores.header["calibration_cases"] = len(self.scores.seen)
        return super().select(cases)


class CalibrateTask(Task):
    """Fit a temperature or a surface's regions, conformal intervals and verdicts, and write ``calibration.json``.

    Args:
        level: the share of true sizes that the intervals are to hold. Too few patients for it are refused.
            None is 90%, and with too few patients calibrates a surface's vertices alone.
        saves_weights: for one network of a bundle of ours, also write a ``model.pt`` that carries the calibration.
        confidence: with which this one calibration reaches the level.
        num_copies: the degraded copies of each scan that shape the curve of the expected Dice.
        margin_share: of a structure's voxels that its margins are to hold.
    """

    def __init__(
        self,
        model: Model,
        output_dir: PathLike,
        level: float | None = INTERVAL_LEVEL,
        saves_weights: bool = False,
        confidence: float = CONFIDENCE,
        num_copies: int = NUM_COPIES,
        margin_share: float = MARGIN_SHARE,
    ) -> None:
        folder, weights = Path(str(output_dir)).expanduser(), None
        if saves_weights and isinstance(model, BundledModel) and len(as_members(model.network)) == 1:
            weights = as_members(model.network)[0], model.spec
        self.fit = CalibrationTable(folder, level, model.split, model.predictions, weights, confidence, margin_share)
        self.num_copies = num_copies
        super().__init__(CalibrationRunner(model, num_copies), [self.fit], folder)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"num_copies": self.num_copies, "margin_share": self.fit.margin_share}


def _require_abilities(model: Model, calibration: Calibration | None, source: PathLike) -> None:
    """Refuse, before any work, what the model or its calibration cannot give."""
    asked = model.measuring
    if asked.num_outlines and not model.shows_doubt:
        raise InputError(
            "One hard mask does not say what else the outline might be. Give probabilities or several members, or "
            "leave out num_outlines."
        )
    if asked.margins and not (calibration and calibration.fit.margins.get("depths")):
        raise InputError("Margins need a calibration that has them. Run monai-uq calibrate, or leave out margins.")
    num_patients = calibration.fit.verdicts.get("num_patients") if calibration else None
    if asked.min_dice is not None and num_patients and num_patients < PATIENTS_NEEDED:
        raise InputError(
            f"{source}: has {num_patients} patients, but the guarantee of min_dice needs {PATIENTS_NEEDED}. Calibrate "
            f"with {PATIENTS_NEEDED - num_patients} more, or leave out min_dice."
        )

"""The three things that are done with a model, each as its assessor, its writer and its tables."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from monai.config import PathLike
from torch import nn

from monai_uq.assessment.assess import Assessor
from monai_uq.assessment.result import CaseResult
from monai_uq.base.settings import digest
from monai_uq.calibration.calibration import Calibration
from monai_uq.calibration.degrading import NUM_COPIES
from monai_uq.calibration.fit import MARGIN_SHARE
from monai_uq.cases.case import Case
from monai_uq.cases.patients import group_by_patient, log_patients
from monai_uq.inferers.network_state import as_members
from monai_uq.models.bundled import BundledModel
from monai_uq.models.model import Model, Scan
from monai_uq.training.splits import sections_by_patient
from monai_uq.training.weights import Folds
from monai_uq.uncertainty import changes
from monai_uq.uncertainty.conformal import CONFIDENCE, INTERVAL_LEVEL
from monai_uq.workflow.analysis_table import AnalysisTable
from monai_uq.workflow.batch import Batch
from monai_uq.workflow.calibration_table import CalibrationTable
from monai_uq.workflow.case_writer import CaseWriter
from monai_uq.workflow.drawn_cases import caveats_of, without_chosen
from monai_uq.workflow.exports import exports_of
from monai_uq.workflow.lesion_tables import log_lesion_price
from monai_uq.workflow.review_table import ReviewTable
from monai_uq.workflow.score_table import ScoreTable
from monai_uq.workflow.shares import Shard
from monai_uq.workflow.tables import Table

logger = logging.getLogger(__name__)


class Task:
    """Assesses each case, and has the tables that are written of the results.

    Attributes:
        writers: of each case's own files. There is one, or none.
        inputs: files that it reads, beside those of the cases.
        shortcoming: what the selected cases are too few for, as a sentence, or nothing.
    """

    def __init__(self, assessor: Assessor, tables: list[Table], output_dir: Path) -> None:
        self.assessor, self.model, self.tables, self.output_dir = assessor, assessor.model, tables, output_dir
        self.writers: list[CaseWriter] = []
        self.inputs: list[Path] = []
        self.shortcoming = ""
        self.model.check_output_dir(output_dir)

    def run(self, scan: Scan) -> CaseResult:
        result = self.assessor.assess(scan)
        for writer in self.writers:
            writer.write(result)
        return result

    def select(self, cases: Sequence[Case]) -> list[Case]:
        """Return those of the cases that it takes."""
        return list(cases)

    def batch(
        self,
        cases: Sequence[Case],
        load: Callable[[Case], Scan],
        predict: Callable[[Scan], CaseResult | None],
        resume: bool,
        shard: Shard | None = None,
    ) -> Batch[Scan]:
        logger.info("Model: %s.", self.model.description)
        # We cannot tell whether a function of the user's own has changed.
        resume = resume and not self.assessor.options.measures
        return Batch(
            cases,
            load,
            predict,
            self.output_dir,
            self.tables,
            self.writers,
            resume,
            shard,
            self.inputs,
            not self.writers,
        )

    def settings(self) -> dict[str, object]:
        """Return all that decides what is written and noted of a case, as JSON values."""
        calibration, options = self.assessor.calibration, self.assessor.options
        own = {
            "tables": [table.name for table in self.tables],
            "measuring": repr(options),
            "surface_tolerance": options.surface_tolerance,
        }
        recorded = calibration and {
            "checksum": digest(calibration.to_stored()),
            "interval_level": calibration.guarantee.level,
            "interval_factors": {
                changes.PREFIX + region: factor for region, factor in calibration.changes.factors.items()
            },
        }
        return self.model.calibration_key() | self.model.settings() | own | {"calibration": recorded}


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
        calibration: Calibration | PathLike | None = None,
        report_names: bool = False,
        formats: str | Sequence[str] = (),
    ) -> None:
        folder = Path(str(output_dir)).expanduser()
        with_lesions = model.options.lesions and not model.predicts_surfaces
        self.review, self.exports = ReviewTable(folder, report_names, with_lesions, model.channels), exports_of(formats)
        super().__init__(Assessor.of(model, calibration), [self.review], folder)
        self.writers = [CaseWriter(self.assessor, folder, self.exports.values())]
        self.inputs = [] if isinstance(calibration, Calibration | None) else [Path(calibration)]

    def select(self, cases: Sequence[Case]) -> list[Case]:
        for export in self.exports.values():
            export.check(cases)
        calibration = self.assessor.calibration
        self.review.caveats = caveats_of(cases, calibration.num_began_as_outline if calibration else 0)
        for caveat in self.review.caveats:
            logger.warning("%s", caveat)
        if calibration and self.model.options.max_false_share:
            log_lesion_price(calibration.lesions, self.model.options.max_false_share)
        return list(cases)

    def settings(self) -> dict[str, object]:
        return super().settings() | {"formats": ["nifti", *self.exports]}


class EvaluateTask(PredictTask):
    """Do as :class:`PredictTask` does, and score each case against its label in ``scores.csv`` and ``summary.json``.

    Args:
        surface_tolerance: of the surface Dice, in mm. By default the model's own option.
        analyses: also write the stroke paper's tables and figures to ``analysis/``.
        compare_with: the ``output_dir`` of an earlier run, to show beside this one in them.
    """

    def __init__(
        self,
        model: Model,
        output_dir: PathLike,
        calibration: Calibration | PathLike | None = None,
        report_names: bool = False,
        surface_tolerance: float | None = None,
        analyses: bool = False,
        compare_with: PathLike | None = None,
        formats: str | Sequence[str] = (),
    ) -> None:
        super().__init__(
            model.asked_for(surface_tolerance=surface_tolerance), output_dir, calibration, report_names, formats
        )
        self.scores = ScoreTable(self.output_dir, model.predicts_surfaces, self.review.with_lesions)
        self.tables.append(self.scores)
        if not model.predicts_surfaces:
            self.tables.append(AnalysisTable(self.output_dir, compare_with, analyses))

    def select(self, cases: Sequence[Case]) -> list[Case]:
        """Leave out the patients who made the calibration, unless there are no others.

        Its promises hold on them by construction, and on training cases nearly so. Neither get a figure for those.
        """
        calibration, used = self.assessor.calibration, set[str]()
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
        return super().select(cases)


class CalibrateTask(Task):
    """Fit a temperature or a surface's regions, conformal intervals and verdicts, and write ``calibration.json``.

    Args:
        level: the share of true sizes that the intervals are to hold, or None for 90%. With too few patients for
            it, the calibration has all but the intervals, margins and bounds.
        saves_weights: for one weights file of our bundles, also write a ``model.pt`` that carries the calibration.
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
        if saves_weights and isinstance(model, BundledModel):
            network, *others = [model.network] if isinstance(model.network, Folds) else as_members(model.network)
            weights = (network, model.spec) if isinstance(network, nn.Module) and not others else None
        assessor = Assessor(model, None)
        self.fit = CalibrationTable(assessor, folder, level, confidence, num_copies, margin_share, weights)
        super().__init__(assessor, [self.fit], folder)

    def select(self, cases: Sequence[Case]) -> list[Case]:
        """Take all but those that a reader has chosen, and say before the first is predicted if they are too few."""
        cases = without_chosen(cases)
        # To find copies of one scan, all would have to be read here first. The calibration itself looks for them.
        patients = group_by_patient(cases, reads_scans=False)
        log_patients(patients)
        if shortage := self.fit.guarantee.shortage(len(patients)):
            self.shortcoming = f"The calibration will give no intervals. {shortage}"
            logger.warning("%s", self.shortcoming)
        return list(cases)

    def settings(self) -> dict[str, object]:
        return super().settings() | {"num_copies": self.fit.num_copies, "margin_share": self.fit.margin_share}

"""Calibrating on labelled cases that training never saw."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from monai_uq.assessment.assess import Assessor
from monai_uq.assessment.result import CaseResult
from monai_uq.base.errors import InputError
from monai_uq.calibration.acceptance import PATIENTS_NEEDED
from monai_uq.calibration.calibration import Calibration, CaseNotes, cohort_of
from monai_uq.calibration.familiarity import MIN_PATIENTS
from monai_uq.calibration.fit import Cohort, LabelledCase
from monai_uq.calibration.influence import influence_rows
from monai_uq.calibration.limits import Judged
from monai_uq.calibration.stored import FILE_NAME
from monai_uq.calibration.verdict_fit import VerdictFit
from monai_uq.cases.case import Case
from monai_uq.report.prices import write_prices
from monai_uq.runs.label_origin import began_as_outline, caveat_of_calibration
from monai_uq.training.members import as_members, moved_to, without_names
from monai_uq.training.splits import sections_by_patient
from monai_uq.training.weights import ModelSpec, save_weights
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL, Guarantee
from monai_uq.workflow.lesion_tables import write_lesion_prices
from monai_uq.workflow.tables import Notes, Table

logger = logging.getLogger(__name__)

CALIBRATION_PRICES, CALIBRATION_CASES = "calibration_decisions.csv", "calibration_cases.csv"
CALIBRATION_LESIONS = "calibration_lesions.csv"
_NAMED = 12


def check_calibration_options(num_copies: int, margin_share: float) -> None:
    if not (isinstance(num_copies, int) and num_copies >= 0):
        raise InputError(f"num_copies is {num_copies!r}, but must be a whole number from 0.")
    if not (isinstance(margin_share, int | float) and 0 < margin_share <= 1):
        raise InputError(f"margin_share is {margin_share!r}, but must lie between 0 and 1, such as 0.95.")


class CalibrationTable(Table[CaseNotes]):
    """Writes ``calibration.json``, its three tables and, given ``weights``, a ``model.pt`` that carries it.

    Args:
        assessor: of the model, without a calibration.
        level, confidence, num_copies, margin_share: as in ``CalibrateTask``.

    Attributes:
        calibration: once it is fitted.
    """

    name = "calibration"

    def __init__(
        self,
        assessor: Assessor,
        output_dir: Path,
        level: float | None,
        confidence: float,
        num_copies: int,
        margin_share: float,
        weights: tuple[nn.Module, ModelSpec] | None,
    ) -> None:
        check_calibration_options(num_copies, margin_share)
        self.assessor, self.num_copies, self.margin_share, self.weights = assessor, num_copies, margin_share, weights
        self.guarantee = Guarantee(INTERVAL_LEVEL if level is None else level, confidence)
        self.path, self.weights_path = output_dir / FILE_NAME, output_dir / "model.pt"
        self.prices_path, self.cases_path = output_dir / CALIBRATION_PRICES, output_dir / CALIBRATION_CASES
        self.lesions_path = output_dir / CALIBRATION_LESIONS
        self.calibration: Calibration | None = None

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        return [self.path, self.prices_path, self.cases_path, self.lesions_path]

    def check(self, cases: Sequence[Case]) -> None:
        if self.weights and self.weights_path.exists():
            raise InputError(
                f"{self.weights_path}: exists, and weights are never overwritten. Choose another --output_dir."
            )
        for name, section in sections_by_patient(cases, self.assessor.model.split).items():
            if section in ("training", "validation"):
                raise InputError(
                    f"{name}: is a {section} case of these weights, whose small errors would make every region too "
                    "small. Calibrate with --section calibration or test, or on other cases."
                )

    def note(self, result: CaseResult) -> CaseNotes:
        copies = self.assessor.degraded_examples(result, self.num_copies)
        return CaseNotes.of(
            LabelledCase(result.case, result.comparison, result.options, result.measured, copies, self.margin_share)
        )

    def write(self, notes: Notes[CaseNotes]) -> dict[str, float]:
        if notes.errors:
            # The cases that fail are seldom the easy ones.
            first = next(iter(notes.errors.values()))
            raise InputError(f"{first} Nothing is calibrated while {len(notes.errors)} case(s) fail.")
        if notes.num_pending:
            logger.info("The shard that finishes last will write %s.", self.path)
            return {}
        cases = list(notes.cases.values())
        self.check(cases)
        own, hashes = list(notes.of_cases.values()), without_names(as_members({"calibration": cases}))["calibration"]
        cohort = cohort_of(own, cases, self.guarantee)
        self.calibration = Calibration.fit(own, cohort, hashes, self.assessor.model.predictions)
        if count := sum(began_as_outline(case.labels) for case in cases):
            self.calibration = replace(self.calibration, num_began_as_outline=count)
            logger.warning("%s It holds only if their cases were drawn at random.", caveat_of_calibration(count))
        self.calibration.write(self.path)
        verdicts = self.calibration.verdicts
        judged = VerdictFit.own_cases([note.of_fit(VerdictFit) for note in own], cohort)
        self._tell_what_holds(self.calibration, cohort)
        self._write_cases(notes, judged, cohort, self.calibration)
        write_prices(verdicts.price_on(judged, self.guarantee), self.prices_path)
        write_lesion_prices(self.calibration.lesions, self.lesions_path)
        logger.info("The calibration is in %s. Pass that as --calibration.", self.path)
        if self.weights:
            network, spec = self.weights
            # Cases that calibrated the weights can no longer test them.
            split = moved_to("calibration", cases, spec.split)
            save_weights(
                network, replace(spec, calibration=self.calibration.for_weights(), split=split), self.weights_path
            )
            logger.info("%s has the weights with that calibration, for --checkpoint.", self.weights_path)
        return {}

    def _write_cases(
        self, notes: Notes[CaseNotes], judged: Sequence[Judged], cohort: Cohort, calibration: Calibration
    ) -> None:
        rows = influence_rows(list(notes.of_cases.values()), judged, cohort, calibration)
        notes.write_csv(rows, self.cases_path)
        num_unchanged = sum(row["dice"] == 1 for row in rows)
        if calibration.num_began_as_outline and 2 * num_unchanged > len(rows):
            logger.warning(
                "%d of the %d labels equal the model's outline, so the bounds show only what this reader would change, "
                "and an interval may have no width. To calibrate against the truth, correct small errors too.",
                *(num_unchanged, len(rows)),
            )
        outlying, setting = ([str(row["case"]) for row in rows if row[name]] for name in ("outlying_in", "sets_bounds"))
        if setting:
            logger.info(
                "The bounds are set by the errors of %s. %s lists every case.", _listed(setting), self.cases_path
            )
        if set(outlying) & set(setting):
            logger.warning(
                "The errors of %s are many times those of the other cases, and widen the bounds. Look at their labels, "
                "and calibrate again if you mend one. If the labels are right, keep the cases: the model does fail so.",
                _listed(outlying),
            )

    def _tell_what_holds(self, calibration: Calibration, cohort: Cohort) -> None:
        verdicts, guarantee, count = calibration.verdicts, self.guarantee, calibration.verdicts.num_patients
        if shortage := guarantee.shortage(count):
            logger.warning("This calibration gives no intervals, margins or Dice bounds. %s", shortage)
        elif not calibration.sizes.rules:
            logger.warning(
                "No structure was both found and labelled in %d patients whose prediction has not failed, and it has "
                "failed in %d case(s). For intervals, add patients, lower --level, or name fewer labels with "
                "--always_present.",
                guarantee.patients_needed,
                sum(cohort.have_failed),
            )
        else:
            logger.info(
                "From %d patients, the intervals hold at least %g%% of new cases like these, with a confidence of "
                "%g%%. They probably hold %.0f to %.0f%%.",
                count,
                100 * guarantee.level,
                100 * guarantee.confidence,
                *(100 * share for share in guarantee.likely_coverage(count)),
            )
        if verdicts.rivals and (errors := verdicts.rivals.errors):
            logger.info(
                "On patients that it was not fitted to, the expected Dice errs by %.3f. A constant errs by %.3f, and "
                "the shifted soft Dice by %.3f.",
                *(errors[name] for name in ("expected", "constant", "shifted")),
            )
        if count < MIN_PATIENTS:
            logger.warning("There is no familiarity and no expected Dice: those need %d patients.", MIN_PATIENTS)
        if count >= MIN_PATIENTS and verdicts.dice is None:
            logger.warning("No case will be accepted: single masks show no doubt from which to expect a Dice.")
        elif count < PATIENTS_NEEDED:
            logger.warning("No case will be accepted: a decision needs %d patients.", PATIENTS_NEEDED)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")

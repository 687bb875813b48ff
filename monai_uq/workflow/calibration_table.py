"""Calibrating on labelled cases that training never saw."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from monai.config import PathLike
from torch import nn

from monai_uq.base.errors import InputError
from monai_uq.base.headings import DATE_HEADINGS, EMPTY_CELLS, PART_HEADINGS, VISIT_HEADINGS, find_heading
from monai_uq.base.settings import digest
from monai_uq.calibration import change
from monai_uq.calibration.acceptance import PATIENTS_NEEDED
from monai_uq.calibration.dice import CASE, relative_losses
from monai_uq.calibration.document import FILE_NAME, Calibration, Fit
from monai_uq.calibration.examples import Example
from monai_uq.calibration.familiarity import MIN_PATIENTS
from monai_uq.calibration.influence import find_influences
from monai_uq.calibration.key import MODEL
from monai_uq.calibration.margins import MARGIN_SHARE, MarginFit
from monai_uq.calibration.patients import PatientTags
from monai_uq.calibration.segmentation import SegmentationCalibration
from monai_uq.calibration.surfaces import fit_surfaces
from monai_uq.calibration.verdict import VerdictFit
from monai_uq.cases.case import Case
from monai_uq.cases.names import visit_in
from monai_uq.cases.patients import group_by_patient, patient_numbers
from monai_uq.metrics.raters import pool_raters
from monai_uq.models.identity import network_checksum
from monai_uq.report.prices import write_prices
from monai_uq.training.members import Members, as_members, moved_to, without_names
from monai_uq.training.splits import sections_by_patient
from monai_uq.training.weights import ModelSpec, save_weights
from monai_uq.uncertainty.conformal import CONFIDENCE, INTERVAL_LEVEL, Guarantee
from monai_uq.workflow.margins import CaseMargins
from monai_uq.workflow.result import CaseResult, Row
from monai_uq.workflow.tables import Notes, Table

logger = logging.getLogger(__name__)

CALIBRATION_PRICES, CALIBRATION_CASES = "calibration_decisions.csv", "calibration_cases.csv"
_NAMED = 12


class CalibrationTable(Table):
    """``calibration.json``, ``calibration_decisions.csv`` and, given ``weights``, a calibrated ``model.pt``.

    Args:
        level: the share of true sizes that the intervals are to hold. Too few patients for it are refused. None is
            90%, and with too few patients calibrates a surface's vertices alone.
        split: its training and validation cases are refused.
        predictions: where they come from, for the record.
        confidence: with which this one calibration reaches the level.
        margin_share: of a structure's voxels that its margins are to hold.

    Attributes:
        calibration: once it is fitted.
        network: the one that predicts, for predictions that do not know it.
    """

    name = "calibration"

    def __init__(
        self,
        output_dir: PathLike,
        level: float | None,
        split: Members,
        predictions: str = "held out",
        weights: tuple[nn.Module, ModelSpec] | None = None,
        confidence: float = CONFIDENCE,
        margin_share: float = MARGIN_SHARE,
    ) -> None:
        if not (isinstance(margin_share, int | float) and 0 < margin_share <= 1):
            raise InputError(f"margin_share is {margin_share!r}, but must lie between 0 and 1, such as 0.95.")
        self.margin_share = margin_share
        self.guarantee = Guarantee(INTERVAL_LEVEL if level is None else level, confidence)
        self.prices_path = Path(str(output_dir)) / CALIBRATION_PRICES
        self.cases_path = Path(str(output_dir)) / CALIBRATION_CASES
        self.path, self.weights_path = (Path(str(output_dir)) / name for name in (FILE_NAME, "model.pt"))
        self.level, self.split, self.predictions, self.weights = level, split, predictions, weights
        self.calibration: Calibration | None = None
        self.network: Any = None

    def planned_tables(self, cases: Sequence[str]) -> list[Path]:
        return [self.path, self.prices_path, self.cases_path]

    def check(self, cases: Sequence[Case]) -> None:
        if self.weights and self.weights_path.exists():
            raise InputError(
                f"{self.weights_path}: exists, and weights are never overwritten. Choose another --output_dir."
            )
        for name, section in sections_by_patient(cases, self.split).items():
            if section in ("training", "validation"):
                raise InputError(
                    f"{name}: is a {section} case of these weights, whose small errors would make every region too "
                    "small. Calibrate with --section calibration or test, or on other cases."
                )
        if self.level is not None and cases:
            self.guarantee.require_patients(len(group_by_patient(cases)))

    def note(self, result: CaseResult) -> Row:
        if result.is_calibrated:
            raise InputError("These predictions are calibrated already. Give the postprocessing no calibration.")
        return result.calibration_note() | {
            "has_failed": False,
            "example": result.as_example().to_plain(),
            "sizes": result.sizes_beside_truth(result.unions_to_calibrate),
            "copies": [copy.to_plain() for copy in result.copies],
            "margins": CaseMargins.calibration_note(result.prediction, result.true_voxels, self.margin_share),
            "measures": pool_raters([result.measures.errors(truth) for truth in result.true_voxels]),
        }

    def write(self, notes: Notes) -> dict[str, Any]:
        if notes.errors:
            # The cases that fail are seldom the easy ones.
            first = next(iter(notes.errors.values()))
            raise InputError(f"{first} Nothing is calibrated while {len(notes.errors)} case(s) fail.")
        if notes.num_pending:
            logger.info("The shard that finishes last will write %s.", self.path)
            return {}
        cases = list(notes.cases.values())
        self.check(cases)
        hashes = without_names(as_members({"calibration": cases}))["calibration"]
        number_of = patient_numbers(cases)
        own, patients = list(notes.of_cases.values()), [number_of[name] for name in notes.of_cases]
        # The rule of what every scan holds is fitted too, and judges these cases as it will judge new ones.
        always_present = sorted(set.intersection(*(set(note["always_present"]) for note in own)))
        examples = [Example.from_plain(note["example"]).expecting(always_present) for note in own]
        copies = [Example.from_plain(copy).expecting(always_present) for note in own for copy in note["copies"]]
        own = [
            _without_errors(note) if case.evidence.has_failed else note
            for note, case in zip(own, examples, strict=True)
        ]
        verdicts = VerdictFit.fit(examples, patients, copies, self.guarantee)
        margins = MarginFit.fit([note["margins"] for note in own], patients, self.guarantee, self.margin_share)
        factors = self.guarantee.bounds([note["measures"] for note in own], patients)
        fit = replace(
            self._fit(own, patients), verdicts=verdicts.to_plain(), margins=asdict(margins), measure_factors=factors
        )
        if isinstance(fit, SegmentationCalibration):
            fit = replace(fit, always_present=always_present)
        fit = replace(fit, interval_factors=fit.interval_factors | self._change_factors(notes, own, patients))
        tags = PatientTags.of(cases, salt=digest(hashes)[:16])
        self.calibration = Calibration(fit, hashes, self.predictions, tags)
        self.calibration.write(self.path)
        self._tell_what_holds(verdicts)
        self._write_cases(notes, own, examples, fit, verdicts)
        write_prices(verdicts.price_on(examples, patients, self.guarantee), self.prices_path)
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
        self, notes: Notes, own: list[Row], examples: list[Example], fit: Fit, verdicts: VerdictFit
    ) -> None:
        errors = [
            {name: max(of_raters) for name, of_raters in note["size_errors"].items() if of_raters}
            | {_dice_name(name): loss for name, loss in relative_losses(example).items()}
            for note, example in zip(own, examples, strict=True)
        ]
        scale = math.sqrt(getattr(fit, "variance_scale", 1))
        bounds = {name: scale * bound for name, bound in fit.interval_factors.items() if name.startswith("volume_")}
        bounds |= (
            {_dice_name(name): bound for name, bound in verdicts.dice.error_factors.items()} if verdicts.dice else {}
        )
        rows = [
            {"case": name, "dice": example.dice, "soft_dice": example.evidence.soft_dice}
            | {"sets_bounds": " ".join(part.sets), "outlying_in": " ".join(part.outlying_in)}
            | {"reason": example.evidence.failure({})}
            | {f"volume_{label}_signed_error": size - true for label, (size, true) in note["sizes"].items()}
            for name, note, example, part in zip(
                notes.of_cases, own, examples, find_influences(errors, bounds), strict=True
            )
        ]
        rows.sort(key=lambda row: (not row["outlying_in"], not row["sets_bounds"], row["dice"]))
        notes.write_csv(rows, self.cases_path)
        outlying, setting = ([row["case"] for row in rows if row[name]] for name in ("outlying_in", "sets_bounds"))
        logger.info("The bounds are set by the errors of %s. %s lists every case.", _listed(setting), self.cases_path)
        if set(outlying) & set(setting):
            logger.warning(
                "%s err(s) many times more than the other cases, and so widen(s) every bound. Look at their labels, "
                "and calibrate again if you mend one. If the labels are right, keep the cases: the model does fail so.",
                _listed(outlying),
            )

    def _change_factors(self, notes: Notes, own: list[Row], patients: list[int]) -> dict[str, float]:
        """From the patients who have several visits, if they are enough."""
        cases, factors = [notes.cases[name] for name in notes.of_cases], {}
        series = [(patient, _cell(case, PART_HEADINGS)) for patient, case in zip(patients, cases, strict=True)]
        visits = [_cell(case, (*VISIT_HEADINGS, *DATE_HEADINGS)) or visit_in(case.name) for case in cases]
        pairs = change.pairs_within(series, visits)
        pairs = pairs[np.array(visits, dtype=object)[pairs].astype(bool).all(axis=1)]
        sizes = [{} if note["has_failed"] else note["sizes"] for note in own]
        for label in dict.fromkeys(label for own in sizes for label in own):
            predicted, true = np.array([own.get(label, [0, math.nan]) for own in sizes]).T[:, pairs]
            factors[change.PREFIX + label] = change.change_factor(
                predicted, np.diff(true)[:, 0], np.array(patients)[pairs[:, 0]], change.on_average(self.guarantee.level)
            )
        return {name: factor for name, factor in factors.items() if math.isfinite(factor)}

    def _tell_what_holds(self, verdicts: VerdictFit) -> None:
        count, guarantee = verdicts.num_patients, self.guarantee
        if count >= guarantee.patients_needed:
            logger.info(
                "From %d patients, the intervals hold at least %g%% of new cases like these, with a confidence of "
                "%g%%. They probably hold %.0f to %.0f%%.",
                count,
                100 * guarantee.level,
                100 * guarantee.confidence,
                *(100 * share for share in guarantee.likely_coverage(count)),
            )
        if count < MIN_PATIENTS:
            logger.warning("Unfamiliar scans cannot be told: that needs %d patients.", MIN_PATIENTS)
        if count >= guarantee.patients_needed and verdicts.acceptance is None:
            logger.warning("No case will be accepted: single masks show no doubt from which to expect a Dice.")
        elif count < PATIENTS_NEEDED:
            logger.warning("No case will be accepted: a decision needs %d patients.", PATIENTS_NEEDED)

    def _fit(self, notes: list[Row], patients: list[int]) -> Fit:
        fitter = fit_surfaces if "phase" in notes[0] else SegmentationCalibration.fit
        fit: Fit = fitter(notes, patients, self.guarantee)
        if isinstance(fit, SegmentationCalibration) and not fit.interval_factors:
            raise InputError(
                f"No structure was both found and labelled in {self.guarantee.patients_needed} patients whose "
                f"prediction has not failed, and it has failed in {sum(note['has_failed'] for note in notes)} case(s). "
                "Add patients, check the labels' values, or lower --level."
            )
        return fit if MODEL in fit.key else replace(fit, key=fit.key | {MODEL: network_checksum(self.network)})


def _without_errors(note: Row) -> Row:
    """A failed case gets no interval or margin, so its errors say nothing of those that do."""
    return note | {"has_failed": True, "size_errors": {}, "measures": {}, "margins": note["margins"] | {"depths": {}}}


def _dice_name(name: str) -> str:
    return "dice" if name == CASE else f"dice_{name}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "") or "no case"


def _cell(case: Case, headings: Sequence[str]) -> str:
    columns = case.columns
    text = columns.get(find_heading(columns, headings) or "", "").casefold()
    return "" if text in EMPTY_CELLS else text

"""A case's verdict: its expected Dice, its familiarity, and whether it must be reviewed."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from monai_uq.base.regions import Region
from monai_uq.calibration.acceptance import PATIENTS_NEEDED, Acceptance, price_of_accepting
from monai_uq.calibration.dice import CASE, DiceEstimator, relative_losses
from monai_uq.calibration.familiarity import MIN_PATIENTS, Familiarity, describe_group
from monai_uq.calibration.fit import Cohort, Example, Fit, LabelledCase
from monai_uq.calibration.order import ACCEPT, REVIEW
from monai_uq.prediction.evidence import UNION, Evidence
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.traits import Traits
from monai_uq.uncertainty.conformal import Guarantee

NO_CALIBRATION = "There is no calibration for this model and these settings."
_NO_DICE = math.nan, math.nan


@dataclass(frozen=True)
class Verdict:
    """Whether a case or a region must be reviewed, and how good it probably is.

    A figure that cannot honestly be given is NaN.

    Attributes:
        reason: why it must be reviewed. It is empty if it is accepted.
        is_void: whether the scan is unfamiliar or the prediction has failed, so that no promise holds for it.
        expected_dice, expected_dice_low: the estimate of its Dice, and a lower bound at the calibration's level.
        familiarity: the share of the calibration's patients whose scans are at least as strange.
        accepted_up_to: the highest ``min_dice`` at which it is accepted.
    """

    reason: str
    is_void: bool = False
    expected_dice: float = math.nan
    expected_dice_low: float = math.nan
    familiarity: float = math.nan
    accepted_up_to: float = math.nan
    _of_structures: Mapping[int, tuple[float, float]] = field(default_factory=dict, repr=False)

    @property
    def decision(self) -> str:
        """Either "accept" or "review"."""
        return REVIEW if self.reason else ACCEPT

    @property
    def dice_in_words(self) -> str:
        """Its expected Dice with any lower bound, or nothing if it has none."""
        bound = "" if math.isnan(self.expected_dice_low) else f" (lower bound {self.expected_dice_low:.2f})"
        return "" if math.isnan(self.expected_dice) else f"expected Dice {self.expected_dice:.2f}{bound}"

    def of_part(self, region: Region) -> "Verdict":
        """Return a case's verdict for one of its structures or lesions: the same decision, with their own Dice."""
        expected, low = self._of_structures.get(region.value, _NO_DICE) if region.kind == "structure" else _NO_DICE
        return replace(self, expected_dice=expected, expected_dice_low=low)

    def with_dice(self, of_structures: Mapping[int, tuple[float, float]], expected: float, low: float) -> "Verdict":
        """Return it with the expected Dice and its bound, of each structure by label value and of the whole."""
        return replace(self, expected_dice=expected, expected_dice_low=low, _of_structures=of_structures)


@dataclass(frozen=True)
class VerdictNote:
    """A real case, and its degraded copies."""

    example: Example
    copies: list[Example]


@dataclass(frozen=True)
class VerdictFit(Fit[VerdictNote]):
    """The part of a calibration that gives verdicts. A part of it is None if the cases or the model did not allow it.

    Attributes:
        num_patients: behind it. It is 0 for a calibration of version 0.1.0, which has no such part.
        always_present: the label values whose absence makes a case void. None is the prediction's own default.
        unions: the fit of each union of structures, by its id. It leaves the familiarity to the case.
    """

    num_patients: int = 0
    always_present: list[int] | None = None
    familiarity: Familiarity | None = None
    dice: DiceEstimator | None = None
    acceptance: Acceptance | None = None
    unions: dict[str, "VerdictFit"] = field(default_factory=dict)

    @staticmethod
    def note(labelled: LabelledCase) -> VerdictNote:
        return VerdictNote(labelled.as_example(), list(labelled.copies))

    @classmethod
    def fit(cls, notes: Sequence[VerdictNote], cohort: Cohort) -> Self:
        examples = [note.example.expecting(cohort.always_present) for note in notes]
        copies = [copy.expecting(cohort.always_present) for note in notes for copy in note.copies]
        patients, familiarity = cohort.patients, None
        if len(set(patients)) >= MIN_PATIENTS:
            familiarity = Familiarity.fit([case.traits for case in examples], patients)
            # An unfamiliar scan gets no expected Dice, so an unfamiliar copy has nothing to teach.
            copies = [copy for copy in copies if not familiarity.flags(copy.traits)]
        unions: dict[str, VerdictFit] = {}
        for union in dict.fromkeys(union for case in examples for union in case.unions):
            own = [index for index, case in enumerate(examples) if union in case.unions]
            unions[union] = cls._of_dice(
                [examples[index].unions[union] for index in own],
                [patients[index] for index in own],
                [copy.unions[union] for copy in copies if union in copy.unions],
                cohort.guarantee,
            )
        of_cases = cls._of_dice(examples, patients, copies, cohort.guarantee)
        return replace(of_cases, always_present=cohort.always_present, familiarity=familiarity, unions=unions)

    @classmethod
    def _of_dice(
        cls, examples: Sequence[Example], patients: Sequence[int], copies: Sequence[Example], guarantee: Guarantee
    ) -> Self:
        count = len(set(patients))
        if count < guarantee.patients_needed or not any(case.evidence.soft_dices for case in examples):
            return cls(count)
        dice = DiceEstimator.fit(examples, patients, copies, guarantee)
        return cls(count, dice=dice, acceptance=Acceptance.fit(examples, patients))

    @property
    def abilities(self) -> list[str]:
        """The names of the figures that it can give."""
        can_decide = self.acceptance and self.num_patients >= PATIENTS_NEEDED
        parts = {"familiarity": self.familiarity, "expected Dice": self.dice, "decision": can_decide}
        return [name for name, part in parts.items() if part]

    def expected_in(self, prediction: Prediction, stated: Collection[int] | None) -> Collection[int]:
        """Return the label values that a scan must hold.

        Its own always count beside those that the user has ``stated``, since its promises know nothing of the cases
        that it has set aside.
        """
        rules = [rule for rule in (stated, self.always_present) if rule is not None]
        return {value for rule in rules for value in rule} if rules else prediction.expected_by_default

    def judge(self, evidence: Evidence, traits: Traits, names: Mapping[int, str], min_dice: float | None) -> Verdict:
        """Return the verdict on a case whose structures have these ``names``."""
        p_value, unfamiliarity = math.nan, ""
        if self.familiarity:
            group, distance = self.familiarity.strangest(traits)
            p_value = self.familiarity.p_value(distance)
            if self.familiarity.is_unfamiliar(p_value):
                unfamiliarity = f"The scan is unlike those of the calibration in {describe_group(group, names)}."
        if self.familiarity and self.acceptance and self.acceptance.is_suspiciously_sure(evidence.soft_dice):
            unfamiliarity += " The model shows far less doubt than on any scan of the calibration."
        fault = f"{evidence.failure(names)} {unfamiliarity.strip()}".strip()
        verdict = Verdict(fault, bool(fault), familiarity=p_value)
        if self.dice and (evidence.soft_dices or evidence.missed):
            verdict = self._with_dice(verdict, self.dice, evidence, not unfamiliarity)
        return verdict if fault else replace(verdict, reason=self._why_review(verdict, evidence, names, min_dice))

    def judge_union(self, union: Region, min_dice: float | None) -> Verdict:
        """Return the verdict on a union in a case whose own verdict is not void."""
        evidence = Evidence.of_union(union)
        if union.id in self.unions:
            return self.unions[union.id].judge(evidence, {}, {UNION: union.name}, min_dice)
        unknown = "The calibration does not know this union. Calibrate with the same --unions."
        return Verdict(evidence.failure({}) or unknown, evidence.has_failed)

    def price_on(
        self, examples: Sequence[Example], patients: Sequence[int], guarantee: Guarantee
    ) -> list[dict[str, float]]:
        """Foretell what accepting will cost, from the cases of the fit. Each is judged as if its patient were new."""
        limits = np.full(len(examples), math.nan)
        if self.dice and self.acceptance and CASE in self.dice.error_factors:
            owners, losses = np.array(patients), np.array([relative_losses(case).get(CASE) for case in examples], float)
            has_loss, order = np.isfinite(losses), np.argsort([case.dice for case in examples])
            for patient in set(patients):
                # The patient's own errors are blanked, so that they set no bound, and the count stays as it is.
                factor = guarantee.bound((losses * (owners != patient))[has_loss], owners[has_loss].tolist())
                soft_dices = np.where(owners[order] == patient, -1, self.acceptance.soft_dices).tolist()
                of_others = replace(
                    self,
                    familiarity=None,
                    dice=replace(self.dice, error_factors={CASE: factor}),
                    acceptance=replace(self.acceptance, soft_dices=soft_dices),
                )
                for index in np.flatnonzero(owners == patient).tolist():
                    limits[index] = of_others.judge(examples[index].evidence, {}, {}, None).accepted_up_to
        if self.familiarity:
            limits[self.familiarity.flagged_cases(patients)] = math.nan
        return price_of_accepting(limits.tolist(), [case.dice for case in examples], patients)

    def _with_dice(self, verdict: Verdict, dice: DiceEstimator, evidence: Evidence, is_familiar: bool) -> Verdict:
        # The curves were learnt on familiar scans. Elsewhere the same doubt may mean a good result or a ruined one.
        expected = dice.expected(evidence) if is_familiar else dict.fromkeys(evidence.soft_dices, math.nan)

        def bound(soft_dice: float, figure: float, value: int | None = None) -> float:
            # To lower a lower bound keeps it valid. NumPy's minimum keeps a NaN.
            return math.nan if verdict.is_void else float(np.minimum(dice.lower_bound(soft_dice, value), figure))

        structures = dict.fromkeys(evidence.missed, (0.0, math.nan))
        structures |= {value: (own, bound(evidence.soft_dices[value], own, value)) for value, own in expected.items()}
        of_case = evidence.case_mean(expected)
        verdict = verdict.with_dice(structures, of_case, bound(evidence.soft_dice, of_case))
        if verdict.is_void or not self.acceptance or self.num_patients < PATIENTS_NEEDED:
            return verdict
        allowed = self.acceptance.highest_min_dice(evidence.soft_dice)
        return replace(verdict, accepted_up_to=float(np.minimum(verdict.expected_dice_low, allowed)))

    def _why_review(
        self, verdict: Verdict, evidence: Evidence, names: Mapping[int, str], min_dice: float | None
    ) -> str:
        if not evidence.soft_dices:
            return "One hard mask shows no doubt, so its Dice cannot be estimated."
        if not self.num_patients:
            return "The calibration is of version 0.1.0, and gives no verdicts. Calibrate again."
        unknown = [value for value in evidence.soft_dices if self.dice and value not in self.dice.known_values]
        if unknown:
            return f"The calibration has no labelled example of {names.get(unknown[0], f'label {unknown[0]}')}."
        if math.isnan(verdict.expected_dice_low):
            return "The calibration was made of hard masks or too few patients, so it gives no Dice."
        if self.num_patients < PATIENTS_NEEDED:
            return (
                f"A decision needs a calibration on {PATIENTS_NEEDED} patients, and this one has {self.num_patients}."
            )
        if min_dice is None:
            return "No min_dice was given, so nothing is accepted."
        return "" if verdict.accepted_up_to >= min_dice else f"Its Dice may be below {min_dice:g}."


def verdict_without_calibration(evidence: Evidence, names: Mapping[int, str]) -> Verdict:
    return Verdict(f"{evidence.failure(names)} {NO_CALIBRATION}".strip(), evidence.has_failed)

"""A case's verdict: its expected Dice, its familiarity, and whether it must be reviewed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from monai_uq.calibration.acceptance import PATIENTS_NEEDED, Acceptance, price_of_accepting
from monai_uq.calibration.dice import CASE, DiceEstimator, relative_losses
from monai_uq.calibration.examples import Example
from monai_uq.calibration.familiarity import MIN_PATIENTS, Familiarity, describe_group
from monai_uq.calibration.order import ACCEPT, REVIEW
from monai_uq.prediction.evidence import UNION, Evidence
from monai_uq.prediction.traits import Traits
from monai_uq.uncertainty.conformal import Guarantee

NO_CALIBRATION = "There is no calibration for this model and these settings."


@dataclass(frozen=True)
class Verdict:
    """A figure that cannot honestly be given is NaN, and the reason says why.

    Attributes:
        is_void: whether the scan is unfamiliar or the prediction has failed, so that no promise holds for it.
        accepted_up_to: the highest ``min_dice`` at which it is accepted.
        structures: the expected Dice of each, and its lower bound, by label value.
    """

    reason: str
    is_void: bool = False
    expected_dice: float = math.nan
    expected_dice_low: float = math.nan
    familiarity: float = math.nan
    accepted_up_to: float = math.nan
    structures: Mapping[int, tuple[float, float]] = field(default_factory=dict)

    @property
    def columns(self) -> dict[str, Any]:
        """Those of ``cases.csv``."""
        figures = ("expected_dice", "expected_dice_low", "familiarity", "accepted_up_to")
        decision = {"decision": REVIEW if self.reason else ACCEPT, "reason": self.reason}
        return {name: getattr(self, name) for name in figures} | decision

    def structure_columns(self, value: int) -> dict[str, float]:
        expected, low = self.structures.get(value, (math.nan, math.nan))
        return {"expected_dice": expected, "expected_dice_low": low}


@dataclass(frozen=True)
class VerdictFit:
    """The part of a calibration that gives verdicts. A part is None if the cases or the model did not allow it.

    Attributes:
        num_patients: behind it. 0 for a calibration of version 0.1.0, which has no such part.
        confidence: with which the calibration's intervals and bounds reach their level.
        unions: the fit of each union of structures, by its label. It leaves the familiarity to the case.
    """

    num_patients: int = 0
    confidence: float | None = None
    familiarity: Familiarity | None = None
    dice: DiceEstimator | None = None
    acceptance: Acceptance | None = None
    unions: dict[str, "VerdictFit"] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, examples: Sequence[Example], patients: Sequence[int], copies: Sequence[Example], guarantee: Guarantee
    ) -> "VerdictFit":
        """To real cases, with the number of each one's patient, and to any degraded copies of them."""
        count = len(set(patients))
        familiarity = Familiarity.fit([case.traits for case in examples], patients) if count >= MIN_PATIENTS else None
        if familiarity:
            # An unfamiliar scan gets no expected Dice, so an unfamiliar copy has nothing to teach.
            copies = [copy for copy in copies if not familiarity.flags(copy.traits)]
        unions = {}
        for label in dict.fromkeys(label for case in examples for label in case.unions):
            own = [index for index, case in enumerate(examples) if label in case.unions]
            unions[label] = cls._fit_dice(
                [examples[index].unions[label] for index in own],
                [patients[index] for index in own],
                [copy.unions[label] for copy in copies if label in copy.unions],
                guarantee,
            )
        return replace(cls._fit_dice(examples, patients, copies, guarantee, familiarity), unions=unions)

    @classmethod
    def _fit_dice(
        cls,
        examples: Sequence[Example],
        patients: Sequence[int],
        copies: Sequence[Example],
        guarantee: Guarantee,
        familiarity: Familiarity | None = None,
    ) -> "VerdictFit":
        count = len(set(patients))
        has_doubt = any(case.evidence.soft_dices for case in examples) and count >= guarantee.patients_needed
        dice = DiceEstimator.fit(examples, patients, copies, guarantee) if has_doubt else None
        acceptance = Acceptance.fit(examples, patients) if has_doubt else None
        return cls(count, guarantee.confidence, familiarity, dice, acceptance)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "VerdictFit":
        readers: dict[str, Callable[[Any], Any]] = {
            "familiarity": Familiarity.from_plain,
            "dice": lambda stored: DiceEstimator(
                {name: curve[:3] for name, curve in stored["curves"].items()},
                stored["known_values"],
                stored["error_factors"],
            ),
            "acceptance": lambda stored: Acceptance(**stored),
            "unions": lambda stored: {label: cls.from_plain(fit) for label, fit in stored.items()},
        }
        return cls(**dict(plain) | {name: read(plain[name]) for name, read in readers.items() if plain.get(name)})

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    def judge(self, evidence: Evidence, traits: Traits, names: Mapping[int, str], min_dice: float | None) -> Verdict:
        """``names`` are those of the structures."""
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

    def judge_union(self, label: str, name: str, evidence: Evidence, min_dice: float | None) -> Verdict:
        """Of a case whose own verdict is not void."""
        if label not in self.unions:
            return Verdict(evidence.failure({}) or "The calibration does not know this union.", evidence.has_failed)
        return self.unions[label].judge(evidence, {}, {UNION: name}, min_dice)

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
                for index in np.flatnonzero(owners == patient):
                    limits[index] = of_others.judge(examples[index].evidence, {}, {}, None).accepted_up_to
        if self.familiarity:
            limits[self.familiarity.flagged_cases(patients)] = math.nan
        return price_of_accepting(limits.tolist(), [case.dice for case in examples], patients)

    def _with_dice(self, verdict: Verdict, dice: DiceEstimator, evidence: Evidence, is_familiar: bool) -> Verdict:
        # The curves were learnt on familiar scans. Elsewhere the same doubt may mean a good result or a ruined one.
        expected = dice.expected(evidence) if is_familiar else dict.fromkeys(evidence.soft_dices, math.nan)
        of_case = evidence.case_mean(expected)
        structures = dict.fromkeys(evidence.missed, (0.0, math.nan))
        if verdict.is_void:
            structures |= {value: (figure, math.nan) for value, figure in expected.items()}
            return replace(verdict, expected_dice=of_case, structures=structures)
        # To lower a lower bound keeps it valid. NumPy's minimum keeps a NaN.
        for value, figure in expected.items():
            structures[value] = figure, float(np.minimum(dice.lower_bound(evidence.soft_dices[value], value), figure))
        low = float(np.minimum(dice.lower_bound(evidence.soft_dice), of_case))
        allowed = math.nan
        if self.acceptance and self.num_patients >= PATIENTS_NEEDED:
            allowed = self.acceptance.highest_min_dice(evidence.soft_dice)
        up_to = float(np.minimum(low, allowed))
        return replace(
            verdict, expected_dice=of_case, expected_dice_low=low, accepted_up_to=up_to, structures=structures
        )

    def _why_review(
        self, verdict: Verdict, evidence: Evidence, names: Mapping[int, str], min_dice: float | None
    ) -> str:
        if not evidence.soft_dices:
            return "One hard mask shows no doubt, so its Dice cannot be estimated."
        if not self.num_patients:
            return "The calibration is of version 0.1.0, and gives no verdicts. Calibrate again."
        unknown = [value for value, (expected, _) in verdict.structures.items() if math.isnan(expected)]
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

"""The part of a calibration that gives verdicts."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from typing_extensions import Self

from monai_uq.base.regions import Region
from monai_uq.calibration.acceptance import FEWEST_ALIKE, PATIENTS_NEEDED, price_of_accepting
from monai_uq.calibration.dice import DiceEstimator, Dices, Rivals, choose_estimator
from monai_uq.calibration.familiarity import MIN_PATIENTS, Familiarity, Strangeness, describe_group
from monai_uq.calibration.fit import CASE, Cohort, Example, Fit, LabelledCase
from monai_uq.calibration.limits import DiceLimits, Judged, is_found
from monai_uq.calibration.verdict import Verdict
from monai_uq.prediction.evidence import NOTHING_FOUND, UNION, Evidence, describe_miss, name_of
from monai_uq.prediction.prediction import Prediction
from monai_uq.prediction.traits import Traits
from monai_uq.uncertainty.conformal import Guarantee

_MAX_NAMED = 5


@dataclass(frozen=True)
class VerdictNote:
    """A real case, and its degraded copies."""

    example: Example
    copies: list[Example]


@dataclass(frozen=True)
class VerdictFit(Fit[VerdictNote]):
    """Gives a case and each of its structures an expected Dice, a familiarity and a decision.

    A part of it is None if the cases or the model did not allow it.

    Attributes:
        num_patients: behind it. It is 0 for a calibration of version 0.1.0, which has no such part.
        always_present: the label values whose absence is a failure. None is the prediction's own default.
        tolerates_misses: False if it has set aside each case that lacked any of those, as format 1 did.
        surest: the highest soft Dice among its cases.
        unions: the fit of each union of structures, by its id. It leaves the familiarity to the case.
    """

    num_patients: int = 0
    always_present: list[int] | None = None
    tolerates_misses: bool = False
    familiarity: Familiarity | None = None
    dice: DiceEstimator | None = None
    rivals: Rivals | None = None
    limits: DiceLimits = field(default_factory=DiceLimits)
    surest: float = 1.0
    unions: "dict[str, VerdictFit]" = field(default_factory=dict)

    @staticmethod
    def note(labelled: LabelledCase) -> VerdictNote:
        return VerdictNote(labelled.as_example(), list(labelled.copies))

    @classmethod
    def fit(cls, notes: Sequence[VerdictNote], cohort: Cohort) -> Self:
        (examples, copies), patients = _examples_and_copies(notes, cohort), cohort.patients
        unions: dict[str, VerdictFit] = {}
        for union in dict.fromkeys(union for case in examples for union in case.unions):
            own = [index for index, case in enumerate(examples) if union in case.unions]
            unions[union], _ = cls._of_dice(
                [examples[index].unions[union] for index in own],
                [patients[index] for index in own],
                [copy.unions[union] for copy in copies if union in copy.unions],
                cohort.guarantee,
            )
        fit, _ = cls._of_dice(examples, patients, copies, cohort.guarantee)
        if fit.num_patients >= MIN_PATIENTS:
            fit = replace(fit, familiarity=Familiarity.fit([case.traits for case in examples], patients))
        return replace(fit, always_present=cohort.always_present, tolerates_misses=True, unions=unions)

    @classmethod
    def _of_dice(
        cls, examples: Sequence[Example], patients: Sequence[int], copies: Sequence[Example], guarantee: Guarantee
    ) -> tuple[Self, list[Judged]]:
        count = len(set(patients))
        if count < MIN_PATIENTS or not any(case.evidence.shows_doubt for case in examples):
            return cls(count), [Judged(*pair, {}, {}) for pair in zip(examples, patients, strict=True)]
        dice, held_out, rivals = choose_estimator(examples, patients, copies)
        judged = [
            Judged(case, patient, expected, dice.expected(case.evidence))
            for case, patient, expected in zip(examples, patients, held_out, strict=True)
        ]
        surest = max((case.evidence.soft_dice for case in examples if case.evidence.soft_dices), default=1.0)
        return cls(count, dice=dice, rivals=rivals, limits=DiceLimits.fit(judged, guarantee), surest=surest), judged

    @classmethod
    def own_cases(cls, notes: Sequence[VerdictNote], cohort: Cohort) -> list[Judged]:
        """Return the cases of a calibration with the Dice that is expected of each."""
        examples, copies = _examples_and_copies(notes, cohort)
        return cls._of_dice(examples, cohort.patients, copies, cohort.guarantee)[1]

    @property
    def abilities(self) -> list[str]:
        """The names of the figures that it can give."""
        parts = {"familiarity": self.familiarity, "expected Dice": self.dice, "decision": self.limits.acceptances}
        return [name for name, part in parts.items() if part]

    def expected_in(self, prediction: Prediction, stated: Collection[int] | None) -> Collection[int]:
        """Return the label values that a scan must hold.

        Its own always count beside those that the user has ``stated``, since its promises know nothing of the cases
        that it has set aside.
        """
        rules = [rule for rule in (stated, self.always_present) if rule is not None]
        return {value for rule in rules for value in rule} if rules else prediction.expected_by_default

    def judge(
        self,
        evidence: Evidence,
        traits: Traits,
        names: Mapping[int, str],
        min_dice: float | None,
        min_dices: Mapping[int, float],
    ) -> Verdict:
        """Return the verdict on a case whose structures have these ``names``.

        Args:
            min_dice: the threshold of the case, and of each structure that has none in ``min_dices``.
        """
        strange = self.familiarity.strangeness(traits) if self.familiarity else Strangeness()
        expected = self.dice.expected(evidence) if self.dice else {}
        unfamiliar_in = strange.of_scan and describe_group(strange.of_scan, names)
        faults = [evidence.failure(names)]
        if unfamiliar_in:
            faults.append(f"The scan is unlike those of the calibration in {unfamiliar_in}.")
        # As copies of one member do.
        if is_too_sure := bool(self.familiarity) and 1 - evidence.soft_dice < (1 - self.surest) / 4:
            faults.append("The model shows far less doubt than on any scan of the calibration.")
        # The curves of format 1 fall too steeply at another site.
        if is_too_sure or (unfamiliar_in and (self.limits.by_soft_dice or not evidence.found)):
            expected = {}
        case = Verdict(
            " ".join(filter(None, faults)), any(faults), familiarity=strange.p_value, unfamiliar_in=unfamiliar_in
        )
        structures = {}
        for value in sorted((*evidence.found, *evidence.absent)):
            own = case if case.is_void else self._faults_of(value, case, evidence, strange, names)
            structures[value] = self._decided(
                own, str(value), expected, evidence, names, min_dices.get(value, min_dice)
            )
        case = self._decided(case, CASE, expected, evidence, names, min_dice)
        # The case's Dice is the mean of its structures', so it has no bound if one of those is unfamiliar.
        case = replace(case, expected_dice_low=math.nan) if strange.of_structures else case
        return _with_structures(case, structures, names, min_dices)

    def judge_union(self, union: Region, min_dice: float | None) -> Verdict:
        """Return the verdict on a union of which no part is void."""
        if union.id not in self.unions:
            return Verdict("The calibration does not know this union. Calibrate with the same --unions.")
        verdict = self.unions[union.id].judge(Evidence.of_union(union), {}, {UNION: union.name}, min_dice, {})
        return replace(verdict, structures={})

    def price_on(self, cases: Sequence[Judged], guarantee: Guarantee) -> list[dict[str, float]]:
        """Foretell what accepting will cost, from its :meth:`own_cases`. Each is judged as if its patient were new."""
        limits, patients = np.full(len(cases), math.nan), [case.patient for case in cases]
        # Of few patients each is left out alone. Many are left out in groups, to save time.
        groups = np.array(patients) % max(PATIENTS_NEEDED, 2000 // len(set(patients)))
        for group in np.unique(groups) if self.limits.acceptances else ():
            # They still count as patients, but their errors set no limit.
            blanked = [
                replace(case, held_out={}, fitted={}) if own == group else case
                for case, own in zip(cases, groups, strict=True)
            ]
            of_others = replace(self, familiarity=None, limits=DiceLimits.fit(blanked, guarantee))
            for row in np.flatnonzero(groups == group).tolist():
                limits[row] = of_others.judge(cases[row].example.evidence, {}, {}, None, {}).accepted_up_to
        if self.familiarity:
            limits[self.familiarity.flagged_cases(patients)] = math.nan
        # A lone failure, once it is left out, is accepted by a rule that it forbids for everybody else. So no more is
        # foretold than the whole calibration grants to any of its cases.
        whole = replace(self, familiarity=None)
        granted = [whole.judge(case.example.evidence, {}, {}, None, {}).accepted_up_to for case in cases]
        limits = np.minimum(limits, np.fmax.reduce(granted))
        return price_of_accepting(limits.tolist(), [case.example.dice for case in cases], patients, FEWEST_ALIKE)

    @staticmethod
    def _faults_of(
        value: int, case: Verdict, evidence: Evidence, strange: Strangeness, names: Mapping[int, str]
    ) -> Verdict:
        """Return the verdict on a structure of a sound case, as far as it is missed or unfamiliar by itself."""
        if value in evidence.missed:
            return replace(case, reason=describe_miss(value, names), is_void=True)
        if value not in strange.of_structures:
            return case
        words = describe_group(strange.of_structures[value], names)
        return replace(case, reason=f"{words[0].upper()}{words[1:]} is unusual.", is_void=True, unfamiliar_in=words)

    def _decided(
        self,
        verdict: Verdict,
        name: str,
        expected: Dices,
        evidence: Evidence,
        names: Mapping[int, str],
        min_dice: float | None,
    ) -> Verdict:
        """Add the Dice to the verdict on the case or a structure and, unless it is void, the decision."""
        verdict = replace(verdict, expected_dice=expected.get(name, math.nan))
        if verdict.is_void:
            return verdict
        limit = self.limits.accepted_up_to(name, expected, evidence)
        if math.isnan(limit):
            reason = self._why_undecided(name, evidence, names)
        elif min_dice is None:
            reason = "No min_dice was given, so nothing is accepted."
        elif limit >= min_dice:
            reason = ""
        elif is_found(name, evidence):
            reason = f"Its Dice may be below {min_dice:g}."
        else:
            reason = "Nothing was found, but something may have been missed."
        bound = self.limits.bound(name, expected, evidence)
        return replace(verdict, reason=reason, expected_dice_low=bound, accepted_up_to=limit)

    def _why_undecided(self, name: str, evidence: Evidence, names: Mapping[int, str]) -> str:
        if not evidence.shows_doubt:
            return "One hard mask shows no doubt, so its Dice cannot be estimated."
        if not self.num_patients:
            return "The calibration is of version 0.1.0, and gives no verdicts. Calibrate again."
        found = [value for value in evidence.found if name in (CASE, str(value))]
        if not found:
            return f"{NOTHING_FOUND} Too few of the calibration's predictions were empty to say whether that is right."
        if unknown := [value for value in found if self.dice and value not in self.dice.known_values]:
            return f"The calibration has no labelled example of {name_of(unknown[0], names)}."
        if self.num_patients < PATIENTS_NEEDED:
            return (
                f"A decision needs a calibration on {PATIENTS_NEEDED} patients, and this one has {self.num_patients}."
            )
        return "The calibration was made of hard masks or too few patients like this one, so it gives no decision."


def _examples_and_copies(notes: Sequence[VerdictNote], cohort: Cohort) -> tuple[list[Example], list[Example]]:
    examples = [note.example.expecting(cohort.always_present) for note in notes]
    return examples, [copy.expecting(cohort.always_present) for note in notes for copy in note.copies]


def _with_structures(
    case: Verdict, structures: Mapping[int, Verdict], names: Mapping[int, str], min_dices: Collection[int]
) -> Verdict:
    """Return the verdict on a case that is accepted only with all its structures, and names those to review."""
    if len(structures) == 1 and not (min_dices or any(own.is_void for own in structures.values())):
        # The one structure is the case, so one verdict serves both.
        return replace(case, structures=dict.fromkeys(structures, case))
    # A structure with a threshold of its own is accepted or not, whatever that of the others is.
    limits = [
        (math.nan if own.reason else 1.0) if value in min_dices else own.accepted_up_to
        for value, own in structures.items()
    ]
    # A reason that all share, such as the lack of a threshold, says nothing of any one.
    is_general = case.is_void or {own.reason for own in structures.values()} == {case.reason}
    to_review = [value for value, own in structures.items() if own.reason and not is_general]
    to_review.sort(key=lambda value: (not structures[value].is_void, np.nan_to_num(structures[value].expected_dice)))
    sentences = [case.reason]
    if to_review:
        more = f" and {len(to_review) - _MAX_NAMED} more" if to_review[_MAX_NAMED:] else ""
        sentences.append(f"Review {', '.join(name_of(value, names) for value in to_review[:_MAX_NAMED])}{more}.")
        sentences += [structures[value].reason for value in to_review[:_MAX_NAMED] if structures[value].is_void]
        worst = structures[to_review[0]]
        if not (case.reason or worst.is_void):
            sentences.append(f"For {name_of(to_review[0], names)}: {worst.reason}" if to_review[1:] else worst.reason)
    limit = float(np.min([case.accepted_up_to, *limits]))
    return replace(case, reason=" ".join(filter(None, sentences)), accepted_up_to=limit, structures=structures)

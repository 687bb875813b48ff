"""The ejection fractions of a run's patients, from their stacks of contours."""

from collections.abc import Mapping
from dataclasses import dataclass

from monai_uq.assessment.result import CaseResult
from monai_uq.calibration.ejection import Cavity, EjectionFit, ejection_fractions
from monai_uq.calibration.fit import Estimate


@dataclass(frozen=True)
class Stack:
    """What one stack of contours adds to its patient's ejection fraction."""

    cavity: Cavity
    is_void: bool
    fit: EjectionFit

    @classmethod
    def of(cls, result: CaseResult) -> "Stack | None":
        """Return None unless the result is a stack of contours of a known patient."""
        cavity = Cavity.of(result.case, result.comparison)
        if cavity is None:
            return None
        return cls(
            cavity, result.verdict.has_void_part, result.calibration.ejection if result.calibration else EjectionFit()
        )


class PatientFractions:
    """The ejection fraction of each patient of the ``stacks``, unless one of theirs is void or among the ``lost``.

    Attributes:
        failed: the patients who have none for that reason.
        estimates, truths: in percent, by patient.
    """

    def __init__(self, stacks: Mapping[str, Stack | None], lost: set[str | None]) -> None:
        known = [stack for stack in stacks.values() if stack]
        self.failed = lost | {stack.cavity.patient for stack in known if stack.is_void}
        fractions = ejection_fractions([stack.cavity for stack in known], self.failed)
        fit_of = {stack.cavity.patient: stack.fit for stack in known}
        self.estimates: dict[str, Estimate] = {
            patient: fit_of[patient].estimate(own) for patient, own in fractions.items()
        }
        self.truths = {patient: own.true_percent for patient, own in fractions.items()}

"""The random patients whose reviewed outlines may stand for all of a run, and how far the reader has got with them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from monai_uq.base.errors import InputError, WriteError
from monai_uq.base.files import read_versioned, store_json
from monai_uq.cases.lots import draw_patients
from monai_uq.cases.names import patient_in
from monai_uq.io.receipts import RECEIPTS_FOLDER
from monai_uq.runs.marks import ACCEPTED, FLAGGED, REJECTED, Marks
from monai_uq.runs.reader import Run

FORMAT_VERSION = 1
TO_LABEL = "to_label.csv"
# With just enough patients the worst one sets every bound, and one failed prediction leaves too few.
NUM_DRAWN = 30
# Fewer patients at the top of the draw may have been reviewed by chance, because they looked bad.
MIN_TAKEN = 5
CORRECTED, CONFIRMED, LABELLED = "corrected", "confirmed", "labelled"
_NAMED = 5


@dataclass(frozen=True)
class StudyDraws:
    """What studies of a run have drawn: the cases of each round, in the order of the lots with this ``seed``."""

    seed: int
    rounds: list[list[str]]

    @classmethod
    def read(cls, run: Run) -> "StudyDraws":
        stored = read_versioned(_path_of_draws(run), FORMAT_VERSION, cls) or cls(0, [])
        return cls(stored.seed, [[case for case in cases if case in run.case_rows] for cases in stored.rounds])

    def write(self, run: Run) -> None:
        """Record them in the run, for the viewer and the next study. A run that cannot be written is not reviewed."""
        with suppress(WriteError):
            store_json({"format_version": FORMAT_VERSION, **asdict(self)}, _path_of_draws(run))

    @property
    def cases(self) -> list[str]:
        return list(dict.fromkeys(case for cases in self.rounds for case in cases))


@dataclass(frozen=True)
class Progress:
    """How far the reader has got.

    Attributes:
        states: for each case to review, "corrected", "confirmed", "labelled" if its list gave a label, or "".
        summary: that in words, with the next step.
    """

    states: dict[str, str]
    summary: str


@dataclass(frozen=True)
class Sample:
    """The reviewed ``cases`` that are a random sample of a run. If there are none, ``objection`` says why."""

    cases: list[str]
    objection: str = ""


@dataclass(frozen=True)
class Draw:
    """A run's patients in random order. The order follows from their names, so no file or mark can change it.

    Attributes:
        patients: the cases of each. Those that have failed are left out.
    """

    run: Run
    patients: list[list[str]]
    of_studies: StudyDraws

    @classmethod
    def of(cls, run: Run) -> "Draw":
        cases_of: dict[str, list[str]] = {}
        for case, row in run.case_rows.items():
            if not row.get("error"):
                cases_of.setdefault(row.get("patient") or patient_in(case), []).append(case)
        return cls(run, [cases_of[patient] for patient in draw_patients(cases_of, len(cases_of))], StudyDraws.read(run))

    @property
    def cases(self) -> list[str]:
        """The cases to review, in order: those that a study has drawn, or those of the run's own ``to_label.csv``."""
        has_own = not self.of_studies.cases or (self.run.output_dir / TO_LABEL).is_file()
        return list(dict.fromkeys([*_cases_of(self.patients[:NUM_DRAWN] if has_own else []), *self.of_studies.cases]))

    def progress(self, marks: Marks) -> Progress:
        """Return the state of each case to review. Once a study's are done, the rest of the run's own draw follows."""
        states = {case: _usable_state(case, marks) for case in self.cases}
        rest = {case: state_of(case, marks) for case in _cases_of(self.patients[:NUM_DRAWN]) if case not in states}
        if all(states.values()) and not all(rest.values()):
            summary = (
                f"The {len(states)} random cases of the study are done, so run monai-uq study again. To calibrate too, "
                f"go on with the other {sum(not state for state in rest.values())} from the top."
            )
            return Progress(states | rest, summary)
        counted = f"{sum(map(bool, states.values()))} of the {len(states)} random cases are done."
        if all(states.values()):
            return Progress(states, f"{counted} Give this run to monai-uq calibrate or monai-uq study.")
        return Progress(states, f"{counted} Correct or accept each from the top, and skip no hard one.")

    def sample(self, marks: Marks) -> Sample:
        """Return all cases if all are done, or else those of the first drawn patients, unless one was skipped."""
        if all(state_of(case, marks) for case in _cases_of(self.patients)):
            return Sample(_cases_of(self.patients))
        drawn = self.patients[:NUM_DRAWN]
        states = {case: state_of(case, marks) for case in _cases_of(drawn)}
        count = next((place for place, own in enumerate(drawn) if not all(map(states.get, own))), len(drawn))
        skipped = self._skipped(drawn[count:], states, marks)
        if skipped:
            return Sample(
                [],
                f"The random draw has a gap at {listed(skipped)}, and a draw without its hard cases is not random. "
                "Correct or accept each, and accept one that you had rejected or flagged once it is mended. If a scan "
                "cannot be outlined at all, take it off the list and predict again.",
            )
        if count < MIN_TAKEN:
            waiting = [case for case, state in states.items() if not state]
            return Sample(
                [],
                f"Only the first {count} patient(s) of the random draw are reviewed, and cases that were chosen in "
                f"another way do not stand for the rest. In monai-uq review, correct or accept {listed(waiting)}.",
            )
        return Sample(_cases_of(drawn[:count]))

    def begins_with(self, cases: Iterable[str]) -> bool:
        """Whether these cases are those of the first few patients, with none left out between them."""
        given = set(cases)
        places = [place for place, own in enumerate(self.patients) if given.intersection(own)]
        return places == list(range(len(places)))

    def _skipped(self, remaining: Sequence[list[str]], states: Mapping[str, str], marks: Marks) -> list[str]:
        """Return the cases that the reader has passed over or stopped at, from the first patient who is not done."""
        cases, of_studies = _cases_of(remaining), set(self.of_studies.cases)
        # The list's own labels pass nothing over. A study's draw leaves gaps, but has none among its own cases.
        done = [case for case in cases if states[case] in (CORRECTED, CONFIRMED)]
        if of_studies.isdisjoint(_cases_of(remaining[:1])):
            done = [case for case in done if case not in of_studies]
        passed = cases[: cases.index(done[-1])] if done else []
        stopped_at = [case for case in _cases_of(remaining[:1]) if has_doubt(case, marks)]
        return [case for case in dict.fromkeys([*stopped_at, *passed]) if not states[case]]


def state_of(case: str, marks: Marks) -> str:
    """Return "labelled" if the list gave a case's label, or else as :func:`review_of` does."""
    return LABELLED if marks.run.inputs[case].labels else review_of(case, marks)


def review_of(case: str, marks: Marks) -> str:
    """Return "corrected" or "confirmed" if the reader has finished a case, and otherwise "".

    It is confirmed if it is accepted, or each of its structures is. With a rejection or a flag it is not finished.
    """
    run = marks.run
    if run.case_rows[case].get("error") or has_doubt(case, marks):
        return ""
    with suppress(InputError):  # A link that leads out of the run is not followed.
        if run.outline_of(case).is_corrected:
            return CORRECTED
    return CONFIRMED if _is_accepted(case, marks) else ""


def has_doubt(case: str, marks: Marks) -> bool:
    """Whether the reader has rejected or flagged a case or one of its structures, and has not accepted it since.

    A further stroke does not settle that: the reader may have flagged the case because it is half done.
    """
    doubts = [mark for mark in marks.of_cases.get(case, {}).values() if mark.mark in (REJECTED, FLAGGED)]
    return any(mark.in_force for mark in doubts) or (bool(doubts) and not _is_accepted(case, marks))


def _usable_state(case: str, marks: Marks) -> str:
    """Return a case's state, but "" if its corrected label cannot be read, so that the reader is led to it."""
    state = state_of(case, marks)
    return "" if state == CORRECTED and not marks.run.outline_of(case).is_readable else state


def _is_accepted(case: str, marks: Marks) -> bool:
    """Whether the reader has accepted the present outline of a case, or of each of its structures."""
    values = marks.run.names_of(case)
    are_accepted = bool(values) and all(marks.is_accepted(case, str(value)) for value in values)
    return are_accepted or marks.on(case).in_force == ACCEPTED


def _cases_of(patients: Iterable[list[str]]) -> list[str]:
    return [case for cases in patients for case in cases]


def listed(cases: Sequence[str]) -> str:
    """Return the first few names, and the number of the others, for a message."""
    return ", ".join(cases[:_NAMED]) + (f" and {len(cases) - _NAMED} more" if cases[_NAMED:] else "")


def _path_of_draws(run: Run) -> Path:
    return run.output_dir / RECEIPTS_FOLDER / ".draws.json"

"""The reviewed outlines of a random draw as a study's labels."""

from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from monai_uq.calibration.order import REVIEW
from monai_uq.cases.lots import draw_patients
from monai_uq.runs.draw import MIN_TAKEN, Draw, StudyDraws, has_doubt, review_of, state_of
from monai_uq.runs.marks import REJECTED, Marks
from monai_uq.studies.cohort import Cohort
from monai_uq.studies.exclusions import DAMAGED, WAS_REJECTED, needs_a_reader


@dataclass(frozen=True)
class ReviewedLabels:
    """Finds the cases whose reviewed outlines are a random sample of their ``groups``."""

    cohort: Cohort
    marks: Marks
    groups: pd.Series

    @cached_property
    def cases(self) -> pd.Index:
        """Those of the run's own draw and of studies' draws, as far as they are finished and have no other label."""
        cohort = self.cohort
        drawn = {*self._draw.sample(self.marks).cases, *self._first_in_each_group()}
        cases = cohort.cases.index[cohort.cases.index.isin(drawn) & cohort.true_sizes.isna().all(axis=1)]
        # One file that cannot be read would be a case that is skipped.
        return cases[:0] if (cohort.exclusions.loc[cases] == DAMAGED).any(axis=None) else cases

    @cached_property
    def labelled(self) -> Cohort:
        """The cohort with those labels, from which the means are corrected. The drawn cases have the model's sizes."""
        cohort = self.cohort
        if self.cases.empty:
            return cohort
        true_sizes, sizes = cohort.true_sizes.copy(), cohort.sizes.copy()
        true_sizes.loc[self.cases] = cohort.sizes.loc[self.cases]
        sizes.loc[self.cases] = cohort.sizes.where(self._is_settled, cohort.model_sizes).loc[self.cases]
        return replace(cohort, sizes=sizes, true_sizes=true_sizes)

    @cached_property
    def without_chosen_work(self) -> Cohort | None:
        """That cohort as if the reader had corrected and rejected nothing outside the draw, or None if that is so.

        The draw shows the errors that the model makes before any review, its failures included. To also mend or drop
        the failures that the reader has picked out may count them twice, which this cohort does not.
        """
        labelled, is_settled = self.labelled, self._is_settled
        sizes = labelled.sizes.where(is_settled, labelled.model_sizes)
        exclusions = labelled.exclusions.mask(labelled.exclusions.isin([WAS_REJECTED, DAMAGED]) & ~is_settled, "")
        if self.cases.empty or (sizes.equals(labelled.sizes) and exclusions.equals(labelled.exclusions)):
            return None
        return replace(labelled, sizes=sizes, exclusions=exclusions)

    @property
    def notes(self) -> list[str]:
        """Sentences on the draw, which name nobody."""
        cohort, notes = self.cohort, []
        states = {case: state_of(case, self.marks) for case in self._draw.cases}
        waiting = [case for case, state in states.items() if not state]
        num_unused = sum(bool(review_of(case, self.marks)) for case in states if case not in self.cases)
        # A reader who takes the worst cases first meets a few of the draw by chance.
        if waiting and num_unused >= min(MIN_TAKEN, len(waiting)):
            notes.append(
                f"{len(waiting)} of the {len(states)} random cases are neither corrected nor accepted. Until they "
                f"are, {num_unused} of the others are not taken as labels, since a draw with a gap is not random."
            )
        if other := self.without_chosen_work:
            count = int(((other.sizes != self.labelled.sizes) | (other.counts != cohort.counts)).any(axis=1).sum())
            notes.append(
                f"{count} scan(s) outside the random draw were corrected or rejected. The draw already allows for such "
                "errors, so the bias-corrected intervals also hold the means with the model's sizes for them. They "
                "narrow once every case that the run sent to review is corrected, accepted or rejected."
            )
        return notes

    def record(self, drawn: list[str], seed: int) -> None:
        """Record the newly ``drawn`` cases in the run, after the earlier draws that are finished."""
        earlier, finished = self._draw.of_studies, self._finished_rounds
        draws = StudyDraws(earlier.seed if finished else seed, [*finished, drawn] if drawn else finished)
        if draws != earlier and (draws.rounds or earlier.rounds):
            draws.write(self.cohort.run)

    def seed_of_draw(self, seed: int) -> int:
        """Return the seed by which to draw further cases. Once a draw is finished, the next continues its order."""
        return self._draw.of_studies.seed if self._finished_rounds else seed

    @cached_property
    def _draw(self) -> Draw:
        return Draw.of(self.cohort.run)

    @cached_property
    def _finished_rounds(self) -> list[list[str]]:
        rounds = []
        for cases in self._draw.of_studies.rounds:
            if not all(state_of(case, self.marks) for case in cases if case in self.groups):
                break
            rounds.append(cases)
        return rounds

    def _first_in_each_group(self) -> list[str]:
        """Return the finished cases at the top of each group's order. They are random under any grouping."""
        finished = {case for cases in self._finished_rounds for case in cases}
        if not finished:
            return []
        cohort, taken = self.cohort, []
        finished |= {*self._draw.sample(self.marks).cases, *cohort.true_sizes.dropna(how="all").index}
        for _, patients in cohort.patients[can_be_drawn(cohort)].groupby(self.groups):
            for patient in draw_patients(patients, len(patients), self._draw.of_studies.seed):
                cases = patients.index[patients == patient]
                if finished.isdisjoint(cases):
                    break
                taken += [case for case in cases if case in finished]
        return taken

    @cached_property
    def _is_settled(self) -> pd.DataFrame:
        """Whether the model has itself singled out each size, so that the reader did not choose to review it.

        It has if the size is void or cut off, or if it sent the case to review and the reader has dealt with all those.
        """
        cohort = self.cohort
        to_review = pd.Series(cohort.cases.get("decision", REVIEW), cohort.cases.index) == REVIEW
        # A void scan that nobody has looked at is left out anyway.
        waiting = to_review & ~needs_a_reader(cohort).all(axis=1)
        are_settled = to_review & all(map(self._is_dealt_with, waiting.index[waiting]))
        return (needs_a_reader(cohort) | cohort.was_cut_off).mask(are_settled, True, axis=0)

    def _is_dealt_with(self, case: str) -> bool:
        if has_doubt(case, self.marks):
            return any(mark.in_force == REJECTED for mark in self.marks.of_cases[case].values())
        return bool(review_of(case, self.marks))


def can_be_drawn(cohort: Cohort) -> pd.Series:
    """Whether each case is among those that a study draws from. No mark takes one out, which would skip it."""
    return ~(needs_a_reader(cohort) | cohort.was_cut_off).all(axis=1)

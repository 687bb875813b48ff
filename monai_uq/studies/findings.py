"""All that a study finds in a run, before any of it is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from monai_uq.cases.slips import doubts_on_groups
from monai_uq.runs.chosen_labels import chosen_cases
from monai_uq.runs.label_origin import caveat_of_scores
from monai_uq.runs.marks import Marks
from monai_uq.studies import agreement
from monai_uq.studies.agreement import OF_LABELS, OF_REVIEWED, Measurements
from monai_uq.studies.changes import SAME_SCAN, Limits, Pairs, Since, change_table
from monai_uq.studies.cohort import SIMULATED_FROM, Cohort
from monai_uq.studies.drift import Drift
from monai_uq.studies.exclusions import review_notes
from monai_uq.studies.groups import (
    ALL,
    FROM_OUTLINES,
    NO_LABEL,
    NOT_RANDOM,
    GroupMean,
    difference_table,
    group_means,
    groups_of,
    labels_look_random,
    mean_table,
)
from monai_uq.studies.labelling import Width, draw_sample, more_labels
from monai_uq.studies.monitoring import dice_differences, drift_of, monitoring_table, periods_of
from monai_uq.studies.reviewed_labels import ReviewedLabels
from monai_uq.studies.visits import Visits


@dataclass
class Findings:
    """What a study finds. Each part is worked out when it is first asked for.

    Attributes:
        labels: of the structures that are studied.
        by: the columns that make the groups.
        monitored: the columns by which the quality is shown.
    """

    visits: Visits
    marks: Marks
    rescans: Visits | None
    labels: list[str]
    by: Sequence[str]
    monitored: Sequence[str]
    limits: Limits
    since: Since
    width: Width | None
    seed: int

    @property
    def cohort(self) -> Cohort:
        return self.visits.cohort

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tables, by the names of their files."""
        cohort, seed = self.cohort, self.reviewed.seed_of_draw(self.seed)
        means, of_changes = map(self._with_reviewed_labels, (self._means_of_sizes, self._means_of_changes))
        advice = [more_labels(mean, self.width) for mean in means]
        needed, remarks = [count for count, _ in advice], [remark for _, remark in advice]
        groups = mean_table(means, cohort.unit)
        groups.insert(len(groups.columns) - 1, "more_labels", np.array(needed, dtype=float))
        groups["reason"] = (groups["reason"] + " " + remarks).str.strip()
        agreements = [{"structure": pair.structure, "of": pair.of} | pair.agreement for pair in self.measurements]
        return {
            "groups": groups,
            "differences": difference_table(means, cohort.unit),
            "changes": change_table(self.visits, self.labels, self.limits, self.since, self.groups),
            "group_changes": mean_table(of_changes, cohort.unit),
            "change_differences": difference_table(of_changes, cohort.unit),
            "agreement": pd.DataFrame(agreements, columns=agreement.COLUMNS).assign(unit=cohort.unit),
            "monitoring": monitoring_table(cohort, self.visits.dates, self.monitored),
            "to_label": draw_sample(self.reviewed.labelled, self.groups, means, needed, seed),
            "dice_differences": dice_differences(cohort, self.monitored),
        }

    @cached_property
    def groups(self) -> pd.Series:
        return groups_of(self.cohort, self.by)

    @cached_property
    def lasting_groups(self) -> pd.Series:
        """The groups that a patient keeps from visit to visit."""
        of_time = (self.visits.visit_column, self.visits.date_column)
        return groups_of(self.cohort, [column for column in self.by if column not in of_time])

    @cached_property
    def measurements(self) -> list[Measurements]:
        """The model's own sizes beside the true ones, and those of each first rescan beside its scan's."""
        cohort, found = self.cohort, []
        # The model's size in a void scan does not count here, although the reader's correction of it does.
        counted = cohort.counts & ~(cohort.is_void & cohort.is_edited)
        frames = cohort.model_sizes, self.reviewed.labelled.true_sizes, counted
        sizes, true, counts = (frame[self.labels].to_numpy() for frame in frames)
        is_reviewed, patients = self.began_as_outline.to_numpy()[:, None], cohort.patients.to_numpy()
        compared = [
            (OF_LABELS, patients, sizes, np.where(is_reviewed, np.nan, true), counts),
            (OF_REVIEWED, patients, sizes, np.where(is_reviewed, true, np.nan), counts),
        ]
        if self.rescans:
            series = self.rescans.courses if self.rescans.visit_column else self.rescans.series
            pairs = Pairs.of(self.rescans.cohort, [(cases[0], cases[1]) for cases in series], self.labels)
            kind = "simulated rescan" if SIMULATED_FROM in self.rescans.cohort.cases else "rescan"
            after = np.where(pairs.objection == SAME_SCAN, np.nan, pairs.after)
            compared.append((f"{kind} - scan", pairs.patients, after, pairs.before, pairs.counts))
        for index, label in enumerate(self.labels):
            for of, patients, first, second, counts in compared:
                known = np.isfinite(first[:, index] + second[:, index])
                if len(set(patients[known])) >= agreement.MIN_PATIENTS:
                    scans = first[known, index], second[known, index], patients[known], counts[known, index]
                    found.append(Measurements(cohort.names[label], of, *scans))
        return found

    @cached_property
    def drift(self) -> tuple[Drift, pd.Index]:
        """What the tests of a drift find, and the cases that they saw in the order of their dates."""
        return drift_of(self.cohort, self.visits.dates)

    @cached_property
    def alarm(self) -> str:
        """Sentences that say how the scans have drifted, or "" if they have not."""
        (drift, in_order), said = self.drift, []
        if drift.first_alarm is not None:
            period = periods_of(self.visits.dates)[in_order[drift.first_alarm]]
            said.append(
                f"The scans have become less familiar. That was clear in {period}, at patient {drift.first_alarm + 1} "
                f"of {len(in_order)}."
            )
        if drift.is_shifted:
            said.append("As a whole, the scans are less familiar than those of the calibration.")
        return " ".join([*said, "Look for a change of scanner or protocol, and calibrate again."]) if said else ""

    @cached_property
    def notes(self) -> list[str]:
        """Sentences on what else a reader must know. They name nobody."""
        cohort, has_familiarity = self.cohort, self.cohort.numbers("familiarity").notna().any()
        num_ungrouped, num_failed = int((self.groups == "").sum()), len(cohort.failed)
        num_patients, are_guessed = cohort.patients.nunique(), "patient" not in cohort.run.list_columns
        has_visits = self.visits.courses and self.groups.equals(self.lasting_groups)
        are_chosen = not self._are_labels_random
        notes = {
            f"{num_failed} case(s) have failed, and are left out. They may differ from the others.": num_failed,
            "All cases are taken as one group. To part them, name a column of the list with --by.": (
                self.groups.eq(ALL).all()
            ),
            f"The list names no patients, so the cases' names make {num_patients} patient(s) of {len(cohort.cases)} "
            'cases. If that is wrong, give it a column "patient".': are_guessed and num_patients < len(cohort.cases),
            f"{num_ungrouped} case(s) have no group, and are left out of the groups.": num_ungrouped,
            f"{NOT_RANDOM} So the means are uncorrected. Label those in to_label.csv instead.": are_chosen,
            "The run has no calibration that knows familiar scans, so none is flagged and there is no alarm.": (
                not has_familiarity
            ),
            "The list has no dates, so a drift within the study cannot be seen.": (
                has_familiarity and self.visits.dates.isna().all()
            ),
            f"{self.visits.num_unclear} patient(s) have scans that are not of different, known visits, and get no "
            "change.": self.visits.num_unclear,
            "The groups' means take all of a patient's visits together. To part them, add their column to --by.": (
                has_visits
            ),
        }
        of_review = [*review_notes(cohort, self.marks, self.labels), *self.reviewed.notes, *self._caveats]
        return of_review + [note for note, applies in notes.items() if applies] + doubts_on_groups(self.group_sizes)

    @property
    def group_sizes(self) -> dict[str, int]:
        """The number of patients in each group."""
        return self.cohort.patients.groupby(self.groups).nunique().drop("", errors="ignore").to_dict()

    @property
    def _caveats(self) -> list[str]:
        return list(filter(None, [*self.cohort.run.caveats, caveat_of_scores(len(self.reviewed.cases))]))

    @cached_property
    def reviewed(self) -> ReviewedLabels:
        return ReviewedLabels(self.cohort, self.marks, self.groups)

    @cached_property
    def began_as_outline(self) -> pd.Series:
        """Whether each case has a label that began as a model's outline."""
        cases, inputs = self.cohort.cases.index, self.cohort.run.inputs
        return pd.Series([inputs[case].began_as_outline or case in self.reviewed.cases for case in cases], cases)

    @cached_property
    def _are_labels_random(self) -> bool:
        labels = {case: [file.path for file in inputs.labels] for case, inputs in self.cohort.run.inputs.items()}
        return labels_look_random(self.reviewed.labelled, self.groups) and not chosen_cases(labels)

    def _with_reviewed_labels(self, means_of: Callable[[Cohort], list[GroupMean]]) -> list[GroupMean]:
        """Return the means, corrected also by the reviewed draw where that allows it, and with the labels' caveat."""
        means = means_of(self.cohort)
        if len(self.reviewed.cases):
            with_labels = means_of(self.reviewed.labelled)
            if other := self.reviewed.without_chosen_work:
                with_labels = [
                    mean.allowing_for(rival) for mean, rival in zip(with_labels, means_of(other), strict=True)
                ]
            means = [
                replace(labelled, uncorrected=mean.uncorrected)
                if labelled.corrected
                else replace(mean, labelled=labelled.labelled, reason=labelled.reason)
                for mean, labelled in zip(means, with_labels, strict=True)
            ]
        caveat = FROM_OUTLINES if self.began_as_outline.any() else ""
        return [replace(mean, reason=caveat) if mean.corrected else mean for mean in means]

    def _means_of_sizes(self, cohort: Cohort) -> list[GroupMean]:
        sizes, are_random = (cohort.sizes[self.labels], cohort.true_sizes), self._are_labels_random
        return group_means(
            *sizes, cohort.patients, self.groups, cohort.names, are_random, cohort.counts, cohort.is_cut_off
        )

    def _means_of_changes(self, cohort: Cohort) -> list[GroupMean]:
        """Return each group's mean change from the first visit to the last."""
        pairs = Pairs.of(cohort, [(course[0], course[-1]) for course in self.visits.courses], self.labels)
        arrays = pairs.after - pairs.before, pairs.true_change, pairs.counts, pairs.is_cut_off
        predicted, true, counts, is_cut_off = (pd.DataFrame(array, columns=self.labels) for array in arrays)
        patients, groups = pd.Series(pairs.patients), self.lasting_groups[pairs.first]
        are_random, of_a_change = self._are_labels_random, f"{NO_LABEL} A change needs a label at both visits."
        means = group_means(predicted, true, patients, groups, cohort.names, are_random, counts, is_cut_off)
        return [replace(mean, reason=of_a_change) if mean.reason == NO_LABEL else mean for mean in means]

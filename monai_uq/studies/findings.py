"""All that a study finds in a run, before any of it is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from monai_uq.studies import agreement
from monai_uq.studies.agreement import Measurements
from monai_uq.studies.changes import Limits, Pairs, Since, change_table
from monai_uq.studies.drift import Drift
from monai_uq.studies.finished_run import SIMULATED_FROM, FinishedRun
from monai_uq.studies.groups import (
    ALL,
    NOT_RANDOM,
    GroupMean,
    difference_table,
    group_means,
    groups_of,
    labels_look_random,
    mean_table,
)
from monai_uq.studies.labelling import Width, draw_sample, more_labels
from monai_uq.studies.monitoring import drift_of, monitoring_table, periods_of
from monai_uq.studies.visits import Visits


@dataclass
class Findings:
    """Each is worked out when it is first asked for.

    Attributes:
        labels: of the structures that are studied.
        by: the columns that make the groups.
        monitored: the columns by which the quality is shown.
    """

    visits: Visits
    rescans: Visits | None
    labels: list[str]
    by: Sequence[str]
    monitored: Sequence[str]
    limits: Limits
    since: Since
    width: Width | None
    seed: int

    @property
    def run(self) -> FinishedRun:
        return self.visits.run

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """By the names of their files."""
        run, of_changes = self.run, self._means_of_changes()
        sizes, is_void = run.sizes[self.labels], run.is_void.to_numpy()
        means = group_means(sizes, run.true_sizes, run.patients, self.groups, run.names, self._random, is_void)
        advice = [more_labels(mean, self.width) for mean in means]
        needed, remarks = [count for count, _ in advice], [remark for _, remark in advice]
        groups = mean_table(means, run.unit)
        groups.insert(len(groups.columns) - 1, "more_labels", np.array(needed, dtype=float))
        groups["reason"] = (groups["reason"] + " " + remarks).str.strip()
        agreements = [
            {"structure": own.structure, "of": own.of, "unit": run.unit} | own.agreement() for own in self.measurements
        ]
        return {
            "groups": groups,
            "differences": difference_table(means, run.unit),
            "changes": change_table(self.visits, self.labels, self.limits, self.since, self.groups),
            "group_changes": mean_table(of_changes, run.unit),
            "change_differences": difference_table(of_changes, run.unit),
            "agreement": pd.DataFrame(agreements, columns=agreement.COLUMNS),
            "monitoring": monitoring_table(run, self.visits.dates, self.monitored),
            "to_label": draw_sample(run, self.groups, means, needed, self.seed),
        }

    @cached_property
    def groups(self) -> pd.Series:
        return groups_of(self.run, self.by)

    @cached_property
    def lasting_groups(self) -> pd.Series:
        """Those that a patient keeps from visit to visit."""
        of_time = (self.visits.visit_column, self.visits.date_column)
        return groups_of(self.run, [column for column in self.by if column not in of_time])

    @cached_property
    def measurements(self) -> list[Measurements]:
        """The model's sizes beside the true ones, and those of each first rescan beside its scan's."""
        run, found = self.run, []
        compared = [("model - label", run.sizes[self.labels].to_numpy(), run.true_sizes[self.labels].to_numpy())]
        patients = [run.patients.to_numpy()]
        if self.rescans:
            series = self.rescans.courses if self.rescans.visit_column else self.rescans.series
            pairs = Pairs.of(self.rescans.run, [(cases[0], cases[1]) for cases in series], self.labels)
            kind = "simulated rescan" if SIMULATED_FROM in self.rescans.run.cases else "rescan"
            compared.append((f"{kind} - scan", np.where(pairs.objection == "", pairs.after, np.nan), pairs.before))
            patients.append(pairs.patients)
        for index, label in enumerate(self.labels):
            for (of, first, second), owners in zip(compared, patients, strict=True):
                known = np.isfinite(first[:, index] + second[:, index])
                if len(set(owners[known])) >= agreement.MIN_PATIENTS:
                    sizes = first[known, index], second[known, index]
                    found.append(Measurements(run.names[label], of, *sizes, owners[known]))
        return found

    @property
    def drift(self) -> Drift:
        return self._drift[0]

    @cached_property
    def alarm(self) -> str:
        """In words, or empty."""
        (drift, in_order), said = self._drift, []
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
        """What a reader must know. They name nobody."""
        run, has_familiarity = self.run, self.run.numbers("familiarity").notna().any()
        num_ungrouped = int((self.groups == "").sum())
        has_visits = self.visits.courses and self.groups.equals(self.lasting_groups)
        notes = {
            f"{len(run.failed)} case(s) have failed, and are left out. They may differ from the others.": run.failed,
            "All cases are taken as one group. To part them, name a column of the list with --by.": (
                self.groups.eq(ALL).all()
            ),
            f"{num_ungrouped} case(s) have no group, and are left out of the groups.": num_ungrouped,
            f"{NOT_RANDOM} So the means are uncorrected. Label those in to_label.csv instead.": not self._random,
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
        return [note for note, applies in notes.items() if applies]

    @cached_property
    def _random(self) -> bool:
        return labels_look_random(self.run, self.groups)

    @cached_property
    def _drift(self) -> tuple[Drift, pd.Index]:
        return drift_of(self.run, self.visits.dates)

    def _means_of_changes(self) -> list[GroupMean]:
        """From each first visit to the last."""
        pairs = Pairs.of(self.run, [(course[0], course[-1]) for course in self.visits.courses], self.labels)
        predicted = pd.DataFrame(pairs.after - pairs.before, columns=self.labels)
        true, groups = pd.DataFrame(pairs.true_change, columns=self.labels), self.lasting_groups[pairs.first]
        is_void = self.run.is_void[pairs.first].to_numpy() | self.run.is_void[pairs.second].to_numpy()
        return group_means(predicted, true, pd.Series(pairs.patients), groups, self.run.names, self._random, is_void)

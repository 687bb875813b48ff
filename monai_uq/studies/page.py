"""``study.html``. It is made for passing on, so it shows no name, day or path unless it is asked to."""

import math
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from monai_uq.io.writer import new_file
from monai_uq.report.encoding import data_uri, figure, p_value
from monai_uq.studies import figures
from monai_uq.studies.changes import FLOOR
from monai_uq.studies.findings import Findings
from monai_uq.studies.groups import ALL
from monai_uq.studies.monitoring import DATE, NOT_GIVEN

_MAX_PLOTTED, _MAX_ROWS = 12, 300
# A value that fewer patients have may be somebody's name or number.
_MIN_PATIENTS_TO_NAME = 3
_SHOWN_WHOLE = ("groups", "differences", "group_changes", "change_differences", "agreement")

Rows = list[dict[str, object]]


def write_page(findings: Findings, path: Path, report_names: bool) -> None:
    """Write the page. It names patients only with ``report_names``."""
    page = _Page(findings, report_names)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("monai_uq.studies", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "percent": _percent, "p_value": p_value}
    with figures.style():
        text = environment.get_template("study.html").render(page=page, max_rows=_MAX_ROWS, floor=FLOOR)
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if math.isfinite(share) else ""


class _Page:
    """What the template may show. It gets nothing else."""

    def __init__(self, findings: Findings, report_names: bool) -> None:
        cohort = findings.cohort
        self._findings, self._tables, self.report_names = findings, findings.tables, report_names
        self.alarm, self.notes = findings.alarm, findings.notes
        self.unit, self.level = cohort.unit, findings.limits.level
        self.num_cases, self.num_patients = len(cohort.cases), cohort.patients.nunique()
        self.num_labelled = int(cohort.true_sizes.notna().any(axis=1).sum())
        self.num_to_label, self.since = len(self._tables["to_label"]), findings.since
        self.has_familiarity = cohort.numbers("familiarity").notna().any()
        self.has_width = findings.width is not None
        self._plotted = {label: cohort.names[label] for label in findings.labels[:_MAX_PLOTTED]}
        self.num_plotted, self.num_structures = len(self._plotted), len(findings.labels)
        self._shown_as = self._without_rare(findings.groups) | self._without_rare(findings.lasting_groups)
        self.rows = {name: self._with_shown_groups(self._tables[name]).to_dict("records") for name in _SHOWN_WHOLE}

    def group_plots(self) -> list[str]:
        table = self._with_shown_groups(self._tables["groups"])
        return [_uri(figures.plot_groups(table[table["structure"] == name])) for name in self._plotted.values()]

    def agreement_plots(self) -> list[str]:
        return [
            _uri(figures.plot_agreement(measured, self.unit))
            for measured in self._findings.measurements
            if measured.structure in self._plotted.values() and math.isfinite(measured.agreement["bias"])
        ]

    def change_summary(self) -> Rows:
        findings, changes = self._findings, self._tables["changes"]
        if changes.empty:
            return []
        detectable, basis = findings.limits.detectable
        exceeds = changes["exceeds"].eq(True)
        outcomes = {"smaller": exceeds & (changes["change"] < 0), "larger": exceeds & (changes["change"] > 0)}
        outcomes |= {"within": changes["exceeds"].eq(False), "no_claim": changes["exceeds"].isna()}
        counts = pd.DataFrame(outcomes).groupby(changes["structure"]).sum()
        return [
            {"structure": name, "detectable": 100 * detectable[index], "basis": basis[index], **counts.loc[name]}
            | {"reach": 100 * findings.limits.of_interval[index]}
            for index, name in enumerate(findings.cohort.names[label] for label in findings.labels)
        ]

    def exceeding_changes(self) -> Rows:
        """Return the changes that exceed the smallest detectable one, the largest first."""
        changes, case_rows = self._tables["changes"], self._findings.cohort.run.case_rows
        changes = changes[changes["exceeds"].eq(True)].sort_values("change_percent", key=lambda column: -column.abs())
        if self.report_names:
            who = [f"{row.patient} {row.track}, {row.from_visit} to {row.to_visit}" for row in changes.itertuples()]
        else:
            who = [case_rows[case].get("report_id", "") for case in changes["to_case"]]
        shown = ["structure", "before", "change", "low", "high", "change_percent"]
        return changes[shown].assign(who=who).to_dict("records")

    def course_plots(self) -> list[str]:
        findings, changes = self._findings, self._tables["changes"]
        courses, cohort = findings.visits.courses, findings.cohort
        cases = [case for course in courses for case in course]
        scans = pd.DataFrame({"course": np.repeat(range(len(courses)), list(map(len, courses)))}, cases)
        groups = findings.lasting_groups[cases].groupby(scans["course"]).transform("first")
        scans["group"] = groups.map(lambda group: self._shown_as.get(group, group) or NOT_GIVEN)
        dates = findings.visits.dates[cases]
        days = (dates - dates.groupby(scans["course"]).transform("first")).dt.days
        has_days = days.notna().all() and days.any()
        scans["time"] = days if has_days else scans.groupby("course").cumcount() + 1
        exceeding, plots = changes[changes["exceeds"].eq(True)], []
        for label, name in self._plotted.items():
            scans["size"] = cohort.sizes[label]
            scans["exceeds"] = scans.index.isin(exceeding["to_case"][exceeding["structure"] == name])
            shown = scans[cohort.counts[label][cases].to_numpy()]
            xlabel = "Days since the first visit" if has_days else "Visit"
            if len(shown):
                plots.append(_uri(figures.plot_courses(shown, name, len(scans) - len(shown), xlabel, self.unit)))
        return plots

    def quality(self) -> Rows:
        findings, table = self._findings, self._tables["monitoring"].copy()
        for column in set(findings.monitored) - {DATE}:
            is_of_column, shown_as = table["column"] == column, self._without_rare(findings.cohort.categories(column))
            table.loc[is_of_column, "value"] = table["value"][is_of_column].replace(shown_as)
        return table.to_dict("records")

    def quality_plots(self) -> list[str]:
        table, evidence = self._tables["monitoring"], self._findings.drift[0].log_evidence
        periods = table[(table["column"] == DATE) & (table["value"] != NOT_GIVEN)]
        plots = [figures.plot_periods(periods)] if len(periods) else []
        return list(map(_uri, [*plots, figures.plot_evidence(evidence)] if len(evidence) else plots))

    def _without_rare(self, values: pd.Series) -> dict[str, str]:
        """Return what to show in place of each value that too few patients have."""
        counts = self._findings.cohort.patients.groupby(values).nunique().drop(["", ALL], errors="ignore")
        rare = [] if self.report_names else counts.index[counts < _MIN_PATIENTS_TO_NAME]
        return {value: f"rare value {number}" for number, value in enumerate(rare, start=1)}

    def _with_shown_groups(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.replace({"group": self._shown_as, "minus": self._shown_as}) if self._shown_as else table


def _uri(plot: Figure) -> str:
    return data_uri(plot, "png", dpi=130)

"""``study.html``. It is made for passing on, so it shows no name, day or path unless it is asked to."""

import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from monai_uq.io.writer import new_file
from monai_uq.report.encoding import data_uri, figure
from monai_uq.studies import figures
from monai_uq.studies.changes import FLOOR
from monai_uq.studies.findings import Findings
from monai_uq.studies.groups import ALL
from monai_uq.studies.monitoring import DATE, NOT_GIVEN

_MAX_PLOTTED, _MAX_ROWS = 12, 300
# A value that fewer patients have may be somebody's name or number.
_MIN_PATIENTS_TO_NAME = 3


def write_page(findings: Findings, path: Path, report_names: bool) -> None:
    from matplotlib import rc_context

    page = _Page(findings, report_names)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("monai_uq.studies", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "percent": _percent, "p_value": p_value}
    with rc_context(figures.STYLE):
        text = environment.get_template("study.html").render(page=page, max_rows=_MAX_ROWS, floor=FLOOR)
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def p_value(value: float) -> str:
    return "" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def _percent(share: float) -> str:
    return f"{100 * share:.0f}%" if math.isfinite(share) else ""


class _Page:
    """What the template may show. It gets nothing else."""

    def __init__(self, findings: Findings, report_names: bool) -> None:
        cohort = findings.cohort
        self._findings, self._tables, self.report_names = findings, findings.tables, report_names
        self.alarm, self.notes, self.unit, self.level = (
            findings.alarm,
            findings.notes,
            cohort.unit,
            findings.limits.level,
        )
        self.num_cases, self.num_patients = len(cohort.cases), cohort.patients.nunique()
        self.num_labelled = int(cohort.true_sizes.notna().any(axis=1).sum())
        self.num_to_label, self.since = len(self._tables["to_label"]), findings.since
        self.has_familiarity = cohort.numbers("familiarity").notna().any()
        self.has_width = findings.width is not None
        self._plotted = findings.labels[:_MAX_PLOTTED]
        self.num_plotted, self.num_structures = len(self._plotted), len(findings.labels)
        self._shown_as = self._without_rare(findings.groups) | self._without_rare(findings.lasting_groups)

    def rows(self, name: str) -> list[dict[str, Any]]:
        """Of a table of groups, differences or agreement."""
        return self._with_shown_groups(self._tables[name]).to_dict("records")

    def group_plots(self) -> list[str]:
        table = self._with_shown_groups(self._tables["groups"])
        names = [self._findings.cohort.names[label] for label in self._plotted]
        return [_uri(figures.plot_groups(table[table["structure"] == name])) for name in names]

    def agreement_plots(self) -> list[str]:
        names = [self._findings.cohort.names[label] for label in self._plotted]
        return [
            _uri(figures.plot_agreement(measured, row, self.unit))
            for measured, row in zip(self._findings.measurements, self.rows("agreement"), strict=True)
            if measured.structure in names and math.isfinite(row["bias"])
        ]

    def change_summary(self) -> list[dict[str, Any]]:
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

    def exceeding_changes(self) -> list[dict[str, Any]]:
        """The largest first."""
        changes, cases = self._tables["changes"], self._findings.cohort.cases
        changes = changes[changes["exceeds"].eq(True)].sort_values("change_percent", key=lambda column: -column.abs())
        if self.report_names:
            who = (
                changes["patient"]
                + " "
                + changes["track"]
                + ", "
                + changes["from_visit"]
                + " to "
                + changes["to_visit"]
            )
        else:
            who = changes["to_case"].map(cases.get("report_id", pd.Series("", cases.index)))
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
        for label in self._plotted:
            name = cohort.names[label]
            scans["size"] = cohort.sizes[label]
            scans["exceeds"] = scans.index.isin(exceeding["to_case"][exceeding["structure"] == name])
            shown = scans[cohort.counts[label][cases].to_numpy()]
            xlabel = "Days since the first visit" if has_days else "Visit"
            if len(shown):
                plots.append(_uri(figures.plot_courses(shown, name, len(scans) - len(shown), xlabel, self.unit)))
        return plots

    def quality(self) -> list[dict[str, Any]]:
        findings, table = self._findings, self._tables["monitoring"].copy()
        for column in set(findings.monitored) - {DATE}:
            own = table["column"] == column
            table.loc[own, "value"] = table["value"][own].replace(
                self._without_rare(findings.cohort.categories(column))
            )
        return table.to_dict("records")

    def quality_plots(self) -> list[str]:
        table, evidence = self._tables["monitoring"], self._findings.drift.log_evidence
        periods = table[(table["column"] == DATE) & (table["value"] != NOT_GIVEN)]
        plots = [figures.plot_periods(periods)] if len(periods) else []
        return list(map(_uri, [*plots, figures.plot_evidence(evidence)] if len(evidence) else plots))

    def _without_rare(self, values: pd.Series) -> dict[str, str]:
        """What to show in place of the values that must not be."""
        counts = self._findings.cohort.patients.groupby(values).nunique().drop(["", ALL], errors="ignore")
        rare = [] if self.report_names else counts.index[counts < _MIN_PATIENTS_TO_NAME]
        return {value: f"rare value {number}" for number, value in enumerate(rare, start=1)}

    def _with_shown_groups(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.replace({"group": self._shown_as, "minus": self._shown_as}) if self._shown_as else table


def _uri(plot: Any) -> str:
    return data_uri(plot, "png", dpi=130)

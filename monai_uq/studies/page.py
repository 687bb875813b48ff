"""``study.html``. It is made for passing on, so it shows no name, day or path unless it is asked to."""

import math
from pathlib import Path
from string import ascii_lowercase

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from monai_uq.io.writer import new_file
from monai_uq.report.encoding import data_uri, figure, p_value
from monai_uq.studies import figures
from monai_uq.studies.agreement import OF_REVIEWED
from monai_uq.studies.changes import FLOOR, NO_PAIRS
from monai_uq.studies.findings import Findings
from monai_uq.studies.groups import ALL
from monai_uq.studies.monitoring import DATE, NOT_GIVEN

_MAX_PLOTTED, _MAX_ROWS = 12, 300
# A value that fewer patients have may be somebody's name or number.
_MIN_PATIENTS_TO_NAME = 3
_SHOWN_WHOLE = ("groups", "differences", "group_changes", "change_differences", "agreement")
_LISTED_BELOW = "The table of the changes that cannot be judged gives the cause of each."
_NEEDS_PAIRS = f"{NO_PAIRS} Label both visits of some patients, or give --rescans or --labelled_pairs."
_FLATTERED = "These labels began as the model's outline, so they agree better with it than labels drawn from scratch."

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
    environment.filters |= {"figure": figure, "percent": _percent, "p_value": p_value, "letter": _letter}
    environment.globals["caveats"] = _caveats
    with figures.style():
        text = environment.get_template("study.html").render(page=page, max_rows=_MAX_ROWS, floor=FLOOR)
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def _caveats(rows: Rows) -> list[object]:
    """Return the distinct reasons in a table's rows, which become its footnotes."""
    return list(dict.fromkeys(row["reason"] for row in rows if row.get("reason")))


def _letter(number: int) -> str:
    """Return the sign of the footnote with this number from 0. A digit after a figure would read as a power."""
    return ascii_lowercase[number % 26] * (1 + number // 26)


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
        self.num_labelled = int(findings.reviewed.labelled.true_sizes.notna().any(axis=1).sum())
        self.num_to_label, self.since = len(self._tables["to_label"]), findings.since
        self.has_familiarity = cohort.numbers("familiarity").notna().any()
        self.has_width = findings.width is not None
        self._plotted = {label: cohort.names[label] for label in findings.labels[:_MAX_PLOTTED]}
        self.num_plotted, self.num_structures = len(self._plotted), len(findings.labels)
        self._shown_as = self._without_rare(findings.groups) | self._without_rare(findings.lasting_groups)
        self.rows = {name: self._with_shown_groups(self._tables[name]).to_dict("records") for name in _SHOWN_WHOLE}
        for row in self.rows["agreement"]:
            row["reason"] = _FLATTERED if row["of"] == OF_REVIEWED else ""
        self.has_groups, self.has_dice = not findings.lasting_groups.eq(ALL).all(), cohort.dices.notna().any()
        self.has_change_intervals = np.isfinite(findings.limits.of_interval).any()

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
        """Return for each structure and group how many changes exceed the smallest detectable one."""
        findings, changes = self._findings, self._changes()
        detectable, basis = findings.limits.detectable
        exceeds = changes["exceeds"].eq(True)
        outcomes = {"smaller": exceeds & (changes["change"] < 0), "larger": exceeds & (changes["change"] > 0)}
        outcomes |= {"within": changes["exceeds"].eq(False), "no_claim": changes["exceeds"].isna()}
        counts, rows = pd.DataFrame(outcomes).groupby([changes["structure"], changes["group"]]).sum(), []
        for index, label in enumerate(findings.labels if len(changes) else ()):
            name, reach = findings.cohort.names[label], 100 * findings.limits.of_interval[index]
            limits = {"structure": name, "detectable": 100 * detectable[index], "basis": basis[index], "reach": reach}
            for group, of_group in counts.loc[name].iterrows():
                reason = (_LISTED_BELOW if basis[index] else _NEEDS_PAIRS) if of_group["no_claim"] else ""
                rows.append(limits | {"group": group, "reason": reason, **of_group})
        return rows

    def exceeding_changes(self) -> Rows:
        """Return the changes that exceed the smallest detectable one, the largest first."""
        changes = self._changes()
        return self._of_patients(changes[changes["exceeds"].eq(True)])

    def unjudged_changes(self) -> Rows:
        """Return the changes that get no claim for a cause of their own. One that is left out shows no size."""
        changes = self._changes()
        changes = changes[changes["exceeds"].isna() & (changes["reason"] != NO_PAIRS)].copy()
        changes.loc[changes["left_out"], ["before", "change", "change_percent"]] = np.nan
        return self._of_patients(changes)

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
        return self._with_shown_values(self._tables["monitoring"], ["value"])

    def dice_differences(self) -> Rows:
        return self._with_shown_values(self._tables["dice_differences"], ["value", "minus"])

    def quality_plots(self) -> list[str]:
        table, evidence = self._tables["monitoring"], self._findings.drift[0].log_evidence
        periods = table[(table["column"] == DATE) & (table["value"] != NOT_GIVEN)]
        plots = [figures.plot_periods(periods)] if len(periods) else []
        return list(map(_uri, [*plots, figures.plot_evidence(evidence)] if len(evidence) else plots))

    def _changes(self) -> pd.DataFrame:
        """Return the rows of ``changes.csv``, each with the group that its patient keeps from visit to visit."""
        changes = self._tables["changes"]
        groups = changes["to_case"].map(self._findings.lasting_groups)
        return changes.assign(group=groups.map(lambda group: self._shown_as.get(group, group) or NOT_GIVEN))

    def _of_patients(self, changes: pd.DataFrame) -> Rows:
        changes = changes.sort_values("change_percent", key=lambda column: -column.abs(), kind="stable")
        who = changes["report_id"]
        if self.report_names:
            who = [
                f"{row.patient} {row.track}".strip() + f", {row.from_visit} to {row.to_visit}"
                for row in changes.itertuples()
            ]
        shown = ["group", "structure", "before", "change", "low", "high", "change_percent"]
        return changes[shown].assign(who=who, why=changes["reason"]).to_dict("records")

    def _with_shown_values(self, table: pd.DataFrame, headings: list[str]) -> Rows:
        findings, table = self._findings, table.copy()
        for column in set(findings.monitored) - {DATE}:
            is_of_column, shown_as = table["column"] == column, self._without_rare(findings.cohort.categories(column))
            table.loc[is_of_column, headings] = table.loc[is_of_column, headings].replace(shown_as)
        return table.to_dict("records")

    def _without_rare(self, values: pd.Series) -> dict[str, str]:
        """Return what to show in place of each value that too few patients have."""
        counts = self._findings.cohort.patients.groupby(values).nunique().drop(["", ALL], errors="ignore")
        rare = [] if self.report_names else counts.index[counts < _MIN_PATIENTS_TO_NAME]
        return {value: f"rare value {number}" for number, value in enumerate(rare, start=1)}

    def _with_shown_groups(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.replace({"group": self._shown_as, "minus": self._shown_as}) if self._shown_as else table


def _uri(plot: Figure) -> str:
    return data_uri(plot, "png", dpi=130)

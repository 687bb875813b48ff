"""From a finished run to the tables and the page of a study."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from monai_uq.base.headings import GROUP_HEADINGS
from monai_uq.cases.slips import doubt_on_patients
from monai_uq.io.tables import write_csv
from monai_uq.io.writer import require_free
from monai_uq.runs.draw import listed, review_of
from monai_uq.studies.changes import Limits, Since
from monai_uq.studies.cohort import Cohort
from monai_uq.studies.dates import DateOrder
from monai_uq.studies.exclusions import DAMAGED, read_reviewed
from monai_uq.studies.findings import Findings
from monai_uq.studies.labelling import Width
from monai_uq.studies.monitoring import USUAL_COLUMNS
from monai_uq.studies.page import write_page
from monai_uq.studies.visits import VisitColumns, Visits
from monai_uq.uncertainty.conformal import INTERVAL_LEVEL

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    """Tables that :func:`study` returns, named as its CSV files.

    Attributes:
        alarm: says how the scans have drifted. Empty if they have not.
        notes: what else a reader must know.
    """

    page: Path
    alarm: str
    notes: list[str]
    groups: pd.DataFrame
    differences: pd.DataFrame
    changes: pd.DataFrame
    group_changes: pd.DataFrame
    change_differences: pd.DataFrame
    agreement: pd.DataFrame
    monitoring: pd.DataFrame
    to_label: pd.DataFrame
    dice_differences: pd.DataFrame


def study(
    run: str | Path,
    output_dir: str | Path,
    by: str | Sequence[str] | None = None,
    *,
    structures: Sequence[str | int] | None = None,
    width: float | str | None = None,
    seed: int = 0,
    rescans: str | Path | None = None,
    labelled_pairs: str | Path | None = None,
    level: float | None = None,
    since: Since = "first",
    visit: str | None = None,
    visits: Sequence[str] = (),
    date: str | None = None,
    date_order: DateOrder | None = None,
    track: str | None = None,
    monitor: str | Sequence[str] | None = None,
    report_names: bool = False,
) -> Study:
    """Analyse a run's volumes for change, group differences and drift.

    It writes each patient's change, the groups' means corrected for the model's bias, and ``study.html``.

    Void scans and outlines that were rejected in the viewer are left out and counted. The figures with them stand in
    the columns that end in ``_of_all``. Corrected outlines count with their new sizes. Once the random cases of
    ``to_label.csv`` are corrected or accepted in the viewer, they are the labels that correct the means.

    Args:
        run: the ``output_dir`` of :func:`predict` or :func:`evaluate`. Its list may give labels for some cases only.
        by: the column that makes the groups, or several. By default "group", "arm" or the like.
        structures: their names or labels. By default all.
        width: that a group's 95% interval should have, such as 0.5 or "10%". It sets how many cases are drawn to label.
        seed: of that draw.
        rescans: a run of patients who were scanned again with no true change, or of :func:`simulate_rescans`.
        labelled_pairs: a run of patients with two labelled visits. By default those of the run's calibration, or else
            the run's own.
        level: the share of true changes that their intervals hold. By default that of the run's intervals.
        since: whether a change is from the "first" visit or from the "previous".
        visit: the column of visits, if it has no usual heading.
        visits: their names in order, if neither they nor the dates show it.
        date: the column of dates, if it has no usual heading.
        date_order: "dmy" or "mdy", where dates such as 01/02/2024 leave it open.
        track: the column that tells apart what is followed in one patient, such as a nodule. By default "side".
        monitor: the columns by which the page shows the quality. By default "site", "scanner" and the like.
        report_names: show the patients' names on the page, which is then no longer fit to pass on.

    Example:
        >>> found = study("scored", "statistics")
        >>> print(found.groups[["group", "structure", "mean", "low", "high"]])
    """
    (cohort, marks), folder = read_reviewed(run), Path(output_dir).expanduser()
    columns = VisitColumns(visit, date, track, date_order, visits)
    of_study, labels = Visits(cohort, columns), cohort.labels_of(structures)
    of_rescans, of_pairs = (_other_visits(other, columns) for other in (rescans, labelled_pairs))
    if level is None:
        level = cohort.interval_level or INTERVAL_LEVEL
    limits = Limits.fit(of_study, labels, level, of_pairs, of_rescans)
    by = _columns(cohort, by, GROUP_HEADINGS)[: 1 if by is None else None]
    monitored = list(dict.fromkeys([*_columns(cohort, monitor, USUAL_COLUMNS), *by]))
    wanted = None if width is None else Width.parse(width)
    findings = Findings(of_study, marks, of_rescans, labels, by, monitored, limits, since, wanted, seed)
    page, paths = folder / "study.html", {name: folder / f"{name}.csv" for name in findings.tables}
    require_free([page, *paths.values()])
    for name, table in findings.tables.items():
        write_csv(table.to_dict("records"), paths[name], list(table.columns))
    write_page(findings, page, report_names)
    findings.reviewed.record(list(findings.tables["to_label"]["case"]), seed)
    _tell(findings, page)
    return Study(page, findings.alarm, findings.notes, **findings.tables)


def _columns(cohort: Cohort, given: str | Sequence[str] | None, usual: Sequence[str]) -> list[str]:
    if given is None:
        found = [cohort.column(None, [heading]) for heading in usual]
        return [column for column in found if column and cohort.categories(column).any()]
    return list(filter(None, map(cohort.column, [given] if isinstance(given, str) else given)))


def _other_visits(folder: str | Path | None, columns: VisitColumns) -> Visits | None:
    """Return the visits of a run of pairs. Its list need not have the columns that were named for the study's."""
    if folder is None:
        return None
    cohort, _ = read_reviewed(folder)
    visit, date, track = (name and cohort.column(None, [name]) for name in (columns.visit, columns.date, columns.track))
    return Visits(cohort, VisitColumns(visit, date, track, columns.date_order, columns.visits))


def _tell(findings: Findings, page: Path) -> None:
    tables, cohort = findings.tables, findings.cohort
    source = 'the column "patient"' if "patient" in cohort.run.list_columns else "the cases' names and files"
    logger.info("%d case(s) are of %d patient(s), by %s.", len(cohort.cases), cohort.patients.nunique(), source)
    if findings.by:
        sizes = ", ".join(f'{count} in "{group}"' for group, count in findings.group_sizes.items())
        logger.info("The patients are grouped by %s: %s.", " and ".join(findings.by), sizes)
    for message in filter(None, [findings.alarm, *findings.notes, doubt_on_patients(cohort.patients)]):
        logger.warning("%s", message)
    for name in ("groups", "changes"):
        for reason, count in tables[name]["reason"].value_counts().drop("", errors="ignore").head(3).items():
            logger.info("%d row(s) of %s.csv say: %s", count, name, reason)
    if damaged := list(cohort.cases.index[(cohort.exclusions == DAMAGED).any(axis=1)]):
        logger.warning("The corrected labels of %s cannot be read. The viewer says why.", listed(damaged))
    if drawn := list(tables["to_label"]["case"]):
        num_open = sum(not review_of(case, findings.marks) for case in drawn)
        logger.info(
            "%s has %d random case(s) to label, of which %d are neither corrected nor accepted. monai-uq review can "
            "put them first.",
            *(page.with_name("to_label.csv"), len(drawn), num_open),
        )
    logger.info("The study is in %s, with its tables beside it.", page)

"""The cases of a finished run as a study sees them: patients, columns, and sizes by case and structure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from monai_uq.base.errors import InputError
from monai_uq.base.findings import is_cut_off
from monai_uq.base.headings import EMPTY_CELLS, find_heading
from monai_uq.cases.lots import lot_of
from monai_uq.cases.names import patient_in
from monai_uq.runs.columns import RESTORE, SIZE_COLUMN, UNITS
from monai_uq.runs.frames import numbers_in
from monai_uq.runs.reader import Run
from monai_uq.runs.unfamiliar import is_void, unfamiliar_in

# The column of a list of simulated rescans that names the scan which each was made from.
SIMULATED_FROM = "simulated_from"


@dataclass(frozen=True)
class Cohort:
    """A run's cases that succeeded. Each frame has a row for each, and all but ``cases`` a column for each label.

    Attributes:
        cases: ``cases.csv``, with each one's "patient".
        failed: the names of the other cases.
        names: of the structures and unions, by their labels, such as "1" and "1+2".
        sizes, model_sizes: they differ once a corrected outline counts among the former.
        true_sizes: NaN without a label.
        is_calibrated: whether the size has an interval that may be quoted.
        exclusions: why a study leaves the size out, or "". Only ``exclusions.after_review`` fills this and the next.
        is_edited: whether the size is that of an outline which was corrected after the run.
    """

    run: Run
    cases: pd.DataFrame
    failed: list[str]
    names: dict[str, str]
    unit: str
    sizes: pd.DataFrame
    model_sizes: pd.DataFrame
    true_sizes: pd.DataFrame
    is_calibrated: pd.DataFrame
    exclusions: pd.DataFrame
    is_edited: pd.DataFrame

    @classmethod
    def read(cls, folder: str | Path) -> "Cohort":
        """Return the cases of the run in ``folder``, with the sizes that the run has measured."""
        run = Run(folder)
        if run.record.get("status") == "unfinished":
            raise InputError(f"{run.output_dir}: its run has not finished. Wait for it, or start it again.")
        cases = run.table("cases").set_index("case").sort_index()
        has_failed = cases["error"] != "" if "error" in cases else pd.Series(False, cases.index)
        failed, cases = list(cases.index[has_failed]), cases[~has_failed].copy()
        if cases.empty:
            raise InputError(f"{run.output_dir}: none of its cases has succeeded. Its cases.csv says why.")
        cases["patient"] = _patients(cases, run.output_dir)
        return _with_sizes(run, cases, failed)

    @property
    def patients(self) -> pd.Series:
        return self.cases["patient"]

    @cached_property
    def is_void(self) -> pd.DataFrame:
        """Whether no promise holds for each size, since its scan or its structure is unfamiliar or has failed."""
        rows = []
        for case in self.cases.index:
            structures = {row["label"]: row for row in self.run.structure_rows[case]}
            rows.append([is_void(self.run.case_rows[case], structures.get(label)) for label in self.names])
        return pd.DataFrame(rows, self.cases.index, list(self.names))

    @cached_property
    def was_cut_off(self) -> pd.DataFrame:
        """Whether the field of view cuts the model's outline of each structure."""
        cut = [{row["label"] for row in self.run.structure_rows[case] if is_cut_off(row)} for case in self.cases.index]
        return pd.DataFrame([[label in own for label in self.names] for own in cut], self.cases.index, list(self.names))

    @cached_property
    def is_cut_off(self) -> pd.DataFrame:
        """Whether each size is only a lower bound. It is none once the reader has taken its outline off the edge."""
        is_cut_off = self.was_cut_off.copy()
        for case in self.cases.index[(is_cut_off & self.is_edited).any(axis=1)]:
            now, before = self.run.outline_of(case), self.run.model_outline_of(case)
            for label in self.is_edited.columns[self.is_edited.loc[case]]:
                # In a padded scan the field of view ends before the grid does, where no correction shows it.
                if before.path.is_file() and before.reaches_the_edge(label) and not now.reaches_the_edge(label):
                    is_cut_off.loc[case, label] = False
        return is_cut_off

    @property
    def is_unfamiliar(self) -> pd.Series:
        """Whether each scan is unlike those of the calibration."""
        return pd.Series([bool(unfamiliar_in(self.run.case_rows[case])) for case in self.cases.index], self.cases.index)

    @cached_property
    def counts(self) -> pd.DataFrame:
        """Whether a study counts each size."""
        return self.exclusions == ""

    @cached_property
    def dices(self) -> pd.Series:
        """Each case's mean Dice over its structures, or NaN without a label."""
        if self.run.has_table("scores") and "mean_dice" in (scores := self.run.table("scores").set_index("case")):
            return numbers_in(scores, "mean_dice", self.run.table_path("scores")).reindex(self.cases.index)
        structures = self.run.table("structures")
        dices = numbers_in(structures, "dice", self.run.table_path("structures"))
        is_plain = ~structures["label"].str.contains("+", regex=False)
        return dices[is_plain].groupby(structures["case"]).mean().reindex(self.cases.index)

    @property
    def interval_level(self) -> float | None:
        """The level of the run's intervals, or None if it has none."""
        return next(iter(self.numbers("interval_level").dropna()), None)

    def numbers(self, column: str) -> pd.Series:
        """Return a column of ``cases.csv`` as numbers. All are NaN if it has no such column."""
        return numbers_in(self.cases, column, self.run.table_path("cases"))

    def column(self, given: str | None, usual: Iterable[str] = ()) -> str | None:
        """Return the heading that is ``given``, which must exist, or else the first of the ``usual`` that does."""
        found = find_heading(self.cases.columns, usual if given is None else [given])
        if found is None and given is not None:
            raise InputError(
                f"{self.run.output_dir / 'cases.csv'}: has no column {given!r}. Its list's columns are: "
                f"{', '.join(self.run.list_columns) or 'patient'}. Add it to the list and run again, "
                "which keeps the finished cases."
            )
        return found

    def categories(self, column: str) -> pd.Series:
        """Return a column's text, in one spelling for each value, and empty where it says "n/a" or the like."""
        texts = [self.run.case_rows[case].get(column, "") for case in self.cases.index]
        cells = (self.patients if column == "patient" else pd.Series(texts, self.cases.index)).str.strip()
        # "None" is a treatment, and "-" may be the opposite of "+".
        missing = {*EMPTY_CELLS} - {"none"} - ({"-"} if (cells == "+").any() else set())
        return _in_one_spelling(cells.mask(cells.str.casefold().isin(missing), ""))

    def labels_of(self, structures: Sequence[str | int] | None) -> list[str]:
        """Return the labels of these names or labels. By default they are all, with the unions first."""
        if not structures:
            return sorted(self.names, key=lambda label: "+" not in label)
        label_of = {name.casefold(): label for label, name in self.names.items()} | {key: key for key in self.names}
        for structure in structures:
            if str(structure).casefold() not in label_of:
                raise InputError(f"{self.run.output_dir}: has no {structure!r}, but: {', '.join(self.names.values())}.")
        return list(dict.fromkeys(label_of[str(structure).casefold()] for structure in structures))

    def one_scan_each(self) -> pd.Index:
        """Return a random case of each patient, in random order, since a patient's scans would count many times."""
        return self.patients[sorted(self.cases.index, key=lambda case: lot_of(case, of="case"))].drop_duplicates().index


def _patients(cases: pd.DataFrame, folder: Path) -> pd.Series:
    if "patient" not in cases:
        return cases.index.to_series().map(patient_in)
    unknown = cases.index[cases["patient"].str.casefold().isin(EMPTY_CELLS)]
    if len(unknown):
        raise InputError(
            f"{folder / 'cases.csv'}: {unknown[0]} has no patient. Give it one in the list, and run again."
        )
    patients = _in_one_spelling(cases["patient"])
    distinct = patients.drop_duplicates()
    # A spreadsheet strips the zeros from the rows that are typed into it.
    for _, alike in distinct.groupby(distinct.str.lstrip("0")):
        if len(alike) > 1:
            raise InputError(
                f"{folder / 'cases.csv'}: has the patients {' and '.join(alike)}, who may be one. In the list, spell "
                "one patient in one way, or two patients apart by more than zeros, and run again."
            )
    return patients


def _in_one_spelling(texts: pd.Series) -> pd.Series:
    """Return each text in the commonest of the spellings that differ from it only in capitals and spaces."""
    texts = texts.str.normalize("NFC").str.split().str.join(" ")
    bare = texts.str.casefold()
    spelling = dict(pd.DataFrame({"bare": bare, "text": texts}).value_counts().index[::-1].tolist())
    return bare.map(spelling)


def _with_sizes(run: Run, cases: pd.DataFrame, failed: list[str]) -> Cohort:
    structures, path = run.table("structures"), run.table_path("structures")
    structures = structures[structures["case"].isin(cases.index)]
    size_names = [name for name in UNITS if numbers_in(structures, name, path).notna().any()]
    if len(size_names) != 1:
        found = " and ".join(size_names) or "none"
        raise InputError(f"{path}: needs sizes in one unit, but has {found}. Run cases of one kind in one output_dir.")
    size_name, rows = size_names[0], structures.set_index(["case", "label"])
    names = dict(zip(structures["label"], structures["structure"], strict=True))
    for label in names:
        if not SIZE_COLUMN.fullmatch(f"{size_name}_{label}"):
            raise InputError(f"{path}: {label!r} is no label. {RESTORE}")
    labels = sorted(names, key=lambda label: ("+" in label, list(map(int, label.split("+")))))

    def wide(column: str) -> pd.DataFrame:
        """Return a column by case and label, with -1 where a model has written no row for a label not found."""
        return numbers_in(rows, column, path).unstack(fill_value=-1).reindex(cases.index, fill_value=-1)[labels]

    sizes, true_sizes = wide(size_name), wide(f"true_{size_name}")
    for label in labels:
        has_size = numbers_in(cases, f"{size_name}_{label}", run.table_path("cases")).notna()
        is_lost = ~np.isfinite(sizes[label]) | ((sizes[label] < 0) & has_size)
        if is_lost.any():
            raise InputError(f"{path}: lacks the size of {names[label]} in {is_lost.idxmax()}. {RESTORE}")
    return Cohort(
        run,
        cases,
        failed,
        names={label: names[label] for label in labels},
        unit=UNITS[size_name],
        sizes=sizes.clip(lower=0),
        model_sizes=sizes.clip(lower=0),
        true_sizes=true_sizes.clip(lower=0).where((true_sizes >= 0).any(axis=1), axis=0),
        is_calibrated=wide("calibrated") > 0,
        exclusions=pd.DataFrame("", cases.index, labels, dtype=object),
        is_edited=pd.DataFrame(False, cases.index, labels),
    )

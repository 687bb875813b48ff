"""The tables of a finished run, as numbers by case and structure."""

import hashlib
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from monai_uq.base.errors import InputError
from monai_uq.base.files import checksum
from monai_uq.base.headings import EMPTY_CELLS, find_heading
from monai_uq.cases.names import patient_in
from monai_uq.io.receipts import read_versioned
from monai_uq.io.tables import read_csv

logger = logging.getLogger(__name__)

# The column of a list of simulated rescans that names the scan which each was made from.
SIMULATED_FROM = "simulated_from"
UNITS = {"volume_ml": "ml", "area_mm2": "mm²", "pixels": "pixels"}
_SIZE_COLUMN = re.compile(rf"({'|'.join(UNITS)})_(\d+(?:\+\d+)*)")
_RESTORE = "Restore the table, or run again."


@dataclass(frozen=True)
class FinishedRun:
    """Each frame has a row for each case that succeeded. All but ``cases`` have a column for each label.

    Attributes:
        record: its ``run.json``, if it has one.
        cases: ``cases.csv`` as text, with each one's "patient".
        failed: the names of the other cases.
        names: of the structures and unions, by their labels, such as "1" and "1+2".
        true_sizes: NaN without a label.
        has_interval: whether the run has given the size one.
        is_calibrated: whether that interval may be quoted.
    """

    folder: Path
    record: dict[str, Any]
    cases: pd.DataFrame
    failed: list[str]
    names: dict[str, str]
    unit: str
    sizes: pd.DataFrame
    true_sizes: pd.DataFrame
    has_interval: pd.DataFrame
    is_calibrated: pd.DataFrame

    @classmethod
    def read(cls, folder: str | Path) -> "FinishedRun":
        folder = Path(folder).expanduser()
        record = read_versioned(folder / "run.json", 1)
        if not record and (folder / "run.json").exists():
            raise InputError(f"{folder / 'run.json'}: is damaged, or of a newer monai_uq. Restore it, or run again.")
        if record.get("status") == "unfinished":
            raise InputError(f"{folder}: its run has not finished. Wait for it, or start it again.")
        cases = read_table(folder, "cases.csv", record, unique=["case"])
        if cases is None:
            raise InputError(f"{folder}: holds no cases.csv. Give the output_dir of monai-uq predict or evaluate.")
        cases = cases.set_index("case").sort_index()
        has_failed = cases["error"] != "" if "error" in cases else pd.Series(False, cases.index)
        failed, cases = list(cases.index[has_failed]), cases[~has_failed].copy()
        if cases.empty:
            raise InputError(f"{folder}: none of its cases has succeeded. Its cases.csv says why.")
        cases["patient"] = _patients(cases, folder)
        structures = read_table(folder, "structures.csv", record, unique=["case", "label"])
        structures = _structures_in(cases) if structures is None else structures[structures["case"].isin(cases.index)]
        return cls(folder, record, cases, failed, **_by_structure(structures, cases, folder / "structures.csv"))

    @property
    def patients(self) -> pd.Series:
        return self.cases["patient"]

    @property
    def is_void(self) -> pd.Series:
        """Whether a scan is unfamiliar or its prediction has failed. A calibrated run then withholds all intervals."""
        return self.numbers("familiarity").notna() & ~self.has_interval.any(axis=1)

    def numbers(self, column: str) -> pd.Series:
        """Of ``cases.csv``. NaN if it has no such column."""
        return as_numbers(self.cases, column, self.folder / "cases.csv")

    def column(self, given: str | None, usual: Iterable[str] = ()) -> str | None:
        """The heading that the user has ``given``, which must exist; or else the first of the ``usual`` that does."""
        found = find_heading(self.cases.columns, usual if given is None else [given])
        if found is None and given is not None:
            headings = list(self.cases.columns)
            own = headings[headings.index("report_id") + 1 :] if "report_id" in headings else ["patient"]
            raise InputError(
                f"{self.folder / 'cases.csv'}: has no column {given!r}. Its list's columns are: "
                f"{', '.join(heading for heading in own if heading != 'error')}. Add it to the list and run again, "
                "which keeps the finished cases."
            )
        return found

    def categories(self, column: str) -> pd.Series:
        """A column's text, in one spelling for each value, and empty where it says "n/a" or the like."""
        cells = self.cases[column].str.strip()
        # "None" is a treatment, and "-" may be the opposite of "+".
        missing = {*EMPTY_CELLS} - {"none"} - ({"-"} if (cells == "+").any() else set())
        return _in_one_spelling(cells.mask(cells.str.casefold().isin(missing), ""))

    def labels_of(self, structures: Sequence[str | int] | None) -> list[str]:
        """Of these names or labels. By default all, with the unions first."""
        if not structures:
            return sorted(self.names, key=lambda label: "+" not in label)
        label_of = {name.casefold(): label for label, name in self.names.items()} | {key: key for key in self.names}
        for structure in structures:
            if str(structure).casefold() not in label_of:
                raise InputError(f"{self.folder}: has no {structure!r}, but: {', '.join(self.names.values())}.")
        return list(dict.fromkeys(label_of[str(structure).casefold()] for structure in structures))

    def lots(self, seed: int, of: str = "patient") -> pd.Series:
        """For each case, a random number that depends on its "patient" or its "case" alone, and so survives a rerun."""
        names = self.patients if of == "patient" else self.cases.index.to_series()
        return names.map(lambda name: int(hashlib.sha256(f"{seed} {of} {name}".encode()).hexdigest()[:13], 16))

    def one_scan_each(self) -> pd.Index:
        """A random case of each patient, in random order. A patient's scans are alike, and would count many times."""
        return self.patients[self.lots(0, "case").sort_values().index].drop_duplicates().index


def read_table(folder: Path, name: str, record: dict[str, Any], unique: Sequence[str] = ()) -> pd.DataFrame | None:
    """As text. None if it is not there, or is left over from an earlier run."""
    path = folder / name
    if not path.is_file() or name in record.get("left_over", ()):
        return None
    if record.get("outputs", {}).get(name) not in (None, checksum(path)):
        logger.warning("%s: has been changed since its run.", path)
    rows = read_csv(path)
    table = pd.DataFrame(rows, dtype=object) if rows else pd.DataFrame(columns=["case", *unique[1:]], dtype=object)
    require_columns(table, unique, path)
    if unique and table.duplicated(unique).any():
        raise InputError(f"{path}: has two rows for {table['case'][table.duplicated(unique)].iloc[0]}. {_RESTORE}")
    return table


def require_columns(table: pd.DataFrame, columns: Iterable[str], path: Path) -> None:
    for column in columns:
        if column not in table:
            raise InputError(f"{path}: has no column {column!r}. {_RESTORE}")


def as_numbers(table: pd.DataFrame, column: str, path: Path) -> pd.Series:
    """NaN for an empty cell, or if there is no such column. A spreadsheet may have saved decimal commas."""
    if column not in table:
        return pd.Series(np.nan, table.index)
    cells = table[column]
    numbers = pd.to_numeric(cells, errors="coerce").astype(float)
    unread = cells[numbers.isna() & (cells != "")]
    if unread.empty:
        return numbers
    # 1,234 alone may be either.
    if not (unread.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all() or cells.str.contains(".", regex=False).any()):
        numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
        unread = cells[numbers.isna() & (cells != "")]
    if not unread.empty:
        raise InputError(f"{path}: {unread.iloc[0]!r} under {column} is no plain number. {_RESTORE}")
    return numbers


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
    """Capitals and spaces make no other value. The commonest spelling stands for all."""
    texts = texts.str.normalize("NFC").str.split().str.join(" ")
    bare = texts.str.casefold()
    spelling = dict(pd.DataFrame({"bare": bare, "text": texts}).value_counts().index[::-1].tolist())
    return bare.map(spelling)


def _structures_in(cases: pd.DataFrame) -> pd.DataFrame:
    """Version 0.1.0 wrote no ``structures.csv``."""
    parts = [pd.DataFrame(columns=["case", "label", "structure"])]
    for found in filter(None, map(_SIZE_COLUMN.fullmatch, cases.columns)):
        part = {"case": cases.index, "label": found[2], "structure": f"label {found[2]}", found[1]: cases[found[0]]}
        part |= {f"{found[1]}_low": cases.get(f"{found[0]}_low", ""), "calibrated": cases.get("calibrated", "")}
        parts.append(pd.DataFrame(part))
    return pd.concat(parts, ignore_index=True).fillna("")


def _by_structure(structures: pd.DataFrame, cases: pd.DataFrame, path: Path) -> dict[str, Any]:
    size_names = [name for name in UNITS if name in structures and (structures[name] != "").any()]
    if len(size_names) != 1:
        found = " and ".join(size_names) or "none"
        raise InputError(f"{path}: needs sizes in one unit, but has {found}. Run cases of one kind in one output_dir.")
    require_columns(structures, ["structure"], path)
    size_name, rows = size_names[0], structures.set_index(["case", "label"])
    for label in set(structures["label"]):
        if not _SIZE_COLUMN.fullmatch(f"{size_name}_{label}"):
            raise InputError(f"{path}: {label!r} is no label. {_RESTORE}")
    names = dict(zip(structures["label"], structures["structure"], strict=True))
    labels = sorted(names, key=lambda label: ("+" in label, list(map(int, label.split("+")))))

    def wide(values: pd.Series, without_row: float) -> pd.DataFrame:
        return values.unstack(fill_value=without_row).reindex(cases.index, fill_value=without_row)[labels]

    # A model that finds whichever labels a scan holds writes no row for the others.
    sizes = wide(as_numbers(rows, size_name, path), -1)
    for label in labels:
        is_lost = ~np.isfinite(sizes[label]) | ((sizes[label] < 0) & (cases.get(f"{size_name}_{label}", "") != ""))
        if is_lost.any():
            raise InputError(f"{path}: lacks the size of {names[label]} in {is_lost.idxmax()}. {_RESTORE}")
    true_sizes = wide(as_numbers(rows, f"true_{size_name}", path), -1)
    is_labelled = (true_sizes >= 0).any(axis=1)
    is_calibrated = rows.get("calibrated", pd.Series("", rows.index)).str.casefold() == "true"
    return {
        "names": {label: names[label] for label in labels},
        "unit": UNITS[size_name],
        "sizes": sizes.clip(lower=0),
        "true_sizes": true_sizes.clip(lower=0).where(is_labelled, axis=0),
        "has_interval": wide(as_numbers(rows, f"{size_name}_low", path).notna(), False),
        "is_calibrated": wide(is_calibrated, False),
    }

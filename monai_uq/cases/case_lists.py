"""A list of cases in a CSV file, as a spreadsheet saves it."""

import csv
import io
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import charset_normalizer

from monai_uq.base.errors import InputError
from monai_uq.cases.case import LABEL_NAMES, Case, by_name, listed_path
from monai_uq.cases.folders import Scan, name_apart, scan_at
from monai_uq.io.dicom_files import is_dicom_file
from monai_uq.io.images import has_image_ending

logger = logging.getLogger(__name__)

_SPREADSHEET_ENDINGS = (".xlsx", ".xls", ".ods", ".numbers")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Otherwise all whose patient is "n/a" would be one person.
_EMPTY_CELLS = ("", "-", "?", "na", "n/a", "#n/a", "nan", "null", "none", "unknown")
_ROLES = {"image": "image", "images": "image", "case": "case", "patient": "patient", "subject": "patient"}
_FIX = 'Head the columns "image" (or each with its sequence), and optionally "label", "case" and "patient".'


def is_case_list(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in (".csv", ".tsv", ".txt", *_SPREADSHEET_ENDINGS)


def read_case_list(
    path: Path, channels: Sequence[str] | None = None, labelled: bool = False, label_name: str | None = None
) -> tuple[list[Case], list[str]]:
    """The cases of a list, and the names of the columns that hold their images.

    Args:
        channels: the columns to take, in order, unless one is headed "image". By default all that hold images.
        labelled: whether each case needs its "label".
        label_name: heading of the labels, if it is none of the usual ones.
    """
    roles = _ROLES | dict.fromkeys(LABEL_NAMES if label_name is None else [_plain(label_name)], "label")
    table = _read_table(path, roles, {"image", "label", *map(_plain, channels or ())})
    if "image" in table.headings and not (channels and {*map(_plain, channels)} <= {*table.headings}):
        channels = ["image"]
    elif channels is None:
        others = [name for name in table.headings if name not in ("", "case", "patient", "label", *LABEL_NAMES)]
        channels = list(filter(table.holds_images, others))
    if not channels:
        raise InputError(f"{path}: no column holds images. {_FIX}")
    images = list(zip(*(table.paths(_plain(name)) for name in channels), strict=True))
    columns: dict[str, list] = {"image": [str(it[0]) if len(it) == 1 else list(map(str, it)) for it in images]}
    columns["case"] = table.names("case") if "case" in table.headings else _default_names(images)
    if "patient" in table.headings:
        columns["patient"] = table.cells("patient")
    if labelled:
        columns["label"] = list(map(str, table.paths("label")))
    if unused := [it for it in table.headings if it not in ("", "label", *columns, *map(_plain, channels))]:
        logger.info("%s: these columns are not used: %s.", path, ", ".join(unused))
    cases = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return by_name(cases), list(channels)


@dataclass(frozen=True)
class _Table:
    """Headings in their plain form, and the rows below them by line number."""

    path: Path
    headings: list[str]
    rows: dict[int, list[str]]

    def cells(self, heading: str) -> list[str]:
        if (count := self.headings.count(heading)) != 1:
            found = ", ".join(filter(None, self.headings))
            raise InputError(f"{self.path}: needs one column {heading!r}, but has {count} among: {found}. {_FIX}")
        index = self.headings.index(heading)
        for line, row in self.rows.items():
            if row[index].lower() in _EMPTY_CELLS:
                raise InputError(f"{self.path}: line {line} has no {heading}. Fill the cell, or remove the row.")
        return [row[index] for row in self.rows.values()]

    def paths(self, heading: str) -> list[Path]:
        return [listed_path(self.path.parent, cell) for cell in self.cells(heading)]

    def names(self, heading: str) -> list[str]:
        for line, name in zip(self.rows, names := self.cells(heading), strict=True):
            if re.search(r'^\.|[/\\:*?"<>|\x00-\x1f]', name):
                raise InputError(f"{self.path}: line {line} has the {heading} {name!r}, which cannot name a folder.")
        return names

    def holds_images(self, heading: str) -> bool:
        cells = (row[self.headings.index(heading)] for row in self.rows.values())
        paths = (listed_path(self.path.parent, cell) for cell in cells if cell.strip("./"))
        return any(has_image_ending(path) or _is_series(path) for path in paths)


def _is_series(path: Path) -> bool:
    try:
        return any(map(is_dicom_file, path.iterdir() if path.is_dir() else [path]))
    except (OSError, ValueError):  # A note that is too long or odd for a path.
        return False


def _read_table(path: Path, roles: dict[str, str], wanted: set[str]) -> _Table:
    """The table under the first row that, split at commas, semicolons or tabs, has one of the ``wanted`` headings."""
    if path.suffix.lower() in _SPREADSHEET_ENDINGS:
        raise InputError(f'{path}: is a workbook. Save its list of cases as "CSV UTF-8".')
    try:
        text = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=100).best() or ""
        readings = [_split(str(text), delimiter) for delimiter in ",;\t"]
    except (OSError, csv.Error) as error:
        raise InputError(f'{path}: cannot be read as text ({error}). Save it as "CSV UTF-8".') from error
    headers = [
        (line, headings, rows)
        for rows in readings
        for line, row in rows.items()
        if wanted.intersection(headings := [roles.get(_plain(cell), _plain(cell)) for cell in row])
    ]
    if not headers:
        raise InputError(f'{path}: has no row of headings. {_FIX} Save it as "CSV UTF-8".')
    # A title such as "Images" has fewer cells than the true headings below it.
    start, headings, rows = max(headers, key=lambda it: (len({*it[1]} & {*wanted, *roles.values()}), -it[0]))
    below = {line: row for line, row in rows.items() if line > start and row != rows[start]}
    if not below:
        raise InputError(f"{path}: lists no cases below its headings.")
    for line, row in below.items():
        if any(row[len(headings) :]):
            raise InputError(f"{path}: line {line} has more cells than there are headings. Put quotes around its text.")
    return _Table(path, headings, {line: row + [""] * len(headings) for line, row in below.items()})


def _split(text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return {line: row for line, row in rows if any(row)}


def _plain(heading: str) -> str:
    """The same for "patient", "Patient ID" and "patient_name", or for "Image path" and "image"."""
    return re.sub(r"(?<=.)(id|name|path|file|filename|filepath)$", "", re.sub(r"[\W_]+", "", heading.lower()))


def _default_names(images: Sequence[Sequence[Path]]) -> list[str]:
    """After the file or, for several sequences, after what their files' names share, or else after their folder."""
    scans = []
    for paths in images:
        stems = [re.split(r"(?=[-_. ])", scan_at(path).name) for path in paths]
        shared = "".join(parts[0] for parts in takewhile(lambda it: len(set(it)) == 1, zip(*stems, strict=False)))
        scans.append(Scan(paths[0], shared) if shared else scan_at(paths[0].parent))
    return name_apart(scans)

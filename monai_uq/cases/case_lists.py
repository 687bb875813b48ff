"""A list of cases in a CSV file or a workbook, as a spreadsheet saves it."""

import csv
import io
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

import charset_normalizer

from monai_uq.base.errors import InputError
from monai_uq.base.headings import EMPTY_CELLS, plain_heading
from monai_uq.cases.case import LABEL_NAMES, Case, by_name, can_name_folder, listed_path, log_raters
from monai_uq.cases.folders import FoundImage, name_apart, scan_at
from monai_uq.cases.names import rater_names
from monai_uq.cases.workbooks import WORKBOOK_ENDINGS, read_sheets
from monai_uq.io.dicom_files import is_dicom_file
from monai_uq.io.images import has_image_ending, has_unread_ending
from monai_uq.io.pictures import is_picture

logger = logging.getLogger(__name__)

_UNREAD_WORKBOOKS = (".xls", ".ods", ".numbers")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# No Western word is made of accented letters alone. One of another alphabet looks so when read as Windows-1252.
_OTHER_ALPHABET = re.compile(r"(?<![A-Za-z\xa1-\xff])[\xa1-\xff]{2,}(?![A-Za-z\xa1-\xff])")
_UNKNOWN_ENCODING = 'its encoding is not UTF-8, UTF-16 or Windows-1252. Save it as "CSV UTF-8".'
_LINE_BREAK = re.compile(r"[\r\n]")
_ROLES = {"image": "image", "images": "image", "case": "case", "patient": "patient", "subject": "patient"}
_ROLES |= dict.fromkeys(("usubj", "subj", "patientno", "patientnumber", "subjectno", "subjectnumber"), "patient")
_ROLES |= {"participant": "patient", "mrn": "patient", "reader": "rater", "annotator": "rater", "observer": "rater"}
# Headings that mean the images where no column is headed so, or where that one holds their names.
_FILE_HEADINGS = ("file", "path", "filename", "filepath", "scan", "volume")
_FOR_SOME_LABELS = " For a study with labels for some cases only, use monai-uq predict."
_FIX = 'Head the columns "image" (or each with its sequence), and optionally "label", "case" and "patient".'

# The rows that are not empty, by their line.
_Rows = dict[int, list[str]]
# The line of a row that may be the headings, their plain forms, and the delimiter or the sheet that gives them.
_Header = tuple[int, list[str], str]


def is_case_list(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in (".csv", ".tsv", ".txt", *WORKBOOK_ENDINGS, *_UNREAD_WORKBOOKS)


def read_case_list(
    path: Path, channels: Sequence[str] | None = None, labelled: bool = False, label_name: str | None = None
) -> tuple[list[Case], list[str]]:
    """Return the cases of a list, and the names of the columns that hold their images.

    Args:
        channels: the columns to take, in order, unless one is headed "image". By default all that hold images.
        labelled: whether each case needs its label.
        label_name: heading of the labels, if it is none of the usual ones.
    """
    table = _read_table(path, channels or (), label_name)
    raters = table.rater_columns()
    if "image" in table.headings and not (channels and {*map(plain_heading, channels)} <= {*table.headings}):
        channels = ["image"]
    elif channels is None:
        others = [
            name for name in table.headings if name not in ("", "case", "patient", "label", *LABEL_NAMES, *raters)
        ]
        channels = list(filter(table.holds_images, others))
    if not channels:
        raise InputError(f"{path}: no column holds images. {_FIX}")
    images = list(zip(*(table.paths(plain_heading(name)) for name in channels), strict=True))
    names = table.names("case") if "case" in table.headings else _default_names(images)
    patients = table.cells("patient") if "patient" in table.headings else [None] * len(names)
    labels: Sequence[tuple[Path, ...]] = [()] * len(names)
    if labelled:
        labels = table.labels(raters) if raters else [(label,) for label in table.paths("label")]
    cases = [Case(*row) for row in zip(names, images, labels, patients, strict=True)]
    if labelled and raters:
        log_raters(path, raters, cases)
    elif "rater" in table.headings:
        cases = _join_raters(cases)
        logger.info("%s: the rows of one image are taken as its raters' labels.", path)
    return by_name(cases), list(channels)


@dataclass(frozen=True)
class ListedRow:
    """One row of a list, whatever the model takes of it.

    Attributes:
        case: its name, if the list has such a column.
        files: all its images.
        labels: none, one, or one a rater.
        columns: the text in the list's own columns, by their headings as they were typed.
    """

    case: str | None
    files: list[Path]
    labels: list[Path]
    columns: dict[str, str]


def read_listed_rows(path: Path, channels: Sequence[str] = ()) -> list[ListedRow]:
    table = _read_table(path, channels)
    raters = table.rater_columns() or ["label"]
    with_files, with_labels, own = [], [], dict[str, int]()
    for index, (title, heading) in enumerate(zip(table.titles, table.headings, strict=True)):
        if heading in ("case", "patient", "rater"):
            continue
        is_blank = all(row[index].lower() in EMPTY_CELLS for row in table.rows.values())
        if heading in raters and (is_blank or table.names_labels(index)):
            with_labels.append(index)
        elif heading == "image" or table.column_holds_images(index):
            with_files.append(index)
        elif title:
            own[f"{title} ({index + 1})" if title in own else title] = index

    def paths(row: list[str], columns: list[int]) -> list[Path]:
        return [listed_path(path.parent, row[index]) for index in columns if row[index].lower() not in EMPTY_CELLS]

    return [
        ListedRow(
            row[table.headings.index("case")] if "case" in table.headings else None,
            paths(row, with_files),
            paths(row, with_labels),
            {title: row[index] for title, index in own.items()},
        )
        for row in table.rows.values()
    ]


@dataclass(frozen=True)
class _Table:
    """Headings as they were typed and in their plain form, and the rows below them by line number."""

    path: Path
    titles: list[str]
    headings: list[str]
    rows: dict[int, list[str]]
    is_unicode: bool

    def cells(self, heading: str) -> list[str]:
        count = self.headings.count(heading)
        if count != 1:
            found = ", ".join(filter(None, self.titles))
            raise InputError(f"{self.path}: needs one column {heading!r}, but has {count} among: {found}. {_FIX}")
        index = self.headings.index(heading)
        for line, row in self.rows.items():
            if row[index].lower() in EMPTY_CELLS:
                fix = _FOR_SOME_LABELS if heading == "label" else ""
                raise InputError(f"{self.path}: line {line} has no {heading}. Fill the cell, or remove the row.{fix}")
            if not self.is_unicode and _OTHER_ALPHABET.search(row[index]):
                raise InputError(f"{self.path}: line {line} reads as {row[index]!r}, so {_UNKNOWN_ENCODING}")
        return [row[index] for row in self.rows.values()]

    def paths(self, heading: str) -> list[Path]:
        return [listed_path(self.path.parent, cell) for cell in self.cells(heading)]

    def rater_columns(self) -> list[str]:
        # The heading comes first, since a column of plain text costs a look at the disk for each cell.
        with_files = [
            name for name in self.headings if name == "label" or (rater_names([name]) and self.holds_images(name))
        ]
        return rater_names(with_files, "label" if "label" in with_files else None)

    def labels(self, raters: Sequence[str]) -> list[tuple[Path, ...]]:
        """Return each row's labels. An empty cell is a rater who has not seen the case."""
        columns, labels = [index for index, name in enumerate(self.headings) if name in raters], []
        for line, row in self.rows.items():
            cells = [row[column] for column in columns if row[column].lower() not in EMPTY_CELLS]
            if not cells:
                raise InputError(
                    f"{self.path}: line {line} has no label. Fill a cell, or remove the row.{_FOR_SOME_LABELS}"
                )
            labels.append(tuple(listed_path(self.path.parent, cell) for cell in cells))
        return labels

    def names(self, heading: str) -> list[str]:
        for line, name in zip(self.rows, names := self.cells(heading), strict=True):
            if not can_name_folder(name):
                raise InputError(f"{self.path}: line {line} has the {heading} {name!r}, which cannot name a folder.")
        return names

    def holds_images(self, heading: str) -> bool:
        return self.column_holds_images(self.headings.index(heading))

    def with_roles_settled(self) -> "_Table":
        """Where several columns could have one role, as "Image ID" and "File", give it to the one with the files."""
        headings = list(self.headings)
        for role, others in (("image", _FILE_HEADINGS), ("label", ())):
            columns = [index for index, heading in enumerate(headings) if heading in (role, *others)]
            with_files = list(filter(self.column_holds_images, columns))
            own = [index for index in with_files if headings[index] == role]
            if own:
                with_files = own
            if len(with_files) != 1:
                continue
            for index in columns:
                if index == with_files[0]:
                    headings[index] = role
                elif headings[index] == role:
                    headings[index] = "case" if role == "image" and "case" not in headings else ""
        titles = list(self.titles)
        for role in ("patient", "case"):
            columns = [index for index, heading in enumerate(headings) if heading == role]
            ids = [index for index in columns if re.search(r"(id|mrn)\W*$", titles[index], re.IGNORECASE)]
            # An ID is surer than a name, and the name then stays out of the tables.
            for index in {*columns} - {*ids} if len(ids) == 1 else ():
                headings[index] = titles[index] = ""
        return replace(self, titles=titles, headings=headings)

    def names_labels(self, column: int) -> bool:
        """Return whether a column holds labels, as files or folders of masks. Words such as "benign" are none."""
        cells = [listed_path(self.path.parent, row[column]) for row in self.rows.values() if row[column].strip("./ ")]
        return self.column_holds_images(column) or any(map(os.path.isdir, cells))

    def column_holds_images(self, column: int) -> bool:
        return any(_names_image(self.path.parent, row[column]) for row in self.rows.values())


def _join_raters(rows: Sequence[Case]) -> list[Case]:
    """Rows that differ only in their label are one case."""
    alike: dict[tuple[object, ...], list[Case]] = {}
    for row in rows:
        alike.setdefault((row.name, row.images, row.patient), []).append(row)
    return [
        replace(own[0], labels=tuple(dict.fromkeys(label for row in own for label in row.labels)))
        for own in alike.values()
    ]


def _names_image(folder: Path, cell: str) -> bool:
    if not cell.strip('./ "'):
        return False
    path = listed_path(folder, cell)
    return has_image_ending(path) or has_unread_ending(path) or is_picture(path) or _is_series(path)


def _is_series(path: Path) -> bool:
    try:
        return any(map(is_dicom_file, path.iterdir() if path.is_dir() else [path]))
    except (OSError, ValueError):  # A note that is too long or odd for a path.
        return False


def _read_table(path: Path, channels: Sequence[str], label_name: str | None = None) -> _Table:
    """Return the table under the first row that, split at commas, semicolons or tabs, has a heading that we know."""
    roles = _ROLES | dict.fromkeys(LABEL_NAMES if label_name is None else [plain_heading(label_name)], "label")
    wanted = {"image", "label", "case", *_FILE_HEADINGS, *map(plain_heading, channels)}
    if path.suffix.lower() in _UNREAD_WORKBOOKS:
        raise InputError(f'{path}: is a workbook in a format that is not read. Save it as .xlsx or as "CSV UTF-8".')
    is_workbook = path.suffix.lower() in WORKBOOK_ENDINGS
    readings, is_unicode = (read_sheets(path), True) if is_workbook else _read_with_each_delimiter(path)
    headers = [
        (line, headings, reading)
        for reading, rows in readings.items()
        for line, row in rows.items()
        if wanted.intersection(headings := [roles.get(plain_heading(cell), plain_heading(cell)) for cell in row])
    ]
    if not headers:
        raise InputError(
            f"{path}: has no row of headings. {_FIX}" + ("" if is_workbook else ' Save it as "CSV UTF-8".')
        )
    if is_workbook:
        headers = _of_the_sheet_with_images(path, readings, headers)
    # A title such as "Images" has fewer cells than the true headings below it.
    start, headings, reading = max(headers, key=lambda part: (len({*part[1]} & {*wanted, *roles.values()}), -part[0]))
    rows = readings[reading]
    if not is_workbook:
        _refuse_swallowed_rows(path, rows, delimiter=reading)
    below = {line: row for line, row in rows.items() if line > start and row != rows[start]}
    if not below:
        raise InputError(f"{path}: lists no cases below its headings.")
    for line, row in below.items():
        if any(row[len(headings) :]):
            raise InputError(f"{path}: line {line} has more cells than there are headings. Put quotes around its text.")
    padded = {line: row + [""] * len(headings) for line, row in below.items()}
    return _Table(path, rows[start], headings, padded, is_unicode).with_roles_settled()


def _read_with_each_delimiter(path: Path) -> tuple[dict[str, _Rows], bool]:
    """Return a text file's rows as each delimiter splits them, and whether its encoding holds every alphabet."""
    try:
        text = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=100).best()
        readings = {delimiter: _split(str(text), delimiter) for delimiter in ",;\t"}
    except (OSError, csv.Error) as error:
        raise InputError(f'{path}: cannot be read as text ({error}). Save it as "CSV UTF-8".') from error
    if text is None:
        raise InputError(f"{path}: {_UNKNOWN_ENCODING}")
    return readings, text.encoding != "cp1252"


def _of_the_sheet_with_images(path: Path, sheets: dict[str, _Rows], headers: list[_Header]) -> list[_Header]:
    """Return the rows of headings on the one sheet that names images. Others may hold notes or clinical data."""
    with_images = [
        name
        for name in dict.fromkeys(name for _, _, name in headers)
        if any(_names_image(path.parent, cell) for row in sheets[name].values() for cell in row)
    ]
    if len(with_images) > 1:
        raise InputError(f"{path}: the sheets {', '.join(with_images)} all list images. Hide all but one, and save it.")
    return [header for header in headers if header[2] in with_images] or headers


def _refuse_swallowed_rows(path: Path, rows: dict[int, list[str]], delimiter: str) -> None:
    """A stray quote, as in an inch or a ditto mark, makes one cell of all up to the next quote."""
    for line, row in rows.items():
        for cell in row:
            parts = re.split(rf"[{delimiter}\r\n]", cell)
            if _spans_rows(cell, delimiter) and any(_names_image(path.parent, part) for part in parts):
                raise InputError(
                    f"{path}: a quote in line {line} is not closed there, and hides the rows below it. "
                    "Remove it, or save the list from a spreadsheet."
                )


def _split(text: str, delimiter: str) -> dict[int, list[str]]:
    """Return the rows that are not empty, by the line on which each begins."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows, line = {}, 1
    for row in reader:
        if any(cell.strip() for cell in row):
            rows[line] = [cell if _spans_rows(cell, delimiter) else cell.strip() for cell in row]
        line = reader.line_num + 1
    return rows


def _spans_rows(cell: str, delimiter: str) -> bool:
    """A line break that only ends a cell is a slip of the typist."""
    return bool(_LINE_BREAK.search(cell if delimiter in cell else cell.rstrip()))


def _default_names(images: Sequence[Sequence[Path]]) -> list[str]:
    """Return each case's name: its file's, or for several sequences what their names share, or else their folder's."""
    scans = []
    for paths in images:
        stems = [re.split(r"(?=[-_. ])", scan_at(path).name) for path in paths]
        shared = "".join(parts[0] for parts in takewhile(lambda part: len(set(part)) == 1, zip(*stems, strict=False)))
        scans.append(FoundImage(paths[0], shared) if shared else scan_at(paths[0].parent))
    return name_apart(scans)

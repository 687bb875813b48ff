"""The names of a label's values: in a NIfTI header, or in a table of ITK-SNAP, 3D Slicer or FreeSurfer beside it."""

import csv
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

from nibabel.nifti1 import Nifti1Extension

from monai_uq.base.colours import colour_of
from monai_uq.base.errors import InputError
from monai_uq.io.formats import PathLike, is_nifti, naming_damage
from monai_uq.io.nifti import read_nifti_extensions
from monai_uq.io.structure_names import plain_name
from monai_uq.io.tables import read_saved_text

_TABLE_ENDINGS = (".txt", ".label", ".ctbl", ".ctab", ".lut", ".csv")
_MAX_TABLE_BYTES, _MAX_TITLE_LINES = 1 << 20, 10
# ITK-SNAP has a value, a colour, three settings and a name. Slicer and FreeSurfer have a value, a name and a colour.
_ITK_SNAP_ROW = re.compile(r'(?P<value>\d+)(?:\s+[\d.,]+){6}\s+"(?P<name>.*)"')
_COLOUR_ROW = re.compile(r"(?P<value>\d+)\s+(?P<name>(?=.*[^\d\s.,-])\S.*?)(?:\s+[012]?\d?\d){4}(?:\s+#.*)?")
# Slicer calls the table of one label NAME_ColorTable.
_OF_ONE_LABEL = re.compile(r"(?P<stem>.+?)(?:[-_ .](?:colortable|labels|lut))?", re.IGNORECASE)
# A table beside such a folder is the data set's.
_PART_OF_A_DATA_SET = re.compile(r"labels|masks|segmentations|rater|member|fold[-_ ]?\d", re.IGNORECASE)
# Slicer's unused entry, and what TotalSegmentator calls a value whose name it does not know.
_NO_NAME = re.compile(r"\(none\)|L\d+\.0")


def value_names(path: PathLike) -> dict[int, str]:
    """Return the name of each value of a label file, from its own header or else from the table that goes with it.

    The background and placeholders such as "Label 3" are left out, so most files give an empty dictionary.
    """
    path = Path(path)
    names = _names_in_header(path) if is_nifti(path) and path.is_file() else {}
    if names:
        return names
    tables = label_tables_of(path)
    for table in tables:
        for value, name in _read_table(table).items():
            if plain_name(names.setdefault(value, name)) != plain_name(name):
                raise InputError(
                    f"{table}: calls the value {value} {name!r}, but another table beside it calls it "
                    f"{names[value]!r}. Keep the one that describes {path.name}."
                )
    return names


def label_tables_of(path: Path) -> list[Path]:
    """Return the tables of a label file: those named after it, or else its folder's, or else its data set's."""
    folder = path.absolute().parent
    if not path.is_file():
        return []
    beside = _text_files_in(folder, folder.stat().st_mtime_ns)
    groups = [beside.get(_stem(path), []), beside.get("", [])]
    if _PART_OF_A_DATA_SET.match(folder.name):
        groups.append(_text_files_in(folder.parent, folder.parent.stat().st_mtime_ns).get("", []))
    return next(filter(None, (list(filter(_is_table, group)) for group in groups)), [])


def names_extension(names: Mapping[int, str]) -> Nifti1Extension:
    """Return a NIfTI header extension with these names, as TotalSegmentator writes and reads it."""
    root = ElementTree.Element("CaretExtension")
    volume = ElementTree.SubElement(root, "VolumeInformation", Index="0")
    table = ElementTree.SubElement(volume, "LabelTable")
    for value, name in names.items():
        red, green, blue = (f"{part / 255:.4g}" for part in bytes.fromhex(colour_of(value)[1:]))
        entry = ElementTree.SubElement(table, "Label", Key=str(value), Red=red, Green=green, Blue=blue, Alpha="1")
        entry.text = "".join(letter if letter.isprintable() else " " for letter in name)
    ElementTree.SubElement(volume, "VolumeType").text = "Label"
    # TotalSegmentator uses the code 0, and its reader fails on Caret's own code.
    return Nifti1Extension(0, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _names_in_header(path: Path) -> dict[int, str]:
    with naming_damage(path):
        extension = re.search(rb"(?s)<CaretExtension.*?</CaretExtension>", read_nifti_extensions(path))
    if not extension:
        return {}
    try:
        entries = ElementTree.fromstring(extension[0]).findall("VolumeInformation[1]/LabelTable/Label")
        return _real_names({int(entry.get("Key", entry.get("Index", ""))): entry.text or "" for entry in entries})
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{path}: the label table in its header is damaged ({error}). Export it again.") from error


@lru_cache(maxsize=64)
def _text_files_in(folder: Path, changed_at: int) -> dict[str, list[Path]]:
    """Return the files that may be tables, by the stem of the file that each is named after, or else under "".

    ``changed_at`` only tells the cache when to list the folder again.
    """
    paths = sorted(path for path in folder.glob("*.*") if not path.name.startswith("."))
    stems = {_stem(path) for path in paths if path.suffix.lower() not in _TABLE_ENDINGS}
    by_stem: dict[str, list[Path]] = {}
    for path in paths:
        named = _OF_ONE_LABEL.fullmatch(path.stem)
        if named and path.suffix.lower() in _TABLE_ENDINGS and path.is_file():
            stem = next((stem for stem in (path.stem.casefold(), named["stem"].casefold()) if stem in stems), "")
            by_stem.setdefault(stem, []).append(path)
    return by_stem


def _stem(path: Path) -> str:
    return Path(path.name.casefold().removesuffix(".gz")).stem


def _is_table(path: Path) -> bool:
    """Return whether a file is a label table. A damaged one counts, and is refused when its names are needed."""
    try:
        return bool(_read_table(path))
    except InputError:
        return True


def _read_table(path: Path) -> dict[int, str]:
    """Return the names in a table. Any other text gives an empty dictionary."""
    try:
        status = path.stat()
        return _parse_table(path, status.st_mtime_ns) if status.st_size <= _MAX_TABLE_BYTES else {}
    except (OSError, csv.Error) as error:
        raise InputError(f"{path}: may be a label table, but cannot be read ({error}). Mend or move it.") from error


@lru_cache(maxsize=1024)
def _parse_table(path: Path, changed_at: int) -> dict[int, str]:
    text = read_saved_text(path)
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;") and not re.match(r"\s*#", line)]
    rows = _rows_under_headings(lines) or _rows_of_colours(lines)
    names: dict[int, str] = {}
    for line, value, name in rows:
        if not value.isdecimal() or names.setdefault(int(value), name) != name:
            raise InputError(
                f"{path}: is a label table, but its line {line!r} is no row of it, or repeats a value. Mend that "
                "line, or begin it with #."
            )
    return _real_names(names)


def _rows_under_headings(lines: list[str]) -> list[tuple[str, str, str]]:
    """Return each line of Slicer's CSV table with its value and its name. Other text has none."""
    for number, line in enumerate(lines[:_MAX_TITLE_LINES]):
        titles = [re.sub(r"[\W_]", "", title).casefold() for title in re.split("[,;\t]", line)]
        if {"labelvalue", "name"} <= set(titles):
            below, delimiter = lines[number + 1 :], max(",;\t", key=line.count)
            cells = csv.DictReader(below, titles, restval="", delimiter=delimiter, skipinitialspace=True)
            return [
                (below[cells.line_num - 1], row["labelvalue"].strip().removesuffix(".0"), row["name"]) for row in cells
            ]
    return []


def _rows_of_colours(lines: list[str]) -> list[tuple[str, str, str]]:
    """Return each line of a text table with its value and name, both empty if it is no row. Other text has none."""
    matches = {line: _ITK_SNAP_ROW.fullmatch(line) or _COLOUR_ROW.fullmatch(line[:500]) for line in lines}
    if 2 * sum(map(bool, matches.values())) < len(matches):
        return []
    return [(line, match["value"], match["name"]) if match else (line, "", "") for line, match in matches.items()]


def _real_names(names: Mapping[int, str]) -> dict[int, str]:
    return {
        value: " ".join(name.split())
        for value, name in names.items()
        if value > 0 and plain_name(name) and not _NO_NAME.fullmatch(name.strip())
    }

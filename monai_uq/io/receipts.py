"""The hidden record of which files in a folder we wrote, with their checksums."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from monai_uq.base.files import read_versioned, store_json

FORMAT_VERSION = 1
RECEIPTS_FOLDER = ".records"
# No case can have this name, since hidden files are never cases.
_TABLES = ".tables"


@dataclass
class _Stored:
    outputs: dict[str, list[str]]
    scan: list[str] = field(default_factory=list)
    key: str | None = None
    entries: str | None = None


class Receipt:
    """``output_dir/.records/CASE.json`` for one case's files or, with no case, the receipt of the folder's tables.

    A damaged receipt, or one of another format, is empty.

    Attributes:
        checksums: for each file, those of the contents that we gave it. It has two while it is being replaced.
        scan: the signs of the scan that the case's files were made from, as ``Origin`` gives them, if they are known.
        key, entries: what the case was finished under, and its tables' notes as JSON. A resumed run keeps those.
    """

    def __init__(self, output_dir: Path, case: str | None = None) -> None:
        self.output_dir, self.case = output_dir.absolute(), case
        self.path = self.output_dir / RECEIPTS_FOLDER / f"{case or _TABLES}.json"
        stored = read_versioned(self.path, FORMAT_VERSION, _Stored) or _Stored({})
        self.scan, self.key, self.entries = stored.scan, stored.key, stored.entries
        self.checksums = {self.output_dir / name: sums for name, sums in stored.outputs.items()}

    @property
    def has_files(self) -> bool:
        """Whether any of its files is still there."""
        return any(map(os.path.exists, self.checksums))

    def save(self, checksums: Mapping[Path, list[str]], key: str | None = None, entries: str | None = None) -> None:
        """Replace the files that it lists, its key and its entries."""
        outputs = {self._name_of(path): sums for path, sums in checksums.items()}
        store_json({"format_version": FORMAT_VERSION, **vars(_Stored(outputs, self.scan, key, entries))}, self.path)
        self.checksums, self.key, self.entries = dict(checksums), key, entries

    def _name_of(self, path: Path) -> str:
        return (path.relative_to(self.output_dir) if path.is_relative_to(self.output_dir) else path).as_posix()


def cases_with_files(output_dir: Path) -> set[str]:
    """Return the cases of which ``output_dir`` holds a file, from any run."""
    names = {path.stem for path in (output_dir / RECEIPTS_FOLDER).glob("[!.]*.json")}
    return {name for name in names if Receipt(output_dir, name).has_files}

"""The hidden record of which files in a folder we wrote, with their checksums."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_uq.base.files import atomic_path

FORMAT_VERSION = 1
RECEIPTS_FOLDER = ".records"
# No case can have this name, since hidden files are never cases.
_TABLES = ".tables"


class Receipt:
    """``output_dir/.records/CASE.json`` for one case's files or, with no case, the receipt of the folder's tables.

    Attributes:
        checksums: for each file, those of the contents that we gave it. It has two while it is being replaced.
        scan: the signs of the scan that the case's files were made from, as ``Origin`` gives them, if they are known.
        notes: whatever else was stored. A damaged receipt, or one of another format, is empty.
    """

    def __init__(self, output_dir: Path, case: str | None = None) -> None:
        self.output_dir, self.case = output_dir.absolute(), case
        self.path = self.output_dir / RECEIPTS_FOLDER / f"{case or _TABLES}.json"
        self.notes = read_versioned(self.path, FORMAT_VERSION)
        outputs = self.notes.pop("outputs", None)
        if not isinstance(outputs, dict):
            self.notes, outputs = {}, {}
        self.scan: list[str] = self.notes.pop("scan", [])
        self.checksums: dict[Path, list[str]] = {self.output_dir / name: sums for name, sums in outputs.items()}

    @property
    def has_files(self) -> bool:
        """Whether any of its files is still there."""
        return any(map(os.path.exists, self.checksums))

    def save(self, checksums: Mapping[Path, list[str]], **notes: str | None) -> None:
        """Replace the files that it lists, and its notes."""
        outputs = {self._name_of(path): sums for path, sums in checksums.items()}
        with atomic_path(self.path) as partial:
            content = {"format_version": FORMAT_VERSION, "outputs": outputs, "scan": self.scan, **notes}
            partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        self.checksums, self.notes = dict(checksums), notes

    def _name_of(self, path: Path) -> str:
        return (path.relative_to(self.output_dir) if path.is_relative_to(self.output_dir) else path).as_posix()


def cases_with_files(output_dir: Path) -> set[str]:
    """Return the cases of which ``output_dir`` holds a file, from any run."""
    names = {path.stem for path in (output_dir / RECEIPTS_FOLDER).glob("[!.]*.json")}
    return {name for name in names if Receipt(output_dir, name).has_files}


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Return a JSON document of ours, or nothing if it is missing, damaged or of another format."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) and content.get("format_version") == version else {}

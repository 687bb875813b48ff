"""What a run's record holds. ``docs/outputs.md`` says what each part means."""

import json
from pathlib import Path
from typing import TypedDict

from monai_uq.base.files import read_versioned
from monai_uq.io.receipts import RECEIPTS_FOLDER

FORMAT_VERSION = 1
RUN_RECORD = "run.json"


class Record(TypedDict, total=False):
    """The parts of a record that are read again. It has more, which only a person reads."""

    status: str
    settings: dict[str, object]
    outputs: dict[str, str]
    left_over: list[str]
    earlier: "list[Record]"


def inputs_path(output_dir: Path) -> Path:
    """Return the path of the record of a run's scans and labels, which every run that has cases writes."""
    return output_dir / RECEIPTS_FOLDER / ".inputs.json"


def read_record(path: Path) -> Record:
    """Return all of a stored record, or nothing if it is missing, damaged or of another format."""
    # The typed copy lacks the parts that Record does not list.
    return json.loads(path.read_bytes()) if read_versioned(path, FORMAT_VERSION, Record) else {}

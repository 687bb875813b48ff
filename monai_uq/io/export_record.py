"""What ``monai-uq export`` records in a data set's ``dataset.json``, beside what nnU-Net reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from monai_uq.base.errors import InputError
from monai_uq.base.plain import from_plain

FORMAT_VERSION = 1
EXPORT_KEY = "monai_uq"


@dataclass(frozen=True)
class ExportRecord:
    """Where the labels of an exported data set come from.

    Attributes:
        reviews: "corrected" or "confirmed", for each case whose label began as a model's outline.
        drawn_at_random: those of them that are their run's finished random draw. The reader chose the others.
        patients: of each case whose list named one.
    """

    format_version: int = FORMAT_VERSION
    reviews: dict[str, str] = field(default_factory=dict)
    drawn_at_random: list[str] = field(default_factory=list)
    patients: dict[str, str] = field(default_factory=dict)


def export_record(path: Path, content: Mapping[str, object]) -> ExportRecord | None:
    """Return the record in the ``content`` of the ``dataset.json`` at ``path``, or None if it is no export's."""
    if EXPORT_KEY not in content:
        return None
    try:
        record = from_plain(content[EXPORT_KEY], ExportRecord)
    except ValueError as error:
        raise InputError(
            f'{path}: its part "{EXPORT_KEY}" is damaged ({error}). Restore it, or export again.'
        ) from error
    if record.format_version > FORMAT_VERSION:
        raise InputError(f"{path}: was exported by a newer monai_uq. Upgrade it.")
    return record

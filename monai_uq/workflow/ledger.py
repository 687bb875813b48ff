"""What a run keeps of each case until its tables are written."""

import os
import pickle
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile

from monai_uq.base.errors import WriteError
from monai_uq.base.processes import gather, rank

_BYTES_IN_MEMORY = 1 << 24
_CASES_A_MESSAGE = 100


@dataclass(frozen=True)
class Outcome:
    """What is kept of one case: each table's note as plain values by the table's name, or why the case failed."""

    notes: dict[str, object] = field(default_factory=dict)
    error: str = ""


class Ledger(Mapping[str, Outcome]):
    """The outcomes by the names of their cases. Notes hold pictures, so those of many cases go to a temporary file."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 - It is closed with this object.
        self._places: dict[str, int] = {}
        weakref.finalize(self, self._file.close)

    def __setitem__(self, name: str, outcome: Outcome) -> None:
        try:
            self._places[name] = self._file.seek(0, os.SEEK_END)
            self._file.write(pickle.dumps(outcome))
            # A forked process must inherit nothing that is yet to be written.
            self._file.flush()
        except OSError as error:
            raise WriteError(
                f"The notes of the cases cannot be kept in a temporary file ({error}). Set TMPDIR to a folder with "
                "room, and repeat the run, which keeps the finished cases."
            ) from error

    def __getitem__(self, name: str) -> Outcome:
        self._file.seek(self._places[name])
        return pickle.load(self._file)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def take_in_other_processes(self) -> None:
        """Under ``torchrun``, give the first process the outcomes of all. Each process must call this."""
        names = list(self) if rank() else []
        for start in range(0, max(gather(len(names))), _CASES_A_MESSAGE):
            parts = gather({name: self[name] for name in names[start : start + _CASES_A_MESSAGE]})
            for name, outcome in (pair for part in parts for pair in part.items() if rank() == 0):
                self[name] = outcome


def errors_in(outcomes: Mapping[str, Outcome]) -> dict[str, str]:
    """Return the message of each case that has failed, in the order of their names."""
    return {name: error for name in sorted(outcomes) if (error := outcomes[name].error)}

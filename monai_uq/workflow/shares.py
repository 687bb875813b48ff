"""Processes that do not know of each other, such as a cluster's jobs, writing one set of tables."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from monai_uq.base.errors import InputError
from monai_uq.base.files import atomic_path, naming_write_errors
from monai_uq.io.receipts import RECEIPTS_FOLDER
from monai_uq.workflow.ledger import Ledger, Outcome

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Shard:
    """A share of the cases: every ``count``-th, from the one at ``index``."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Read I/N. The shards may be numbered from 0 or from 1, since N/N is 0/N."""
        numbers = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", str(text))
        if not numbers or not 0 < int(numbers[2]) >= int(numbers[1]):
            raise InputError(f"shard is {text!r}, but must be I/N with I from 0 to N - 1, or from 1 to N, as in 3/8.")
        return cls(int(numbers[1]) % int(numbers[2]), int(numbers[2]))


class SharedLedger:
    """Each shard stores its ledger when it ends, and writes the tables of all that have ended.

    Args:
        key: of what the shards must agree in. Those of another run are passed over.
    """

    def __init__(self, output_dir: Path, shard: Shard, key: str | None = None) -> None:
        self.folder, self.shard, self.key = output_dir / RECEIPTS_FOLDER / ".shards", shard, key

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Only one shard at a time may look at the tables or write them."""
        with naming_write_errors(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            yield

    def withdraw(self) -> None:
        """Remove this shard's earlier ledger, so that it cannot pass for its new results."""
        self._path(self.shard.index).unlink(missing_ok=True)

    def merge(self, own: Mapping[str, Outcome]) -> Ledger:
        """Store this shard's ledger, and return it with those of the others. Call it within a turn."""
        # A line for each case, so that no ledger is ever in memory as a whole.
        with atomic_path(self._path(self.shard.index)) as partial, partial.open("w", encoding="utf-8") as file:
            file.write(self._heading)
            file.writelines(json.dumps([name, vars(own[name])]) + "\n" for name in own)
        merged = Ledger()
        for path in filter(Path.exists, map(self._path, range(self.shard.count))):
            with path.open(encoding="utf-8") as file:
                for name, outcome in map(json.loads, file if file.readline() == self._heading else ()):
                    merged[name] = Outcome(**outcome)
        return merged

    @property
    def _heading(self) -> str:
        return json.dumps({"format_version": _FORMAT_VERSION, "key": self.key}) + "\n"

    def _path(self, index: int) -> Path:
        return self.folder / f"{index}_of_{self.shard.count}.jsonl"

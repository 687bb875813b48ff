"""Processes that do not know of each other, such as a cluster's jobs, writing one set of tables."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from monai_uq.base.errors import InputError
from monai_uq.base.files import naming_write_errors, read_versioned, store_json
from monai_uq.base.plain import from_plain, to_plain
from monai_uq.io.receipts import FORMAT_VERSION, RECEIPTS_FOLDER
from monai_uq.workflow.tables import Ledger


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


@dataclass(frozen=True)
class _StoredLedger:
    key: str | None
    ledger: str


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

    def merge(self, ledger: Ledger) -> Ledger:
        """Store this shard's, and return it with those of the others. Call it within a turn."""
        # As text within JSON, since strict JSON has no NaN.
        own = _StoredLedger(self.key, json.dumps(to_plain(ledger)))
        store_json({"format_version": FORMAT_VERSION, **vars(own)}, self._path(self.shard.index))
        merged: Ledger = {}
        for index in range(self.shard.count):
            stored = read_versioned(self._path(index), FORMAT_VERSION, _StoredLedger)
            if stored and stored.key == self.key:
                merged |= from_plain(json.loads(stored.ledger), Ledger)
        return merged

    def _path(self, index: int) -> Path:
        return self.folder / f"{index}_of_{self.shard.count}.json"

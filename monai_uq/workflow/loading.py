"""Loading the cases, so that a failure or a finished case is an item like any other."""

import errno
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch.utils.data import Dataset

from monai_uq.base.errors import SamplingError, WriteError, find_input_error, root_cause
from monai_uq.cases.case import Case
from monai_uq.workflow.case_store import CaseStore

# What is worked on: a Scan, or the batch of a loader of the user's own.
Loaded = TypeVar("Loaded")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


@dataclass(frozen=True)
class Failure:
    """An error as text, which holds on to no tensor and can pass between processes.

    Attributes:
        traceback: of an error that no check of ours has explained.
        of_network: whether it blames the network rather than the case.
        of_writing: whether the case was predicted, and a file could not be written.
        of_disk: whether nothing more can be written.
    """

    message: str
    traceback: str = ""
    of_network: bool = False
    of_writing: bool = False
    of_disk: bool = False

    @classmethod
    def from_error(cls, error: Exception) -> "Failure":
        cause, known = root_cause(error), find_input_error(error)
        if known:
            of_writing = isinstance(known, WriteError)
            of_disk = of_writing and isinstance(cause, OSError) and cause.errno in _DISK_ERRORS
            return cls(str(known), "", isinstance(known, SamplingError), of_writing, of_disk)
        return cls(f"{type(cause).__name__}: {cause}", "".join(traceback.format_exception(error)))


@dataclass
class LoadedCase(Generic[Loaded]):
    """It holds one of three: the ``scan`` of the case, the ``notes`` of an earlier run, or a ``failure``."""

    name: str
    key: str | None = None
    scan: Loaded | None = None
    notes: dict[str, object] | None = None
    failure: Failure | None = None


class CaseLoader(Dataset[LoadedCase[Loaded]]):
    """Gives each of the ``cases`` by its index, with what ``load`` makes of that index."""

    def __init__(self, cases: Sequence[Case], load: Callable[[int], Loaded], store: CaseStore, resume: bool) -> None:
        self.cases, self.load, self.store, self.resume = cases, load, store, resume

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> LoadedCase[Loaded]:
        # The key comes first: a file that changes while it is read is then read again by the next run.
        loaded = self.look_up(index)
        if loaded.notes is None:
            try:
                loaded.scan = self.load(index)
            except Exception as error:
                loaded.failure = Failure.from_error(error)
        return loaded

    def look_up(self, index: int) -> LoadedCase[Loaded]:
        """Return the case's name, key and any earlier notes, without loading it."""
        name, key = self.cases[index].name, self.store.case_key(self.cases[index])
        return LoadedCase(name, key, notes=self.store.finished(name, key) if self.resume else None)

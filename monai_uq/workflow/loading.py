"""Loading this process's share of the cases, so that a failure or a finished case is an item like any other."""

import errno
import traceback
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, DistributedSampler

from monai_uq.base.errors import InputError, SamplingError, WriteError, find_input_error
from monai_uq.base.processes import num_processes, rank
from monai_uq.cases.case import Case, check_unique_names
from monai_uq.workflow.case_store import CaseStore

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
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if known := find_input_error(error):
            of_writing = isinstance(known, WriteError)
            of_disk = of_writing and isinstance(cause, OSError) and cause.errno in _DISK_ERRORS
            return cls(str(known), "", isinstance(known, SamplingError), of_writing, of_disk)
        return cls(f"{type(cause).__name__}: {cause}", "".join(traceback.format_exception(error)))


@dataclass
class LoadedCase:
    """One of: the collated ``batch`` of the case, the ledger ``entries`` of an earlier run, or a ``failure``."""

    name: str
    key: str | None = None
    batch: Any = None
    entries: dict[str, Any] | None = None
    failure: Failure | None = None


class CaseShare(Dataset):
    """This process's cases, out of those that ``loader`` would give."""

    def __init__(self, loader: Any, store: CaseStore, resume: bool) -> None:
        self.dataset: Any = getattr(loader, "dataset", None)
        cases: list[Case] = getattr(self.dataset, "data", [])
        if not len(cases) or not all(isinstance(case, dict) and isinstance(case.get("case"), str) for case in cases):
            raise InputError('The data loader needs a MONAI Dataset of one or more dictionaries, each named by "case".')
        check_unique_names(cases)
        chosen = range(len(cases)) if isinstance(loader.sampler, DistributedSampler) else sorted(set(loader.sampler))
        self.indices = chosen[rank() :: num_processes()]
        self.collate, self.num_workers = loader.collate_fn, loader.num_workers
        self.store, self.resume = store, resume

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> LoadedCase:
        # The key comes first: a file that changes while it is read is then read again by the next run.
        loaded = self.look_up(index)
        if loaded.entries is None:
            try:
                loaded.batch = self.collate([self.dataset[self.indices[index]]])
            except Exception as error:
                loaded.failure = Failure.from_error(error)
        return loaded

    def look_up(self, index: int) -> LoadedCase:
        """The case's name, key and any earlier entries, without loading it."""
        case = self.dataset.data[self.indices[index]]
        name, key = case["case"], self.store.case_key(case)
        return LoadedCase(name, key, entries=self.store.finished(name, key) if self.resume else None)

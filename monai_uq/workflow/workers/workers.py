"""What the loop over cases needs of whoever works on them, and the plainest worker: this process."""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from torch.utils.data import DataLoader, Dataset

from monai_uq.base.errors import InputError
from monai_uq.base.processes import can_fork
from monai_uq.cases.case import Case
from monai_uq.workflow.case_work import Attempt, CaseWork, Loaded, LoadedCase

logger = logging.getLogger(__name__)

Reply = TypeVar("Reply")


class WorkerError(InputError):
    """The workers cannot do this run, through no fault of a case."""


class Workers(ABC, Generic[Reply]):
    """Takes cases as an executor takes calls.

    Attributes:
        capacity: how many cases may be submitted and unfinished at a time.
    """

    capacity = 1

    @abstractmethod
    def submit(self, case: Case) -> Future[Reply]: ...

    @abstractmethod
    def result(self, future: Future[Reply]) -> Attempt | None:
        """Return how a submitted case has ended, or None if it was lost with a worker that has died."""

    def successors(self, waiting: Sequence[Case]) -> "Workers | None":
        """Return other workers, if those are to take over the ``waiting`` cases now."""
        return None

    def tell_of_delay(self) -> None:
        """Log why no case has ended for a while, if there is a reason other than slow cases."""

    def facts(self) -> dict[str, object]:
        """Return what the run's record is to say of them."""
        return {}

    def close(self) -> None:
        """End whatever they are still doing for this run."""


class ThisProcess(Workers[Attempt], Generic[Loaded]):
    """Works on each case at the moment when it is submitted.

    Args:
        upcoming: the cases that ``num_workers`` further processes load ahead, in the order in which they will come.
    """

    def __init__(self, work: CaseWork[Loaded], upcoming: Sequence[Case] = (), num_workers: int = 0) -> None:
        if num_workers and not can_fork():
            # A loader that starts afresh would need the model and the user's transforms as pickles.
            logger.info("Processes are not forked here, so this one loads the cases itself.")
            num_workers = 0
        self.work, self._num_workers = work, num_workers
        self._upcoming = deque(upcoming if num_workers else ())
        self._loaded_ahead: Iterator[LoadedCase[Loaded]] | None = None

    def submit(self, case: Case) -> Future[Attempt]:
        future: Future[Attempt] = Future()
        future.set_result(self.work.attempt(case, self._loaded))
        return future

    def result(self, future: Future[Attempt]) -> Attempt:
        return future.result()

    def close(self) -> None:
        self._upcoming.clear()
        self._loaded_ahead = None

    def _loaded(self, case: Case) -> LoadedCase[Loaded]:
        if self._upcoming and self._upcoming[0] is case:
            if self._loaded_ahead is None:
                cases = _LoadedCases(list(self._upcoming), self.work)
                self._loaded_ahead = iter(DataLoader(cases, None, num_workers=self._num_workers, collate_fn=_as_it_is))
            self._upcoming.popleft()
            try:
                return next(self._loaded_ahead)
            except RuntimeError as error:
                # Only here can it be told on which case a process is killed.
                logger.warning("A loading process has died (%s), so this one loads the remaining cases.", error)
                self.close()
        return self.work.loaded(case)


class _LoadedCases(Dataset[LoadedCase[Loaded]]):
    def __init__(self, cases: Sequence[Case], work: CaseWork[Loaded]) -> None:
        self.cases, self.work = cases, work

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> LoadedCase[Loaded]:
        return self.work.loaded(self.cases[index])


def _as_it_is(case: object) -> object:
    return case

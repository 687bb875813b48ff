"""Worker processes on this machine."""

import logging
import math
import multiprocessing
import sys
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass, replace

from joblib.externals.loky.backend import get_context

from monai_uq.cases.case import Case
from monai_uq.workflow.case_work import Attempt
from monai_uq.workflow.workers.executors import ExecutorWorkers
from monai_uq.workflow.workers.in_worker import Reply, hold
from monai_uq.workflow.workers.shipment import Shipment
from monai_uq.workflow.workers.startup import start_worker
from monai_uq.workflow.workers.workers import WorkerError

logger = logging.getLogger(__name__)

# Windows cannot wait for more processes at once.
_MOST_ON_WINDOWS = 61


@dataclass(frozen=True)
class Jobs:
    """How many processes work side by side, and with how many threads each.

    Attributes:
        are_forked: whether they are copies of this process, which start at once and share its memory. A copy hangs
            with more than one thread, since it inherits OpenMP's state without its threads.
    """

    count: int
    num_threads: int
    are_forked: bool


class LocalWorkers(ExecutorWorkers):
    """A pool of processes that is started again when one of them dies, and that never outlives this process."""

    def __init__(self, shipment: Shipment, jobs: Jobs) -> None:
        if multiprocessing.current_process().daemon:
            raise WorkerError("This process is a daemon, which may start no others.")
        self.jobs = replace(jobs, count=min(jobs.count, _MOST_ON_WINDOWS)) if sys.platform == "win32" else jobs
        self._num_ended_since_death = math.inf
        content = b"" if jobs.are_forked else shipment.packed()
        super().__init__(self._new_pool(), shipment.store(content), lambda: jobs.num_threads)
        if jobs.are_forked:
            hold(self.ticket, shipment)
        logger.info("%d jobs work side by side, with %d thread(s) each.", self.jobs.count, jobs.num_threads)

    def submit(self, case: Case) -> Future[Reply]:
        try:
            return super().submit(case)
        except WorkerError as error:
            if not isinstance(error.__cause__, BrokenExecutor):
                raise
        self._start_again()
        return super().submit(case)

    def result(self, future: Future[Reply]) -> Attempt | None:
        is_of_this_pool = future in self.unfinished
        attempt = super().result(future)
        if attempt is None and is_of_this_pool:
            self._start_again()
        elif attempt and is_of_this_pool:
            self._num_ended_since_death += 1
        return attempt

    def is_death(self, error: Exception) -> bool:
        return isinstance(error, BrokenExecutor)

    def facts(self) -> dict[str, object]:
        return super().facts() | {"jobs": self.jobs.count}

    def cancel(self) -> None:
        """End the processes at once, and wait until they are gone."""
        for end in self._lifeline:
            end.close()
        self.executor.shutdown()
        self.unfinished.clear()

    def _start_again(self) -> None:
        # The others withdraw their marks as they end, so that only the case of the dead one stays marked.
        self.cancel()
        # Each death costs the cases of all jobs. If those do not fit in memory together, hardly any would ever end.
        if self.jobs.count > 1 and self._num_ended_since_death < self.jobs.count:
            self.jobs = replace(self.jobs, count=self.jobs.count // 2)
            logger.warning("The workers keep dying, perhaps for their memory, so %d job(s) go on.", self.jobs.count)
        self._num_ended_since_death = 0
        self.executor = self._new_pool()

    def _new_pool(self) -> ProcessPoolExecutor:
        """Return a pool whose processes start with its first case."""
        workers_end, own_end = self._lifeline = multiprocessing.Pipe(duplex=False)
        # Unlike spawn and forkserver, loky's way to start afresh does not run the user's main script again.
        context = multiprocessing.get_context("fork") if self.jobs.are_forked else get_context("loky")
        inherited = own_end if self.jobs.are_forked else None
        # Each has its next case at hand.
        self.capacity = 2 * self.jobs.count
        try:
            return ProcessPoolExecutor(self.jobs.count, context, start_worker, (workers_end, inherited))
        except (OSError, NotImplementedError) as error:
            raise WorkerError(f"This system starts no pool of processes ({error}).") from error

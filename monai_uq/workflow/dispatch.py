"""The one loop over cases. It gives each to the workers, and outlasts those that die."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from monai_uq.cases.case import Case
from monai_uq.workflow.case_queue import CaseQueue
from monai_uq.workflow.case_work import Attempt, CaseWork, Failure
from monai_uq.workflow.workers.workers import ThisProcess, WorkerError, Workers

logger = logging.getLogger(__name__)

# Workers that die so often, before any has begun a case, will not do better.
_MAX_FALSE_STARTS = 3
# A case that is lost more often is given up, even if the kills were too polite to leave a mark.
_MAX_LOSSES = 4
# On Windows, Ctrl+C does not end a wait.
_WAIT_SECONDS = 1


class Dispatcher:
    """Has ``cases`` attempted, each by whichever worker is free.

    Args:
        may_take_over: whether this process does the cases itself if the workers cannot. Otherwise their error ends
            the run.
        before_risk: gets the cases that are left, before this process tries one on which a process was killed.

    Attributes:
        workers: those that are working, or that worked last.
    """

    def __init__(
        self, work: CaseWork, cases: Sequence[Case], may_take_over: bool, before_risk: Callable[[Sequence[Case]], None]
    ) -> None:
        self.work, self.may_take_over, self.before_risk = work, may_take_over, before_risk
        self.workers: Workers = ThisProcess(work)
        self._queue, self._running = CaseQueue(cases, work.marks), dict[Future, Case]()
        self._has_begun = False

    def attempts(self, start: Callable[[Sequence[Case]], Workers]) -> Generator[tuple[Case, Attempt], None, None]:
        """Yield each case as it ends. Closing this iterator stops the workers that ``start`` has given."""
        try:
            self.workers = start([*self._queue.usual, *self._queue.suspects])
            yield from self._loop()
        except WorkerError as error:
            if not self.may_take_over:
                raise
            logger.warning("This process does the remaining cases alone. %s", error)
            self._stop()
            self.workers = ThisProcess(self.work)
            yield from self._loop()
        except (KeyboardInterrupt, GeneratorExit):
            interrupted = list(self._running.values())
            self._stop()
            # They are not to blame, even if their workers had no time to say so.
            for case in interrupted:
                self.work.marks.forget(case.name)
            raise
        finally:
            self._stop()

    def _loop(self) -> Iterator[tuple[Case, Attempt]]:
        queue, running = self._queue, self._running
        while queue or running:
            if not running and (successors := self.workers.successors(queue.usual)):
                self.workers = successors
            while queue.usual and len(running) < self.workers.capacity:
                self._submit(queue.usual[0])
                queue.usual.popleft()
            if not running:
                if ended := self._submit_suspect(queue.suspects[0]):
                    yield queue.suspects[0], ended
                queue.suspects.popleft()
            done = wait(running, _WAIT_SECONDS, FIRST_COMPLETED).done
            if running and not done:
                self.workers.tell_of_delay()
            for future in [future for future in running if future in done]:
                attempt = self.workers.result(future)
                case = running.pop(future)
                self._has_begun |= attempt is not None
                if ended := attempt or self._after_loss(case):
                    yield case, ended

    def _submit(self, case: Case) -> None:
        self._running[self.workers.submit(case)] = case

    def _submit_suspect(self, case: Case) -> Attempt | None:
        """Submit a case on which a process was killed, or return how it ends if it is not to be tried again."""
        if self.work.is_given_up(case):
            return self.work.attempt(case)
        if isinstance(self.workers, ThisProcess) and not self.work.kept(case):
            self.before_risk(self._queue.suspects)
        self._submit(case)
        return None

    def _after_loss(self, case: Case) -> Attempt | None:
        """Queue a case whose worker has died, or return its failure if that has happened too often."""
        if self.work.marks.is_marked(case.name):
            self._has_begun = True
            logger.warning("A worker has died on %s. A case is given up only after a second such death.", case.name)
        num_losses = self._queue.note_loss(case)
        if num_losses > _MAX_LOSSES:
            return Attempt(failure=Failure.of_killer(case))
        self._queue.put_back(case)
        if num_losses >= _MAX_FALSE_STARTS and not self._has_begun:
            raise WorkerError("The workers die before they begin a case, most likely for their memory. Give them more.")
        return None

    def _stop(self) -> None:
        """Stop the workers, and take back the cases that they have."""
        self.workers.close()
        for case in reversed(self._running.values()):
            self._queue.put_back(case)
        self._running.clear()

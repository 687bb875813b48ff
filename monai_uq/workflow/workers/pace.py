"""Choosing the number of jobs, from the time and the memory that the first cases take in this process."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property

import psutil
import torch

from monai_uq.base.machine import available_memory, peak_memory
from monai_uq.cases.case import Case
from monai_uq.workflow.case_store import files_of
from monai_uq.workflow.case_work import Attempt
from monai_uq.workflow.workers.copies import may_fork, may_move_unasked
from monai_uq.workflow.workers.local import Jobs, LocalWorkers
from monai_uq.workflow.workers.shipment import Shipment
from monai_uq.workflow.workers.workers import ThisProcess, Workers

# Forking and ending a pool, with a margin; and importing torch and MONAI afresh.
_SECONDS_TO_FORK, _SECONDS_TO_START = 0.5, 7.0
# The first case also loads libraries, which may take this long. Less work than the other figure says little.
_SECONDS_TO_WARM_UP, _MIN_SECONDS = 2.0, 0.1
_MEMORY_SHARE = 0.8


class PacedProcess(ThisProcess):
    """This process, until the cases that it has predicted show that several jobs would end sooner."""

    def __init__(self, shipment: Shipment) -> None:
        super().__init__(shipment.work)
        self.shipment, self._memory_at_rest = shipment, psutil.Process().memory_info().rss
        self._seconds = self._processor_seconds = 0.0
        self._first_seconds, self._num_predicted = 0.0, 0
        self._most_bytes_seen, self._most_bytes_waiting = 1, 0

    def submit(self, case: Case) -> Future[Attempt]:
        started, processor_started = time.perf_counter(), time.process_time()
        future = super().submit(case)
        if not (future.result().is_kept or future.result().failure):
            self._seconds += time.perf_counter() - started
            self._processor_seconds += time.process_time() - processor_started
            self._first_seconds, self._num_predicted = self._first_seconds or self._seconds, self._num_predicted + 1
            self._most_bytes_seen = max(self._most_bytes_seen, _bytes_of(case))
        return future

    def successors(self, waiting: Sequence[Case]) -> Workers | None:
        if self._seconds < _MIN_SECONDS or len(waiting) < 2 or not self._may_move:
            return None
        jobs = fastest_jobs(
            len(waiting),
            self._seconds_of_a_case(),
            self._processor_seconds / self._seconds,
            int(_MEMORY_SHARE * available_memory() / self._memory_of_a_job(waiting)),
            torch.get_num_threads(),
            self._may_fork,
        )
        return LocalWorkers(self.shipment, jobs) if jobs else None

    @cached_property
    def _may_move(self) -> bool:
        return may_move_unasked(self.shipment.model)

    @cached_property
    def _may_fork(self) -> bool:
        return may_fork(self.shipment.model)

    def _seconds_of_a_case(self) -> float:
        if self._num_predicted > 1:
            return (self._seconds - self._first_seconds) / (self._num_predicted - 1)
        # Forking in vain costs so little that a guess will do.
        return max(self._seconds - _SECONDS_TO_WARM_UP, self._seconds / 3 if self._may_fork else 0)

    def _memory_of_a_job(self, waiting: Sequence[Case]) -> float:
        """Return the bytes that a process needs for the largest case, if its memory grows as its files do."""
        self._most_bytes_waiting = self._most_bytes_waiting or max(map(_bytes_of, waiting))
        growth = max(self._most_bytes_waiting / self._most_bytes_seen, 1)
        return self._memory_at_rest + growth * max(peak_memory() - self._memory_at_rest, 0)


def fastest_jobs(
    num_cases: int, seconds: float, busy_cores: float, most_jobs: int, num_cores: int, forks: bool
) -> Jobs | None:
    """Return the jobs that would end soonest, or None if this process alone would.

    Args:
        seconds, busy_cores: the time of one case with all the cores, and how many of them it keeps busy.
        most_jobs: that fit in the memory.
        forks: whether jobs with one thread can be forked.
    """

    def total_seconds(jobs: Jobs) -> float:
        # Threads that wait for each other count as busy, so that busy_cores only bounds what they gain.
        slowdown = max(min(busy_cores / jobs.num_threads, math.sqrt(num_cores / jobs.num_threads)), 1)
        start = _SECONDS_TO_FORK if jobs.are_forked else _SECONDS_TO_START
        return start + math.ceil(num_cases / jobs.count) * seconds * slowdown

    counts = range(min(num_cases, most_jobs, num_cores), 1, -1)
    choices = [Jobs(count, num_cores // count, False) for count in counts]
    choices += [Jobs(count, 1, True) for count in counts if forks]
    best = min(choices, key=total_seconds, default=None)
    return best if best and total_seconds(best) < num_cases * seconds else None


def _bytes_of(case: Case) -> int:
    total = 0 if case.tensor is None else case.tensor.nbytes
    with suppress(OSError):
        for path in files_of(case):
            total += sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    return total

"""The options that say who works on the cases, and the workers that they stand for."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from os import PathLike
from typing import TYPE_CHECKING, TypeAlias

import torch

from monai_uq.base.errors import InputError
from monai_uq.base.processes import is_one_of_several, num_processes, within_granted_cores
from monai_uq.cases.case import Case
from monai_uq.workflow.workers.copies import may_fork
from monai_uq.workflow.workers.executors import ExecutorWorkers
from monai_uq.workflow.workers.local import Jobs, LocalWorkers
from monai_uq.workflow.workers.pace import PacedProcess
from monai_uq.workflow.workers.shipment import Shipment
from monai_uq.workflow.workers.workers import ThisProcess, Workers

if TYPE_CHECKING:
    from distributed import Client

Scheduler: TypeAlias = "str | PathLike[str] | Client | Executor"
# Gives the workers of a run, for its shipment and its cases in their order.
StartWorkers = Callable[[Shipment, Sequence[Case]], Workers]


@dataclass(frozen=True)
class WorkerOptions:
    """The arguments ``jobs``, ``scheduler`` and ``num_workers`` of :func:`predict`. By default this process works."""

    jobs: int | None = 1
    scheduler: "Scheduler | None" = None
    num_workers: int = 0

    def __post_init__(self) -> None:
        if self.jobs is not None and not (isinstance(self.jobs, int) and self.jobs >= 1):
            raise InputError(f"jobs is {self.jobs!r}, but must be a whole number from 1. Leave it out for the fastest.")
        if self.scheduler is not None and (self.jobs is not None or self.num_workers or is_one_of_several()):
            raise InputError("A scheduler's own workers do the cases. Leave out jobs, num_workers and torchrun.")
        if self.num_workers and self.jobs not in (None, 1):
            raise InputError("Each job loads its own cases. Leave out num_workers, which loads ahead for one job.")

    @contextmanager
    def connected(self) -> Iterator[StartWorkers]:
        """Yield what starts the workers. A scheduler that does not answer is refused here, before anything is done."""
        with ExitStack() as stack:
            stack.enter_context(within_granted_cores())
            if self.scheduler is None:
                yield self._on_this_machine
            elif isinstance(self.scheduler, Executor):
                yield partial(_of_executor, self.scheduler)
            elif find_spec("distributed") is None:
                raise InputError('A scheduler needs Dask. Install it with pip install "monai-uq[dask]".')
            else:
                from monai_uq.workflow.workers.cluster import DaskWorkers, connect

                client = connect(self.scheduler, stack)
                yield lambda shipment, _: DaskWorkers(shipment, client)

    def _on_this_machine(self, shipment: Shipment, cases: Sequence[Case]) -> Workers:
        model, cores = shipment.model, torch.get_num_threads()
        if (count := min(self.jobs or 1, len(cases))) > 1:
            num_threads = max(cores // count, 1)
            return LocalWorkers(shipment, Jobs(count, num_threads, are_forked=num_threads == 1 and may_fork(model)))
        # Whoever has started this process among others has shared out the cores already.
        is_alone = num_processes() == 1 and multiprocessing.parent_process() is None
        if self.jobs is None and not self.num_workers and is_alone and cores > 1 and model.device.type == "cpu":
            return PacedProcess(shipment)
        return ThisProcess(shipment.work, cases, self.num_workers)


def _of_executor(executor: Executor, shipment: Shipment, _: Sequence[Case]) -> Workers:
    # Nothing says how many cores its workers have, and one that was forked hangs with more than one thread.
    return ExecutorWorkers(executor, shipment.store(shipment.packed()), num_threads=lambda: 1)

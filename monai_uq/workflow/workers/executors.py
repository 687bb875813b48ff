"""Workers behind a ``concurrent.futures`` executor, wherever they are."""

import logging
import os
import pickle
import secrets
import socket
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle

from monai_uq._version import __version__
from monai_uq.base.errors import describe_error
from monai_uq.cases.case import Case
from monai_uq.io.fingerprints import remember
from monai_uq.workflow.case_store import files_of
from monai_uq.workflow.case_work import Attempt
from monai_uq.workflow.record import versions
from monai_uq.workflow.workers.in_worker import Order, Reply, carry_out, release
from monai_uq.workflow.workers.shipment import Ticket
from monai_uq.workflow.workers.workers import WorkerError, Workers


class ExecutorWorkers(Workers[Reply]):
    """Sends each case to an executor, and shows here what it has logged there.

    Args:
        ticket: of the stored shipment, which is withdrawn when they are closed.
        num_threads: gives the threads that one case may take. It is called in the worker.
    """

    # Enough to keep a large cluster busy, and to let one that adapts to its load grow.
    capacity = 1000

    def __init__(self, executor: Executor, ticket: Ticket, num_threads: Callable[[], int]) -> None:
        self.executor, self.ticket, self.num_threads = executor, ticket, num_threads
        self.unfinished: set[Future[Reply]] = set()
        self._devices: set[str] = set()
        self._mixed_precision = False
        self._shown_warnings: dict = {}

    def submit(self, case: Case) -> Future[Reply]:
        sender, level = (socket.gethostname(), os.getpid()), logging.getLogger("monai_uq").getEffectiveLevel()
        try:
            order = Order(self.ticket, case, files_of(case), Path.cwd(), sender, level, self.num_threads)
            # A scheduler passes these bytes on unopened, and so needs no monai_uq itself.
            future = self.executor.submit(pickle.loads, pickle.dumps(_Call(cloudpickle.dumps(order))))
        except Exception as error:  # Each executor has errors of its own.
            raise WorkerError(f"{case.name}: cannot be sent to a worker ({describe_error(error)}).") from error
        self.unfinished.add(future)
        return future

    def result(self, future: Future[Reply]) -> Attempt | None:
        self.unfinished.discard(future)
        try:
            reply = future.result()
        except WorkerError:
            raise
        except (ImportError, AttributeError) as error:
            raise WorkerError(
                f"A worker cannot import monai_uq {__version__} ({error}). Start the workers from the same environment "
                "as this process."
            ) from error
        except Exception as error:
            if self.is_death(error):
                return None
            cause = "their scheduler has gone" if isinstance(error, CancelledError) else describe_error(error)
            raise WorkerError(
                f"The workers have stopped ({cause}). Repeat the run, which keeps the finished cases."
            ) from error
        for name, level, text in reply.log:
            logging.getLogger(name).log(level, "%s", text)
        for warning in reply.warnings:
            warnings.warn_explicit(*warning, registry=self._shown_warnings)
        if reply.fingerprint:
            with suppress(OSError):
                remember(*reply.fingerprint)
        self._devices.add(reply.device)
        self._mixed_precision |= reply.mixed_precision
        return reply.attempt

    def is_death(self, error: Exception) -> bool:
        """Return whether an error means that a worker has died, and that others will take its place."""
        return False

    def facts(self) -> dict[str, object]:
        devices = ", ".join(sorted(self._devices))
        return {"device": devices, "mixed_precision": self._mixed_precision} if devices else {}

    def close(self) -> None:
        self.ticket.withdraw()
        release(self.ticket)
        self.cancel()

    def cancel(self) -> None:
        """Take back the cases that no worker has begun."""
        for future in self.unfinished:
            future.cancel()


@dataclass(frozen=True)
class _Call:
    """Unpickling this carries out the order."""

    pickled_order: bytes

    def __reduce__(self) -> tuple[Callable[..., Reply], tuple[object, ...]]:
        # Dask answers a call that it has seen before from its memory, so no two may be equal.
        return carry_out, (versions() | {"call": secrets.token_hex(8)}, self.pickled_order)

"""The workers of a Dask cluster. Only this module needs the extra "dask"."""

import logging
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path

from distributed import Client, KilledWorker, get_worker

from monai_uq.base.errors import describe_error
from monai_uq.workflow.workers.executors import ExecutorWorkers
from monai_uq.workflow.workers.in_worker import release
from monai_uq.workflow.workers.shipment import Shipment
from monai_uq.workflow.workers.workers import WorkerError

logger = logging.getLogger(__name__)


class DaskWorkers(ExecutorWorkers):
    """Each worker takes one case at a time, with as many threads as it was started with."""

    def __init__(self, shipment: Shipment, client: Client) -> None:
        super().__init__(client.get_executor(pure=False), shipment.store(shipment.packed()), _threads_of_this_worker)
        self.client, self._had_workers = client, True
        logger.info("The cluster has %d worker(s).", len(client.nthreads()))

    def tell_of_delay(self) -> None:
        # A scheduler that has gone is named with the first case that it takes along.
        with suppress(Exception):
            has_workers = bool(self.client.nthreads())
            if self._had_workers and not has_workers:
                logger.warning("The cluster has no worker now. The run waits for one.")
            self._had_workers = has_workers

    def is_death(self, error: Exception) -> bool:
        return isinstance(error, KilledWorker)

    def close(self) -> None:
        super().close()
        if self.client.status == "running":
            with suppress(OSError):
                self.client.run(release, self.ticket, on_error="ignore")


def connect(scheduler: object, stack: ExitStack) -> Client:
    """Return the user's client, or one that lasts as long as ``stack`` for an address, a file or a cluster."""
    if isinstance(scheduler, Client):
        return scheduler
    if isinstance(scheduler, str | PathLike) and str(scheduler).endswith(".json"):
        if not Path(scheduler).expanduser().is_file():
            raise WorkerError(f"{scheduler}: no such file. Start dask scheduler with it as --scheduler-file first.")
        place: dict[str, object] = {"scheduler_file": str(Path(scheduler).expanduser())}
    elif (isinstance(scheduler, str) and ":" in scheduler) or hasattr(scheduler, "scheduler_address"):
        place = {"address": scheduler}
    else:
        raise WorkerError(
            f"scheduler is {scheduler!r}, but must be an address such as tcp://HOST:8786, a scheduler file that ends "
            "in .json, a Dask client or an executor. For processes on this machine, use --jobs."
        )
    try:
        return stack.enter_context(Client(**place, set_as_default=False))  # type: ignore[arg-type]
    except Exception as error:  # Dask has many for a wrong address or file.
        raise WorkerError(
            f"{scheduler}: no Dask scheduler answers there ({describe_error(error)}). Start one with dask scheduler, "
            "and give the address that it prints."
        ) from error


def _threads_of_this_worker() -> int:
    return get_worker().state.nthreads

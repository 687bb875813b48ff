"""What happens in a worker, on this machine or on a cluster, when it is sent a case."""

import logging
import os
import pickle
import socket
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path

from threadpoolctl import ThreadpoolController

from monai_uq.base.processes import using_threads
from monai_uq.cases.case import Case
from monai_uq.io.fingerprints import remembered
from monai_uq.io.writer import protecting
from monai_uq.workflow.case_work import Attempt, CaseWork
from monai_uq.workflow.record import describe_device, versions
from monai_uq.workflow.workers.shipment import Shipment, Ticket
from monai_uq.workflow.workers.workers import WorkerError

_OUR_LOG = logging.getLogger("monai_uq")
_MAX_LOG_LINES = 100_000


@dataclass(frozen=True)
class Order:
    """One case for a worker.

    Attributes:
        files: those of the case that the sender sees.
        working_dir: the sender's, from which relative paths start.
        sender: the name of its machine, and the number of its process.
        num_threads: gives those that the case may take. It is called in the worker.
    """

    ticket: Ticket
    case: Case
    files: Sequence[Path]
    working_dir: Path
    sender: tuple[str, int]
    log_level: int
    num_threads: Callable[[], int]


@dataclass(frozen=True)
class Reply:
    """A worker's answer to an :class:`Order`.

    Attributes:
        log: the logger's name, the level and the text of each line that the case has logged.
        warnings: the text, the category, the file and the line of each warning that it has raised.
        device, mixed_precision: of the worker's model.
        fingerprint: the file, the phase and the fingerprint of the scan, so that the sender need not read it for that.
    """

    attempt: Attempt
    log: list[tuple[str, int, str]]
    warnings: list[tuple[str, type[Warning], str, int]]
    device: str
    mixed_precision: bool
    fingerprint: tuple[Path, int | None, str] | None


@dataclass(frozen=True)
class _Opened:
    """A shipment in its worker. Within ``context`` the writer protects the run's inputs."""

    shipment: Shipment
    context: Context
    thread_pools: ThreadpoolController


# By their tickets. A worker holds one, but the parent of forked workers may be in several runs at once.
_opened: dict[Ticket, _Opened] = {}
# Threads must take turns, since MONAI's transforms and torch's random state belong to the whole process.
_turn = threading.Lock()


def hold(ticket: Ticket, shipment: Shipment) -> None:
    """Keep a shipment open in this process, and in those that are forked from it."""
    # A file's identity differs between machines, so each worker looks the inputs up for itself.
    with protecting(shipment.inputs):
        _opened[ticket] = _Opened(shipment, copy_context(), ThreadpoolController())


def release(ticket: Ticket) -> None:
    """Free the memory of a shipment's model."""
    _opened.pop(ticket, None)


def carry_out(senders_versions: Mapping[str, str], pickled_order: bytes) -> Reply:
    """Attempt the case of an order. The order is opened only by a worker with the sender's versions."""
    _require_versions(senders_versions)
    order: Order = pickle.loads(pickled_order)
    with _turn, ExitStack() as stack:
        order.ticket.require_valid()
        _require_files(order.files)
        stack.enter_context(_working_in(order.working_dir))
        if order.ticket not in _opened:
            _opened.clear()
            # The sender has shown what opening the model says.
            with _holding_messages(order):
                hold(order.ticket, order.ticket.unpack())
        opened = _opened[order.ticket]
        stack.enter_context(using_threads(order.num_threads()))
        stack.enter_context(opened.thread_pools.limit(limits=order.num_threads()))
        lines, raised = stack.enter_context(_holding_messages(order))
        work: CaseWork = replace(opened.shipment.work, before_replacing=order.ticket.require_valid)
        attempt = opened.context.run(work.attempt, order.case)
        return Reply(
            attempt,
            [(line.name, line.levelno, logging.Formatter().format(line)) for line in lines],
            [(str(one.message), _built_in(one.category), one.filename, one.lineno) for one in raised],
            describe_device(opened.shipment.model.device),
            opened.shipment.model.mixed_precision,
            _fingerprint_if_read(order.case),
        )


def _fingerprint_if_read(case: Case) -> tuple[Path, int | None, str] | None:
    with suppress(OSError):
        if case.images and (scan := remembered(case.images[0], case.phase)):
            return case.images[0], case.phase, scan
    return None


def _require_versions(senders: Mapping[str, str]) -> None:
    def release_of(name: str, version: str) -> str:
        """Leave out Python's patch level, and a library's build, such as torch's +cpu."""
        return version.rpartition(".")[0] if name == "python" else version.partition("+")[0]

    for name, own in versions().items():
        if release_of(name, own) != release_of(name, senders.get(name, "")):
            differs = "other source code of monai_uq" if name == "monai_uq_source" else f"{name} {own}"
            wanted = "" if name == "monai_uq_source" else f", which has {senders.get(name)}"
            raise WorkerError(
                f"A worker on {socket.gethostname()} has {differs}, unlike this process{wanted}. Start the workers "
                "from the same environment as this process."
            )


def _require_files(files: Sequence[Path]) -> None:
    for path in files:
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises in a closed folder.
            raise WorkerError(
                f"{path}: a worker on {socket.gethostname()} does not see this file. Put the data where every worker "
                "reaches it under the same path."
            )


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """A worker that lacks the sender's folder can still serve a run whose paths are all absolute."""
    before = Path.cwd()
    os.chdir(folder if os.path.isdir(folder) else before)  # noqa: PTH112 - Path.is_dir raises in a closed folder.
    try:
        yield
    finally:
        os.chdir(before)


@contextmanager
def _holding_messages(order: Order) -> Iterator[tuple[list[logging.LogRecord], list[warnings.WarningMessage]]]:
    """Yield our log's lines and all warnings instead of showing them, unless this is the sender's own process."""
    if order.sender == (socket.gethostname(), os.getpid()):
        yield [], []
        return
    held, before = BufferingHandler(_MAX_LOG_LINES), (_OUR_LOG.handlers, _OUR_LOG.propagate, _OUR_LOG.level)
    _OUR_LOG.handlers, _OUR_LOG.propagate = [held], False
    _OUR_LOG.setLevel(order.log_level)
    try:
        with warnings.catch_warnings(record=True) as raised:
            yield held.buffer, raised
    finally:
        _OUR_LOG.handlers, _OUR_LOG.propagate = before[:2]
        _OUR_LOG.setLevel(before[2])


def _built_in(category: type[Warning]) -> type[Warning]:
    """Return the nearest category that the sender is sure to know."""
    return next(base for base in category.__mro__ if base.__module__ == "builtins" and issubclass(base, Warning))

"""Ending the scoring and training processes with their server. MONAI Label leaves them running."""

import os
import signal
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
from monailabel.utils.async_tasks.utils import background_executors, stop_background_task

# The server's process ID, which its children inherit.
_SERVER = "MONAI_UQ_LABEL_SERVER"


def stop_children_on_signals() -> None:
    """For the server, once its own handlers are in place. They still run."""
    os.environ[_SERVER] = str(os.getpid())
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            earlier = signal.getsignal(number)
            if callable(earlier):
                signal.signal(number, partial(_on_signal, earlier))


def follow_server() -> None:
    """For a child, whose server may be killed with no time to stop it. In any other process, this does nothing."""
    server = int(os.environ.get(_SERVER, os.getpid()))
    if server != os.getpid():
        threading.Thread(target=_end_after, args=[server], daemon=True).start()


def _on_signal(earlier: Any, *arguments: Any) -> None:
    # In a thread, since the code that the signal has interrupted may hold the lock of a queue.
    threading.Thread(target=_stop_children).start()
    earlier(*arguments)


def _stop_children() -> None:
    for kind, queue in list(background_executors.items()):
        queue.shutdown(wait=False, cancel_futures=True)
        with suppress(psutil.NoSuchProcess):
            stop_background_task(kind)


def _end_after(server_id: int) -> None:
    with suppress(psutil.NoSuchProcess):
        server = psutil.Process(server_id)
        while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    own = psutil.Process()
    for process in (*own.children(recursive=True), own):
        with suppress(psutil.NoSuchProcess):
            process.kill()

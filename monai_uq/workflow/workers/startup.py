"""How a worker process on this machine starts, and ends with its run. This imports no torch, and so acts at once."""

import ctypes
import gc
import os
import platform
import signal
import threading
import time
from multiprocessing.connection import Connection, wait

import psutil

# For a worker to withdraw the mark on its case, which it can do only between two calls of compiled code.
_GRACE_SECONDS = 2
# The bytes of M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. Larger arrays are still handed back at once.
_MALLOC_OPTIONS = {-1: 1 << 28, -3: 1 << 25}


def start_worker(own_end: Connection, parents_end: Connection | None) -> None:
    """Prepare a new worker. It ends as soon as its parent lets go of a pipe, which that also does by being killed.

    Args:
        parents_end: the copy of the parent's end that a forked process has inherited.
    """
    if parents_end:
        parents_end.close()
    # A terminal sends Ctrl+C to every process. The parent alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Otherwise a forked process copies the parent's memory, page by page, by looking for garbage in it.
    gc.freeze()
    _keep_freed_memory()
    threading.Thread(target=_end_with, args=(own_end,), daemon=True).start()


def _keep_freed_memory() -> None:
    """Let the next case use the memory of the last. Otherwise glibc hands it back, and each page is cleared again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def _end_with(lifeline: Connection) -> None:
    wait([lifeline])
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    psutil.Process().kill()

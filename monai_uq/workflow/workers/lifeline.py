"""How a worker process on this machine ends with its run. This module imports no torch, so that it acts at once."""

import gc
import os
import signal
import threading
import time
from multiprocessing.connection import Connection, wait

import psutil

# For a worker to withdraw the mark on its case, which it can do only between two calls of compiled code.
_GRACE_SECONDS = 2


def hold_lifeline(own_end: Connection, parents_end: Connection | None) -> None:
    """End this process as soon as the parent lets go of its end of a pipe, which it also does by being killed.

    Args:
        parents_end: the copy of that end which a forked process has inherited.
    """
    if parents_end:
        parents_end.close()
    # A terminal sends Ctrl+C to every process. The parent alone answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Otherwise a forked process copies the parent's memory, page by page, by looking for garbage in it.
    gc.freeze()
    threading.Thread(target=_end_with, args=(own_end,), daemon=True).start()


def _end_with(lifeline: Connection) -> None:
    wait([lifeline])
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    psutil.Process().kill()

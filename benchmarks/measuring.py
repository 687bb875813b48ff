"""Time and peak memory of one call, and tables of them. Memory on the CPU is read from Linux."""

import ctypes
import gc
import re
import time
from pathlib import Path

import torch


@torch.no_grad()
def measure(function, image):
    """Seconds, and the most megabytes held beyond those held before."""
    gc.collect()
    if image.is_cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        function(image)
        torch.cuda.synchronize()
        return time.perf_counter() - start, (torch.cuda.max_memory_allocated() - before) / 1e6
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _megabytes("VmRSS"), time.perf_counter()
    function(image)
    return time.perf_counter() - start, _megabytes("VmHWM") - before


def print_table(head, rows):
    print(
        "\n".join(f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *rows]),
        end="\n\n",
        flush=True,
    )


def _megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

"""Loops over voxels that Numba compiles, for work that would take arrays of every class through memory many times.

Importing Numba takes a third of a second, so the modules of such loops are imported where they are called.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar, cast

import numba
import numpy as np
import torch

Loop = TypeVar("Loop", bound=Callable)


def compiled(loop: Loop) -> Loop:
    """Compile a function at its first call, and keep the machine code on disk for later processes."""
    # Sums may be taken in any order, which lets the processor add many values at once. NaN stays what it is.
    jit = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})
    try:
        return cast(Loop, jit(loop, cache=True))
    except RuntimeError:  # Neither the package's folder nor the user's cache can be written, as in some containers.
        return cast(Loop, jit(loop))


def on_all_threads(loop: Callable, divided: Sequence[np.ndarray], *shared: object) -> None:
    """Run ``loop(*divided, *shared)`` on Torch's number of threads, each with its part of the arrays' first axis."""
    count = max(1, min(torch.get_num_threads(), len(divided[0])))
    parts = zip(*(np.array_split(array, count) for array in divided), strict=True)
    with ThreadPoolExecutor(count) as pool:
        list((pool.map if count > 1 else map)(lambda part: loop(*part, *shared), parts))

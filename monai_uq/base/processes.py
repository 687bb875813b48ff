"""The processes of a run under ``torchrun``, and the threads of each. Without ``torchrun``, there is one."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from monai_uq.base.errors import InputError
from monai_uq.base.machine import num_cores

Value = TypeVar("Value")

# A process with quick cases waits for the rest of the batch. torchrun ends all of them if one dies.
_PATIENCE = timedelta(days=7)


def default_device() -> torch.device:
    """Return the GPU when there is one, otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def is_one_of_several() -> bool:
    """Return whether ``torchrun`` has started other processes beside this one, joined or not."""
    return dist.is_available() and dist.is_torchelastic_launched() and os.environ["WORLD_SIZE"] != "1"


def join_processes(device: torch.device | str) -> None:
    """Under ``torchrun``, join the other processes, and take a GPU of its own if ``device`` is "cuda"."""
    if _joined() or "WORLD_SIZE" not in os.environ:
        return
    device = torch.device(device)
    if device.type == "cuda":
        wanted, present = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if device.index is not None or wanted > present:
            raise InputError(
                f"{wanted} processes need a GPU each, but the device is {device} and there are {present}. "
                "Lower --nproc_per_node, choose GPUs with CUDA_VISIBLE_DEVICES, or pass --device cpu."
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # Windows has no NCCL.
    has_nccl = device.type == "cuda" and dist.is_nccl_available()
    dist.init_process_group("nccl" if has_nccl else "gloo", timeout=_PATIENCE)


def join_processes_on(device: torch.device | str | None) -> None:
    """Join the other processes, if ``torchrun`` has started any, on the given device or else the best."""
    if is_one_of_several():
        join_processes(device or default_device())


def leave_processes() -> None:
    if _joined():
        dist.destroy_process_group()


def require_joined(overlay: str) -> None:
    """Refuse processes that would each do all the work, and overwrite each other's files."""
    if is_one_of_several() and not _joined():
        raise InputError(
            f"torchrun started {os.environ['WORLD_SIZE']} processes that do not know of each other. "
            f"List the bundle's {overlay} last in --config_file."
        )


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def num_processes() -> int:
    return dist.get_world_size() if _joined() else 1


def gather(value: Value) -> list[Value]:
    """Return every process's ``value``, by rank. Each waits here for the others."""
    values = [value] * num_processes()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def can_fork() -> bool:
    """Return whether a worker starts as a copy of this process. On Windows and macOS it starts afresh."""
    start = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    # A daemon may have no children.
    return start == "fork" and not multiprocessing.current_process().daemon


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Let torch use so many threads within the block."""
    before = torch.get_num_threads()
    # Setting the number at all also stops MKL from taking fewer for small arrays.
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


def within_granted_cores() -> AbstractContextManager[None]:
    """Keep torch to the job's cores. It takes a thread for each core of the machine, whatever a container's quota."""
    return using_threads(min(torch.get_num_threads(), num_cores()))

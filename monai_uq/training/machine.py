"""Defaults of a training that follow from the machine."""

import logging
import math
import os
from collections.abc import Sequence

import torch
from monai.utils import ensure_tuple_rep

from monai_uq.base.machine import available_memory, num_cores
from monai_uq.base.processes import can_fork
from monai_uq.cases.case import Case, as_cases
from monai_uq.io.images import open_image

logger = logging.getLogger(__name__)

_MAX_WORKERS = 8
# Of the free memory. The rest is for the workers, the batches and the system.
_CACHE_SHARE = 0.5
# Of a voxel of an image's channel or of a label, and of the metadata of a case.
_BYTES_A_VALUE, _BYTES_A_CASE = 4, 20_000


def default_workers(device: torch.device | str) -> int:
    """Return the processes that prepare batches: enough to keep a GPU busy, and none where the CPU itself trains."""
    # Workers that are not forked would each need a copy of the cache.
    if torch.device(device).type != "cuda" or not can_fork():
        return 0
    return max(min(num_cores() // _processes_here() - 1, _MAX_WORKERS), 0)


def fitting_cache_rate(cases: Sequence[Case], spacing: Sequence[float] | float | None = None) -> float:
    """Return the share of the cases that half of the free memory holds, once resampled to ``spacing`` in mm."""
    needed = 0.0
    for case in as_cases(cases):
        paths = case.images
        header = open_image(paths[0])
        zoom = 1 if spacing is None else math.prod(header.grid.spacing / ensure_tuple_rep(spacing, 3))
        num_maps = len(paths) * header.volumes + 1
        needed += _BYTES_A_VALUE * num_maps * math.prod(header.grid.shape) * zoom + _BYTES_A_CASE
    room = _CACHE_SHARE * available_memory() / _processes_here()
    if needed <= room:
        return 1.0
    logger.info("All cases would take %.0f GB, so %.0f%% of them are cached.", needed / 1e9, 100 * room / needed)
    return room / needed


def _processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

"""Sizes that are refused from a header alone, before they take any memory."""

import math
import os
from collections.abc import Sequence

import numpy as np

from monai_uq.base.errors import InputError
from monai_uq.base.machine import total_memory
from monai_uq.io.formats import PathLike

MAX_VOXELS_VARIABLE = "MONAI_UQ_MAX_VOXELS"
# A CT from head to toe, 512x512x2000, has 524 million.
DEFAULT_MAX_VOXELS = 600_000_000
# Of the mean, the votes and the logits, when every class of every voxel is held.
_BYTES_A_VALUE = 9
# Of a voxel whose likeliest classes are gathered from files, and for each of those files.
_BYTES_A_VOXEL, _BYTES_A_MEMBER = 28, 7
_MIN_VOXEL_MM, _MAX_VOXEL_MM = 0.005, 100
# Centimetres taken for millimetres make a factor of 10, and no scanner's protocol comes near it on every axis.
_MAX_ZOOM = 8


def check_voxel_count(source: PathLike, sizes: Sequence[float], cause: str = "declares") -> None:
    """Refuse an array of these ``sizes``, channels included, if it is over the limit."""
    count = math.prod(map(float, sizes))
    if count > (limit := _max_voxels()):
        raise InputError(
            f"{source}: {cause} {'x'.join(f'{size:.0f}' for size in sizes)} voxels, {count:,.0f} in all, over the "
            f"limit of {limit:,.0f}. If its size and voxel size are right, crop it, or raise the limit with the "
            f"environment variable {MAX_VOXELS_VARIABLE}."
        )


def check_memory_for_classes(source: PathLike, num_voxels: int, num_classes: int, cause: str) -> None:
    """Refuse before any work if every class of every voxel must be held, for this ``cause``, and cannot be."""
    needed, present = _BYTES_A_VALUE * num_voxels * num_classes, total_memory()
    if needed > present:
        raise InputError(
            f"{source}: its {num_voxels:,} voxels of {num_classes} classes need about {needed / 1e9:.0f} GB, and this "
            f"job has {present / 1e9:.0f}. Every class is held because {cause}. Change that, or crop the scan."
        )


def check_memory_for_members(source: PathLike, num_voxels: int, num_members: int) -> None:
    """Refuse before any work to read so many members' probabilities class by class, if that would not fit."""
    needed, present = (_BYTES_A_VOXEL + _BYTES_A_MEMBER * num_members) * num_voxels, total_memory()
    if needed > present:
        raise InputError(
            f"{source}: its {num_voxels:,} voxels from {num_members} member(s) need about {needed / 1e9:.0f} GB, and "
            f"this job has {present / 1e9:.0f}. Use fewer members, or crop the scan."
        )


def is_plausible_spacing(spacing: np.ndarray) -> bool:
    """Return whether anything is imaged with such voxels, in mm. A larger size comes from a wrong unit."""
    return bool((spacing <= _MAX_VOXEL_MM).all())


def check_spacing(source: PathLike, spacing: np.ndarray) -> None:
    """Refuse a voxel size, in mm, that no scan has."""
    if not ((spacing >= _MIN_VOXEL_MM) & (spacing <= _MAX_VOXEL_MM)).all():
        raise InputError(
            f"{source}: has voxels of {describe_spacing(spacing)}, outside {_MIN_VOXEL_MM} to {_MAX_VOXEL_MM} mm. "
            "Mend its header, which must give the voxel size in mm."
        )


def check_resampling(
    source: PathLike, shape: Sequence[int], spacing: np.ndarray, target: np.ndarray, copies: int = 1
) -> None:
    """Refuse to resample ``copies`` arrays of ``shape`` from one voxel size to another, if the result is absurd."""
    zoom = spacing / target
    sizes = [*np.ceil(zoom * shape), *([copies] if copies > 1 else [])]
    check_voxel_count(source, sizes, f"resampled from {describe_spacing(spacing)} to {describe_spacing(target)}, has")
    if (zoom >= _MAX_ZOOM).all() or (zoom <= 1 / _MAX_ZOOM).all():
        raise InputError(
            f"{source}: has voxels of {describe_spacing(spacing)}, far from the model's {describe_spacing(target)}, so "
            "its units are probably wrong. Mend its header or, if that is right, resample the image first."
        )


def describe_spacing(spacing: np.ndarray) -> str:
    return "x".join(f"{size:.4g}" for size in spacing) + " mm"


def _max_voxels() -> float:
    text = os.environ.get(MAX_VOXELS_VARIABLE) or str(DEFAULT_MAX_VOXELS)
    try:
        limit = float(text)
    except ValueError:
        limit = math.nan
    if not limit >= 1:
        raise InputError(f"{MAX_VOXELS_VARIABLE} is {text!r}, but must be a number of voxels, such as 1e9.")
    return limit

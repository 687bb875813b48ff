"""Which cases' outlines differ most between runs."""

import filecmp
import math
from itertools import combinations
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from monai_uq.base.errors import InputError
from monai_uq.io.runs import map_path
from monai_uq.runs.volumes import read_volume
from monai_uq.studies.like_with_like import ComparableRuns

_COLUMNS = ("case", "run", "minus", "dice", "structure", "changed_voxels", "volume_change_percent", "reason")


def outline_changes(compared: ComparableRuns) -> pd.DataFrame:
    """Return the rows of ``outlines.csv``, most changed first. Each has its case's structure of the lowest Dice."""
    rows = [
        {"case": case, "run": run, "minus": other, "structure": "", "reason": ""} | _change(compared, case, run, other)
        for other, run in combinations(compared.runs, 2)
        for case in compared.cases
    ]
    return pd.DataFrame(rows, columns=_COLUMNS).sort_values(["dice", "case"], ignore_index=True)


def _change(compared: ComparableRuns, case: str, *names: str) -> dict[str, float | str]:
    paths = [map_path(compared.runs[name].run.output_dir, case, "seg") for name in names]
    have_same_labels = all(labels[names[0]] == labels[names[1]] for labels in compared.structures.values())
    try:
        if have_same_labels and filecmp.cmp(paths[0], paths[1], shallow=False):
            return {"dice": 1.0, "changed_voxels": 0}
        (first, affine), (second, other_affine) = map(_read, paths)
    except (OSError, InputError) as error:
        return {"reason": f"A label cannot be read ({error})."}
    if first.shape[:3] != second.shape[:3] or not np.allclose(affine, other_affine, atol=1e-2):
        return {"reason": "The two labels lie on different grids."}
    # Nearly all voxels are background in both.
    marked = first.any(axis=3) | second.any(axis=3)
    *voxels, counts = _tallied(first[marked], second[marked])
    changed, changes = np.zeros(len(counts), dtype=bool), []
    for structure, labels in compared.structures.items():
        if any("+" in labels[name] for name in names):
            continue
        mask, other = (_mask(compared, name, labels[name], part) for name, part in zip(names, voxels, strict=True))
        size, other_size = counts @ mask, counts @ other
        if size or other_size:
            changed |= mask != other
            percent = 100 * (size / other_size - 1) if other_size else math.nan
            changes.append((2 * (counts @ (mask & other)) / (size + other_size), structure, percent))
    if not changed.any():
        return {"dice": 1.0, "changed_voxels": 0}
    dice, structure, percent = min(changes)
    return {"dice": dice, "structure": structure, "changed_voxels": counts @ changed, "volume_change_percent": percent}


def _tallied(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct pairs among two labels' voxels (N, C), and how many voxels each stands for."""
    if first.shape[1] > 1 or second.shape[1] > 1:
        return first, second, np.ones(len(first), dtype=int)
    base = int(second.max(initial=0)) + 1
    pairs, counts = np.unique(first.astype(np.int64) * base + second.astype(np.int64), return_counts=True)
    return pairs[:, None] // base, pairs[:, None] % base, counts


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return a label (X, Y, Z, C) with its axes in one order and direction, and its affine."""
    volume = read_volume(path)
    turn = nib.io_orientation(volume.grid.affine)
    affine = volume.grid.affine @ nib.orientations.inv_ornt_aff(turn, volume.grid.shape)
    return nib.apply_orientation(volume.values, turn), affine


def _mask(compared: ComparableRuns, run: str, label: str, voxels: np.ndarray) -> np.ndarray:
    """Return which voxels (N, C) have a label. They hold values or, where structures overlap, a mask a channel."""
    if voxels.shape[1] == 1:
        return voxels[:, 0] == int(label)
    labels = [other for other in compared.runs[run].names if "+" not in other]
    return voxels[:, labels.index(label) - len(labels)] > 0

"""Which cases' outlines differ most between runs."""

import filecmp
import math
from itertools import combinations
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd

from monai_uq.io.runs import map_path
from monai_uq.studies.like_with_like import ComparableRuns

_COLUMNS = ("case", "run", "minus", "dice", "structure", "changed_voxels", "volume_change_percent", "reason")


def outline_changes(compared: ComparableRuns) -> pd.DataFrame:
    """The rows of ``outlines.csv``, most changed first. Each has its case's structure with the lowest Dice."""
    rows = [
        {"case": case, "run": run, "minus": other, "structure": "", "reason": ""} | _change(compared, case, run, other)
        for other, run in combinations(compared.runs, 2)
        for case in compared.cases
    ]
    return pd.DataFrame(rows, columns=_COLUMNS).sort_values(["dice", "case"], ignore_index=True)


def _change(compared: ComparableRuns, case: str, *names: str) -> dict[str, Any]:
    paths = [map_path(compared.runs[name].folder, case, "seg") for name in names]
    try:
        if filecmp.cmp(paths[0], paths[1], shallow=False) and _have_same_labels(compared, names):
            return {"dice": 1.0, "changed_voxels": 0}
        (first, affine), (second, other_affine) = map(_read, paths)
    except (OSError, EOFError, nib.filebasedimages.ImageFileError) as error:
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
        own, other = (_mask(compared, name, labels[name], part) for name, part in zip(names, voxels, strict=True))
        size, other_size = counts @ own, counts @ other
        if size or other_size:
            changed |= own != other
            percent = 100 * (size / other_size - 1) if other_size else math.nan
            changes.append((2 * (counts @ (own & other)) / (size + other_size), structure, percent))
    if not changed.any():
        return {"dice": 1.0, "changed_voxels": 0}
    dice, structure, percent = min(changes)
    return {"dice": dice, "structure": structure, "changed_voxels": counts @ changed, "volume_change_percent": percent}


def _tallied(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Voxels (N, C) of two labels, and how many each stands for. Pairs of label values are few, and listed once."""
    if first.shape[1] > 1 or second.shape[1] > 1:
        return first, second, np.ones(len(first), dtype=int)
    base = int(second.max(initial=0)) + 1
    pairs, counts = np.unique(first.astype(np.int64) * base + second.astype(np.int64), return_counts=True)
    return pairs[:, None] // base, pairs[:, None] % base, counts


def _have_same_labels(compared: ComparableRuns, names: tuple[str, ...]) -> bool:
    return all(labels[names[0]] == labels[names[1]] for labels in compared.structures.values())


def _read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """(X, Y, Z, C) with its axes in one order and direction, and its affine."""
    image: Any = nib.load(path)
    voxels = np.asanyarray(image.dataobj)
    voxels = voxels.reshape(*(*voxels.shape, 1)[:3], -1)
    turn = nib.io_orientation(image.affine)
    return nib.apply_orientation(voxels, turn), image.affine @ nib.orientations.inv_ornt_aff(turn, voxels.shape[:3])


def _mask(compared: ComparableRuns, run: str, label: str, voxels: np.ndarray) -> np.ndarray:
    """Of voxels (N, C) that hold label values or, where structures overlap, a mask a channel."""
    if voxels.shape[1] == 1:
        return voxels[:, 0] == int(label)
    labels = [own for own in compared.runs[run].names if "+" not in own]
    return voxels[:, labels.index(label) - len(labels)] > 0

"""Uncertainty as a few whole-numbered segments, which is all that the viewers can show."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch

from monai_uq.base.errors import InputError
from monai_uq.io.images import read_image
from monai_uq.label.prediction import ServedCase
from monai_uq.prediction.voxels import VARIANCES
from monai_uq.shapes.placed import PlacedSurface

BANDS = ("uncertainty_low", "uncertainty_medium", "uncertainty_high")
# Variances where the bands begin. Fixed, so that a band means the same in every case.
EDGES = {
    "total": [chance * (1 - chance) for chance in (0.05, 0.15, 0.3)],
    "epistemic": [deviation**2 for deviation in (0.025, 0.05, 0.1)],
}
_NUM_SHAPES = 24


def find_bands(prediction: ServedCase, kind: str) -> np.ndarray:
    """(X, Y, Z) on the image's grid: 0 where the prediction is sure, and 1 to 3 for :data:`BANDS`."""
    if kind not in EDGES:
        raise InputError(f"uncertainty is {kind!r}, but must be one of: {', '.join(EDGES)}.")
    if prediction.surface is not None:
        variance: Any = _variance_of_fill(prediction.surface, kind)
    else:
        # One member has only the aleatoric variance and masks only the epistemic, which is then the total.
        names = [name for name in (VARIANCES if kind == "total" else ["epistemic"]) if name in prediction.maps]
        if not names:
            raise InputError(
                f"{prediction.served.name}: gives no {kind} variance, so there are no bands. It takes several "
                "members or samples or, for the total, probabilities."
            )
        variance = sum(_read_variance(prediction.maps[name]) for name in names)
        # A sum over a softmax's classes counts the doubt between two of them twice.
        variance = variance.sum(axis=0) / 2 if prediction.sums_rival_classes else variance.max(axis=0)
    return np.digitize(variance, EDGES[kind])


def _read_variance(path: Path) -> Any:
    header: Any = nib.load(path).header
    if b"logit_variance" in header["descrip"].item():
        raise InputError("These weights give variances of the logit, which have no bands. Load the float maps.")
    return read_image(path).numpy()


def _variance_of_fill(surface: PlacedSurface, kind: str) -> np.ndarray:
    """The variance of lying inside a sampled shape, of the structure for which it is largest."""
    result, presence = surface.result, surface.presence
    shapes = (result.total if kind == "total" else result.epistemic).sample(_NUM_SHAPES, seed=0)
    inside = np.zeros((len(surface.structures), *surface.shape), dtype=np.float32)
    for index, shape in enumerate(shapes):
        # Each slice holds the structures in as many samples as its probability says.
        present = presence > (index + 0.5) / _NUM_SHAPES if kind == "total" else surface.present
        inside += replace(surface, result=_moved(result, shape), present=present).fill() / _NUM_SHAPES
    return (inside * (1 - inside)).max(axis=0)


def _moved(result: Any, mean: torch.Tensor) -> Any:
    return result.apply(lambda part: replace(part, mean=mean))
